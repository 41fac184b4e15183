// 3x3 convolution with a quarter of the multiplications, by Winograd's F(4x4, 3x3).
//
// A 4x4 tile of the output is A [(G g G') * (B d B')] A', where g is the filter, d the 6x6 patch of
// input under the tile, and * goes element by element. Summed over the channels, each of the 36
// elements is a matrix product of tiles by channels. The backward pass is the same three steps,
// transposed. Images are turned channels-last on the way in, so that a vector runs over channels.
//
// The transforms mix a whole patch, so a NaN, or the rounding of a huge value, would reach outputs
// whose windows do not hold it. An image that has one takes the plain method instead.
#include "lockstep/kernels/cpu/vector/winograd.h"

#include "lockstep/kernels/cpu/vector/tiles.h"
#include "lockstep/kernels/cpu/vector/transpose.h"

namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT::winograd {
namespace {

constexpr int kOut = 4, kIn = 6, kPoints = kIn * kIn;
constexpr int64_t kTilesAtOnce = 6 * kTileRows;

template <int kRowCount, int kColumnCount>
struct Transform {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  float at[kRows][kColumns];

  consteval Transform<kColumns, kRows> transposed() const {
    Transform<kColumns, kRows> result{};
    for (int i = 0; i < kRows * kColumns; ++i)
      result.at[i % kColumns][i / kColumns] = at[i / kColumns][i % kColumns];
    return result;
  }
};

// Polynomials are evaluated at 0, p, -p, q, -q and infinity. These round several times less than
// the textbook's 1 and 2.
constexpr float p = 0.75f, q = 1.5f, p2 = p * p, q2 = q * q;
constexpr float p_scale = 1 / (2 * p2 * (p2 - q2)), q_scale = 1 / (2 * q2 * (q2 - p2));
// clang-format off
constexpr Transform<6, 6> kB{{{p2 * q2, 0,       -p2 - q2, 0,        1, 0},
                              {0,       -p * q2, -q2,      p,        1, 0},
                              {0,       p * q2,  -q2,      -p,       1, 0},
                              {0,       -q * p2, -p2,      q,        1, 0},
                              {0,       q * p2,  -p2,      -q,       1, 0},
                              {0,       p2 * q2, 0,        -p2 - q2, 0, 1}}};
constexpr Transform<6, 3> kG{{{1 / (p2 * q2), 0,            0},
                              {p_scale,       p_scale * p,  p_scale * p2},
                              {p_scale,       -p_scale * p, p_scale * p2},
                              {q_scale,       q_scale * q,  q_scale * q2},
                              {q_scale,       -q_scale * q, q_scale * q2},
                              {0,             0,            1}}};
constexpr Transform<4, 6> kA{{{1, 1,      1,       1,      1,       0},
                              {0, p,      -p,      q,      -q,      0},
                              {0, p2,     p2,      q2,     q2,      0},
                              {0, p2 * p, -p2 * p, q2 * q, -q2 * q, 1}}};
// clang-format on
constexpr auto kBackB = kB.transposed();
constexpr auto kBackG = kG.transposed();
constexpr auto kBackA = kA.transposed();

// Row `row` of T times a column. Once unrolled, the zeros cost nothing.
template <const auto& T>
LOCKSTEP_INLINE Vec combine(int row, const Vec* column) {
  Vec sum(0.f);
  LOCKSTEP_UNROLL for (int j = 0; j < T.kColumns; ++j) {
    if (T.at[row][j] != 0) sum = multiply_add(Vec(T.at[row][j]), column[j], sum);
  }
  return sum;
}

// write(T read T'), with both given by row and column.
template <const auto& T, class Read, class Write>
LOCKSTEP_INLINE void apply(const Read& read, const Write& write) {
  Vec half[T.kRows][T.kColumns];
  for (int j = 0; j < T.kColumns; ++j) {
    Vec column[T.kColumns];
    LOCKSTEP_UNROLL for (int i = 0; i < T.kColumns; ++i) column[i] = read(i, j);
    LOCKSTEP_UNROLL for (int i = 0; i < T.kRows; ++i) half[i][j] = combine<T>(i, column);
  }
  for (int i = 0; i < T.kRows; ++i) {
    LOCKSTEP_UNROLL for (int j = 0; j < T.kRows; ++j) write(i, j, combine<T>(j, half[i]));
  }
}

// 36 matrices of equal shape, with rows of whole vectors.
struct Points {
  Points(int64_t rows, int64_t columns)
      : width(round_up(columns, kLanes)),
        step(rows * width + 16) {}  // The 16 spreads them over the cache.
  int64_t size() const { return kPoints * step; }
  float* matrix(int point) const { return data + point * step; }
  LOCKSTEP_INLINE float* at(int i, int j, int64_t offset) const {
    return data + (i * kIn + j) * step + offset;
  }

  int64_t width, step;
  float* data = nullptr;
};

// Over some pixels of `depth` channels. Each channel is summed first, so the padding changes
// nothing.
float sum_of_squares(const float* x, int64_t pixels, int64_t depth) {
  return sum_over(depth, [&](int64_t channel, auto) LOCKSTEP_LOOP {
    Vec even(0.f), odd(0.f);
    const float* at = x + channel;
    for (int64_t pairs = pixels / 2; pairs > 0; --pairs, at += 2 * depth) {
      even = multiply_add(load(at), load(at), even);
      odd = multiply_add(load(at + depth), load(at + depth), odd);
    }
    return (pixels % 2 != 0 ? multiply_add(load(at), load(at), even) : even) + odd;
  });
}

// One image, channels-last, with margins of zeros out to whole tiles.
struct Image {
  int64_t channels, height, width, top, left, padded_height, padded_width;
  int64_t depth = round_up(channels, kLanes);
  float* data = nullptr;

  int64_t size() const { return padded_height * padded_width * depth; }
  int64_t planar_size() const { return channels * height * width; }
  LOCKSTEP_INLINE float* at(int64_t y, int64_t x) const {
    return data + (y * padded_width + x) * depth;
  }
  void clear() const { memset(data, 0, size() * sizeof(float)); }

  void read(const float* planes) const {
    if (height < padded_height || width < padded_width) clear();
    // Without side margins, the whole image is one long line.
    const int64_t line = width == padded_width ? height * width : width;
    for (int64_t y = 0; y * line < height * width; ++y)
      transpose_padded(planes + y * line, height * width, channels, line, at(top + y, left), depth);
  }

  // Whether all values are finite, and no row dwarfs most of the others. At the limit, rounding
  // stays near 1e-4 of a usual output. `energies` is working memory, for each row.
  bool is_even(float* energies) const {
    constexpr float kMostEnergy = 4096;  // Of one row, over that of a usual one.
    float most = 0;
    for (int64_t y = 0; y < height; ++y) {
      energies[y] = sum_of_squares(at(top + y, left), width, depth);
      if (!(energies[y] < kInfinity)) return false;
      most = op::Max::value(most, energies[y]);
    }
    int64_t usual = 0;
    for (int64_t y = 0; y < height; ++y) usual += energies[y] >= most / kMostEnergy ? 1 : 0;
    return 2 * usual > height;
  }

  void write(Output planes) const {
    const int64_t line = width == padded_width ? height * width : width;
    for (int64_t y = 0; y * line < height * width; ++y) {
      transpose_unpadded(at(top + y, left), depth, line, channels,
                         {planes.data + y * line, planes.accumulate}, height * width);
    }
  }
};

// One thread's memory and steps.
class Worker {
 public:
  explicit Worker(const Conv& shape)
      : across_(divide_up(shape.x.out, kOut)),
        down_(divide_up(shape.y.out, kOut)),
        input_{shape.in_channels, shape.y.in,       shape.x.in,        shape.y.padding,
               shape.x.padding,   down_ * kOut + 2, across_ * kOut + 2},
        output_{shape.out_channels, shape.y.out, shape.x.out, 0, 0, down_ * kOut, across_ * kOut},
        patches_(kTilesAtOnce, shape.in_channels),
        products_(kTilesAtOnce, shape.out_channels) {
    input_.data = scratch(Scratch::task, input_.size() + output_.size() + patches_.size() +
                                             products_.size() + greater(shape.y.in, shape.y.out));
    output_.data = input_.data + input_.size();
    patches_.data = output_.data + output_.size();
    products_.data = patches_.data + patches_.size();
    energies_ = products_.data + products_.size();
  }

  // False, with nothing written, if the image needs the plain method.
  bool forward(int64_t image, const float* x, Points filters, const float* bias, bool relu,
               float* y) const {
    input_.read(x + image * input_.planar_size());
    if (!input_.is_even(energies_)) return false;
    each_block([&](int64_t first, int64_t tiles) {
      to_points<kB>(input_, first, tiles, patches_);
      for (int point = 0; point < kPoints; ++point) {
        multiply(tiles, output_.depth, input_.channels, {patches_.matrix(point), patches_.width, 1},
                 {filters.matrix(point), filters.width},
                 {products_.matrix(point), products_.width});
      }
      from_points<kA>(products_, first, tiles, output_,
                      [=](float* to, int64_t channel, Vec value) LOCKSTEP_LOOP {
                        value = value + load(bias + channel);
                        store(to, relu ? op::Relu::value(value, 0) : value);
                      });
    });
    output_.write({y + image * output_.planar_size()});
    return true;
  }

  // False if the input's gradient needs the plain method.
  bool read_gradient(int64_t image, const float* dy) const {
    output_.read(dy + image * output_.planar_size());
    return output_.is_even(energies_);
  }

  // `filters` is [out, in] at each point. `dfilters` is [in, out], and has no data if unwanted.
  void backward(int64_t image, const float* x, Points filters, Points dfilters, bool is_first,
                Output dx) const {
    const bool wants_both = dfilters.data != nullptr && dx.data != nullptr;
    // One block's products serve both gradients. With more, the input's memory is needed twice.
    if (wants_both && down_ * across_ > kTilesAtOnce) {
      backward(image, x, filters, dfilters, is_first, {});
      return backward(image, x, filters, Points(0, 0), is_first, dx);
    }
    if (dfilters.data != nullptr) input_.read(x + image * input_.planar_size());
    each_block([&](int64_t first, int64_t tiles) {
      to_points<kBackA>(output_, first, tiles, products_);
      if (dfilters.data != nullptr) to_points<kB>(input_, first, tiles, patches_);
      for (int point = 0; point < kPoints; ++point) {
        float *patches = patches_.matrix(point), *products = products_.matrix(point);
        if (dfilters.data != nullptr) {
          multiply(input_.channels, output_.depth, tiles, {patches, 1, patches_.width},
                   {products, products_.width},
                   {dfilters.matrix(point), dfilters.width, !is_first || first > 0});
        }
        if (dx.data == nullptr) continue;
        multiply(tiles, input_.depth, output_.channels, {products, products_.width, 1},
                 {filters.matrix(point), filters.width}, {patches, patches_.width});
      }
      if (dx.data == nullptr) return;
      if (first == 0) input_.clear();
      from_points<kBackB>(patches_, first, tiles, input_,
                          [](float* to, int64_t, Vec value)
                              LOCKSTEP_LOOP { store(to, load(to) + value); });
    });
    if (dx.data != nullptr) input_.write({dx.data + image * input_.planar_size(), dx.accumulate});
  }

 private:
  template <class Body>
  void each_block(const Body& body) const {
    for (int64_t first = 0; first < down_ * across_; first += kTilesAtOnce)
      body(first, lesser(kTilesAtOnce, down_ * across_ - first));
  }

  // Calls body(the tile's corner, its offset in a point's matrix, channel) for each vector.
  template <class Body>
  LOCKSTEP_INLINE void each_tile(const Image& image, int64_t first, int64_t tiles,
                                 const Body& body) const {
    for (int64_t tile = 0; tile < tiles; ++tile) {
      float* corner = image.at((first + tile) / across_ * kOut, (first + tile) % across_ * kOut);
      for (int64_t channel = 0; channel < image.depth; channel += kLanes)
        body(corner + channel, tile * image.depth + channel, channel);
    }
  }

  template <const auto& T>
  void to_points(const Image image, int64_t first, int64_t tiles, const Points points) const {
    each_tile(image, first, tiles, [&](const float* corner, int64_t offset, int64_t) LOCKSTEP_LOOP {
      apply<T>(
          [&](int i, int j)
              LOCKSTEP_LOOP { return load(corner + (i * image.padded_width + j) * image.depth); },
          [&](int i, int j, Vec value) LOCKSTEP_LOOP { store(points.at(i, j, offset), value); });
    });
  }

  template <const auto& T, class Write>
  void from_points(const Points points, int64_t first, int64_t tiles, const Image image,
                   const Write write) const {
    each_tile(
        image, first, tiles, [&](float* corner, int64_t offset, int64_t channel) LOCKSTEP_LOOP {
          apply<T>([&](int i, int j) LOCKSTEP_LOOP { return load(points.at(i, j, offset)); },
                   [&](int i, int j, Vec value) LOCKSTEP_LOOP {
                     write(corner + (i * image.padded_width + j) * image.depth, channel, value);
                   });
        });
  }

  int64_t across_, down_;  // Tiles.
  Image input_, output_;
  Points patches_, products_;
  float* energies_;
};

// Fills `filters`, as [in, out] at each point. `taps` is working memory of the same size.
void transform_filters(const Conv& shape, const float* weight, float* taps, Points filters) {
  const int64_t count = 9 * shape.in_channels, width = filters.width;
  transpose_padded(weight, count, shape.out_channels, count, taps, width);
  for (int64_t offset = 0; offset < shape.in_channels * width; offset += kLanes) {
    const float* first = taps + offset / width * 9 * width + offset % width;
    apply<kG>([&](int i, int j) LOCKSTEP_LOOP { return load(first + (3 * i + j) * width); },
              [&](int i, int j, Vec value)
                  LOCKSTEP_LOOP { store(filters.at(i, j, offset), value); });
  }
}

// The reverse, from the sum of `chunks` gradients that follow each other in memory.
void gather_weight_gradient(const Conv& shape, Points dfilters, int64_t chunks, float* taps,
                            Output dweight) {
  const int64_t count = 9 * shape.in_channels, width = dfilters.width, size = dfilters.size();
  each_row(shape.in_channels * width / kLanes, chunks * kPoints * kLanes, [&](int64_t vector) {
    const int64_t offset = vector * kLanes;
    float* first = taps + offset / width * 9 * width + offset % width;
    const auto total = [&](int i, int j) LOCKSTEP_LOOP {
      Vec sum(0.f);
      for (int64_t chunk = 0; chunk < chunks; ++chunk)
        sum = sum + load(dfilters.at(i, j, chunk * size + offset));
      return sum;
    };
    apply<kBackG>(total, [&](int i, int j, Vec value)
                             LOCKSTEP_LOOP { store(first + (3 * i + j) * width, value); });
  });
  transpose_unpadded(taps, width, count, shape.out_channels, dweight, count);
}

int64_t cost_of_image(const Conv& shape) {
  return shape.in_channels * shape.out_channels * shape.y.out * shape.x.out;
}

}  // namespace

// With few channels the transforms cost more than they save. With many, the filters, four times
// their usual size, fall out of the cache.
bool suits(const Conv& shape) {
  const auto is_plain = [](const Axis& axis) {
    return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1 && axis.out >= kOut;
  };
  return is_plain(shape.y) && is_plain(shape.x) && shape.groups == 1 &&
         lesser(shape.in_channels, shape.out_channels) >= 16 &&
         shape.in_channels * shape.out_channels <= 128 * 128;
}

void forward(const Conv& shape, const float* x, const float* weight, const float* bias,
             Activation activation, float* y) {
  Points filters(shape.in_channels, shape.out_channels);
  filters.data = scratch(Scratch::shared, 2 * filters.size());
  float* spare = filters.data + filters.size();
  transform_filters(shape, weight, spare, filters);
  for (int64_t i = 0; i < filters.width; ++i)
    spare[i] = bias != nullptr && i < shape.out_channels ? bias[i] : 0;
  each_row(shape.batch, cost_of_image(shape), [&](int64_t image) {
    if (!Worker(shape).forward(image, x, filters, spare, activation == Activation::relu, y))
      direct_forward(shape, image, x, weight, bias, activation, y);
  });
}

void backward(const Conv& shape, const float* x, const float* weight, const float* dy, Output dx,
              Output dweight) {
  // The batch is cut into a fixed number of chunks, whose sums are then added in order.
  const int64_t chunks = lesser(shape.batch, 8);
  Points turned(shape.out_channels, shape.in_channels),
      filters(shape.in_channels, shape.out_channels);
  turned.data = scratch(Scratch::shared, turned.size() + (1 + chunks) * filters.size());
  float* spare = turned.data + turned.size();
  filters.data = spare + filters.size();
  if (dx.data != nullptr) {
    transform_filters(shape, weight, spare, filters);
    for (int point = 0; point < kPoints; ++point) {
      transpose_padded(filters.matrix(point), filters.width, shape.in_channels, shape.out_channels,
                       turned.matrix(point), turned.width);
    }
  }
  each_row(chunks, cost_of_image(shape), [&](int64_t chunk) {
    Points dfilters = filters;  // The filters' memory is free again.
    dfilters.data = dweight.data != nullptr ? filters.data + chunk * filters.size() : nullptr;
    const int64_t first = shape.batch * chunk / chunks;
    for (int64_t image = first; image < shape.batch * (chunk + 1) / chunks; ++image) {
      const Worker worker(shape);
      const bool is_even = worker.read_gradient(image, dy);
      worker.backward(image, x, turned, dfilters, image == first, is_even ? dx : Output{});
      if (!is_even && dx.data != nullptr) direct_input_gradient(shape, image, weight, dy, dx);
    }
  });
  if (dweight.data != nullptr) gather_weight_gradient(shape, filters, chunks, spare, dweight);
}

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT::winograd
