// Winograd's method where the transformed filters fit the cache: each image goes through all steps.
#include "lockstep/kernels/cpu/vector/winograd_parts.h"

namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT::winograd {
namespace {

constexpr int64_t kTilesAtOnce = 6 * kTileRows;

// One thread's memory and steps.
class Worker : Tiling {
 public:
  explicit Worker(const Conv& shape)
      : Tiling(shape),
        patches_(kTilesAtOnce, shape.in_channels),
        products_(kTilesAtOnce, shape.out_channels) {
    input.data = scratch(Scratch::task, input.size() + output.size() + patches_.size() +
                                            products_.size() + greater(shape.y.in, shape.y.out));
    output.data = input.data + input.size();
    patches_.data = output.data + output.size();
    products_.data = patches_.data + patches_.size();
    energies_ = products_.data + products_.size();
  }

  // False, with nothing written, if the image needs the plain method.
  bool forward(int64_t image, const float* x, Points filters, const float* bias, bool relu,
               float* y) const {
    input.read(x + image * input.planar_size());
    if (!input.is_even(energies_)) return false;
    each_block([&](int64_t first, int64_t count) {
      to_points<kB>(input, first, count, patches_);
      for (int point = 0; point < kPoints; ++point) {
        multiply(count, output.depth, input.channels, {patches_.matrix(point), patches_.width, 1},
                 {filters.matrix(point), filters.width},
                 {products_.matrix(point), products_.width});
      }
      to_output(products_, first, count, output, bias, relu);
    });
    output.write({y + image * output.planar_size()});
    return true;
  }

  // False if the input's gradient needs the plain method.
  bool read_gradient(int64_t image, const float* dy) const {
    output.read(dy + image * output.planar_size());
    return output.is_even(energies_);
  }

  // `filters` is [out, in] at each point. `dfilters` is [in, out], and has no data if unwanted.
  void backward(int64_t image, const float* x, Points filters, Points dfilters, bool is_first,
                Output dx) const {
    const bool wants_both = dfilters.data != nullptr && dx.data != nullptr;
    // One block's products serve both gradients. With more, the input's memory is needed twice.
    if (wants_both && tiles() > kTilesAtOnce) {
      backward(image, x, filters, dfilters, is_first, {});
      return backward(image, x, filters, Points(0, 0), is_first, dx);
    }
    if (dfilters.data != nullptr) input.read(x + image * input.planar_size());
    each_block([&](int64_t first, int64_t count) {
      to_points<kBackA>(output, first, count, products_);
      if (dfilters.data != nullptr) to_points<kB>(input, first, count, patches_);
      for (int point = 0; point < kPoints; ++point) {
        float *patches = patches_.matrix(point), *products = products_.matrix(point);
        if (dfilters.data != nullptr) {
          multiply(input.channels, output.depth, count, {patches, 1, patches_.width},
                   {products, products_.width},
                   {dfilters.matrix(point), dfilters.width, !is_first || first > 0});
        }
        if (dx.data == nullptr) continue;
        multiply(count, input.depth, output.channels, {products, products_.width, 1},
                 {filters.matrix(point), filters.width}, {patches, patches_.width});
      }
      if (dx.data == nullptr) return;
      if (first == 0) input.clear();
      from_points<kBackB>(patches_, first, count, input,
                          [](float* to, int64_t, Vec value)
                              LOCKSTEP_LOOP { store(to, load(to) + value); });
    });
    if (dx.data != nullptr) input.write({dx.data + image * input.planar_size(), dx.accumulate});
  }

 private:
  template <class Body>
  void each_block(const Body& body) const {
    for (int64_t first = 0; first < tiles(); first += kTilesAtOnce)
      body(first, lesser(kTilesAtOnce, tiles() - first));
  }

  Points patches_, products_;
  float* energies_;
};

// Fills `filters`, as [in, out] at each point. `taps` is working memory of the same size.
void transform_filters(const Conv& shape, const float* weight, float* taps, Points filters) {
  const int64_t count = 9 * shape.in_channels, width = filters.width;
  transpose_padded(weight, count, shape.out_channels, count, taps, width);
  taps_to_points(taps, shape.in_channels, false, filters);
}

// The reverse, from the sum of `chunks` gradients that follow each other in memory.
void gather_weight_gradient(const Conv& shape, Points dfilters, int64_t chunks, float* taps,
                            Output dweight) {
  const int64_t count = 9 * shape.in_channels, width = dfilters.width;
  each_row(shape.in_channels, chunks * kPoints * width,
           [&](int64_t row) { points_to_taps(dfilters, chunks, row, taps); });
  transpose_unpadded(taps, width, count, shape.out_channels, dweight, count);
}

// In between, it pays only for images of few tiles.
bool is_wide(const Conv& shape) {
  return shape.in_channels * shape.out_channels > (Tiling(shape).tiles() <= 16 ? 64 : 128) * 128;
}

int64_t cost_of_image(const Conv& shape) {
  return shape.in_channels * shape.out_channels * shape.y.out * shape.x.out;
}

}  // namespace

// With few channels the transforms cost more than they save.
bool suits(const Conv& shape) {
  const auto is_plain = [](const Axis& axis) {
    return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1 && axis.out >= kOut;
  };
  return is_plain(shape.y) && is_plain(shape.x) && shape.groups == 1 &&
         lesser(shape.in_channels, shape.out_channels) >= 16 &&
         greater(shape.y.padding, shape.x.padding) <= 2;
}

void forward(const Conv& shape, const float* x, const float* weight, const float* bias,
             Activation activation, float* y) {
  if (is_wide(shape)) return wide_forward(shape, x, weight, bias, activation, y);
  Points filters(shape.in_channels, shape.out_channels);
  filters.data = scratch(Scratch::shared, 2 * filters.size());
  float* spare = filters.data + filters.size();
  transform_filters(shape, weight, spare, filters);
  pad_bias(bias, shape.out_channels, spare);
  each_row(shape.batch, cost_of_image(shape), [&](int64_t image) {
    if (!Worker(shape).forward(image, x, filters, spare, activation == Activation::relu, y))
      direct_forward(shape, image, x, weight, bias, activation, y);
  });
}

void backward(const Conv& shape, const float* x, const float* weight, const float* dy, Output dx,
              Output dweight) {
  if (is_wide(shape)) return wide_backward(shape, x, weight, dy, dx, dweight);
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
