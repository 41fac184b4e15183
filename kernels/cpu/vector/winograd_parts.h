#pragma once

#include "lockstep/kernels/cpu/vector/tiles.h"
#include "lockstep/kernels/cpu/vector/transpose.h"
#include "lockstep/kernels/cpu/vector/winograd.h"

// 3x3 convolution with a quarter of the multiplications, by Winograd's F(4x4, 3x3).
//
// A 4x4 tile of the output is A [(G g G') * (B d B')] A', where g is the filter, d the 6x6 patch of
// input under the tile, and * goes element by element. Summed over the channels, each of the 36
// elements is a matrix product of tiles by channels. The backward pass is the same three steps,
// transposed. Images are turned channels-last on the way in, so that a vector runs over channels.
//
// The transforms mix a whole patch, so a NaN, or the rounding of a huge value, would reach outputs
// whose windows do not hold it. An image that has one takes the plain method instead.
namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT::winograd {

constexpr int kOut = 4, kIn = 6, kPoints = kIn * kIn;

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
inline constexpr Transform<6, 6> kB{{{p2 * q2, 0,       -p2 - q2, 0,        1, 0},
                              {0,       -p * q2, -q2,      p,        1, 0},
                              {0,       p * q2,  -q2,      -p,       1, 0},
                              {0,       -q * p2, -p2,      q,        1, 0},
                              {0,       q * p2,  -p2,      -q,       1, 0},
                              {0,       p2 * q2, 0,        -p2 - q2, 0, 1}}};
inline constexpr Transform<6, 3> kG{{{1 / (p2 * q2), 0,            0},
                              {p_scale,       p_scale * p,  p_scale * p2},
                              {p_scale,       -p_scale * p, p_scale * p2},
                              {q_scale,       q_scale * q,  q_scale * q2},
                              {q_scale,       -q_scale * q, q_scale * q2},
                              {0,             0,            1}}};
inline constexpr Transform<4, 6> kA{{{1, 1,      1,       1,      1,       0},
                              {0, p,      -p,      q,      -q,      0},
                              {0, p2,     p2,      q2,     q2,      0},
                              {0, p2 * p, -p2 * p, q2 * q, -q2 * q, 1}}};
// clang-format on
inline constexpr auto kBackB = kB.transposed();
inline constexpr auto kBackG = kG.transposed();
inline constexpr auto kBackA = kA.transposed();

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
inline float sum_of_squares(const float* x, int64_t pixels, int64_t depth) {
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

// How a layer's images are cut. Tiles [first, first + count) are the first rows of `points`.
struct Tiling {
  explicit Tiling(const Conv& shape)
      : across(divide_up(shape.x.out, kOut)),
        down(divide_up(shape.y.out, kOut)),
        input{shape.in_channels, shape.y.in,      shape.x.in,       shape.y.padding,
              shape.x.padding,   down * kOut + 2, across * kOut + 2},
        output{shape.out_channels, shape.y.out, shape.x.out, 0, 0, down * kOut, across * kOut} {}
  int64_t tiles() const { return down * across; }

  template <const auto& T>
  void to_points(const Image image, int64_t first, int64_t count, const Points points) const {
    each_tile(image, first, count,
              [&](const float* corner, int64_t row, int64_t channel) LOCKSTEP_LOOP {
                const int64_t offset = row * points.width + channel;
                apply<T>(
                    [&](int i, int j) LOCKSTEP_LOOP {
                      return load(corner + (i * image.padded_width + j) * image.depth);
                    },
                    [&](int i, int j, Vec value)
                        LOCKSTEP_LOOP { store(points.at(i, j, offset), value); });
              });
  }

  // Calls write(place in the image, channel, value).
  template <const auto& T, class Write>
  void from_points(const Points points, int64_t first, int64_t count, const Image image,
                   const Write write) const {
    each_tile(image, first, count, [&](float* corner, int64_t row, int64_t channel) LOCKSTEP_LOOP {
      const int64_t offset = row * points.width + channel;
      apply<T>([&](int i, int j) LOCKSTEP_LOOP { return load(points.at(i, j, offset)); },
               [&](int i, int j, Vec value) LOCKSTEP_LOOP {
                 write(corner + (i * image.padded_width + j) * image.depth, channel, value);
               });
    });
  }

  // The last step of a forward pass. `bias` is padded to whole vectors.
  void to_output(const Points points, int64_t first, int64_t count, const Image& image,
                 const float* bias, bool relu) const {
    from_points<kA>(points, first, count, image,
                    [=](float* to, int64_t channel, Vec value) LOCKSTEP_LOOP {
                      value = value + load(bias + channel);
                      store(to, relu ? op::Relu::value(value, 0) : value);
                    });
  }

  int64_t across, down;
  Image input, output;

 private:
  template <class Body>
  LOCKSTEP_INLINE void each_tile(const Image& image, int64_t first, int64_t count,
                                 const Body& body) const {
    for (int64_t tile = 0; tile < count; ++tile) {
      float* corner = image.at((first + tile) / across * kOut, (first + tile) % across * kOut);
      for (int64_t channel = 0; channel < image.depth; channel += kLanes)
        body(corner + channel, tile, channel);
    }
  }
};

// `taps` has nine rows, as wide as those of `filters`, for each of their `rows`.
inline void taps_to_points(const float* taps, int64_t rows, bool flipped, const Points filters) {
  const int64_t width = filters.width, step = flipped ? -width : width;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < width; column += kLanes) {
      const float* first = taps + (9 * row + (flipped ? 8 : 0)) * width + column;
      apply<kG>([&](int i, int j) LOCKSTEP_LOOP { return load(first + (3 * i + j) * step); },
                [&](int i, int j, Vec value)
                    LOCKSTEP_LOOP { store(filters.at(i, j, row * width + column), value); });
    }
  }
}

// The way back for one row, from the sum of `copies` gradients that follow each other in memory.
inline void points_to_taps(const Points dfilters, int64_t copies, int64_t row, float* taps) {
  const int64_t width = dfilters.width, size = dfilters.size();
  for (int64_t column = 0; column < width; column += kLanes) {
    const auto total = [&](int i, int j) LOCKSTEP_LOOP {
      Vec sum(0.f);
      for (int64_t copy = 0; copy < copies; ++copy)
        sum = sum + load(dfilters.at(i, j, copy * size + row * width + column));
      return sum;
    };
    apply<kBackG>(total, [&](int i, int j, Vec value) LOCKSTEP_LOOP {
      store(taps + (9 * row + 3 * i + j) * width + column, value);
    });
  }
}

inline void pad_bias(const float* bias, int64_t channels, float* padded) {
  for (int64_t i = 0; i < round_up(channels, kLanes); ++i)
    padded[i] = bias != nullptr && i < channels ? bias[i] : 0;
}

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT::winograd
