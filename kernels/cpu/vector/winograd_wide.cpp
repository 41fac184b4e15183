// Winograd's method for many channels. The transformed filters, four times their usual size, would
// not fit the cache, and deep in a network an image has few tiles. So the filters are transformed a
// block at a time, and each block meets the tiles of several images.
#include "lockstep/kernels/cpu/vector/winograd_parts.h"

namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT::winograd {
namespace {

constexpr int64_t kTilesInRun = 144, kBlockIn = 64, kBlockOut = 64, kStripRows = 6 * kTileRows;

// Nine taps for each pair of channels of a block, and their points.
struct FilterBlock {
  FilterBlock() {
    points.data = scratch(Scratch::task, points.size() + 9 * kBlockIn * kBlockOut);
    taps = points.data + points.size();
  }
  Points points{kBlockIn, kBlockOut};
  float* taps;
};

// Some images of the batch, with a row of points for each of their tiles.
class Run : Tiling {
 public:
  // An empty batch is one run, so that it still gives the weights a gradient.
  template <class Body>
  static void each(const Conv& shape, const Body& body) {
    const int64_t runs =
        greater(divide_up(shape.batch, greater(kTilesInRun / Tiling(shape).tiles(), 1)), 1);
    for (int64_t run = 0; run < runs; ++run) {
      const int64_t first = shape.batch * run / runs;
      body(Run(shape, first, shape.batch * (run + 1) / runs - first));
    }
  }

  // fill(block, first input, inputs, first output, outputs) gives the filters' points. An image
  // that needs the plain method goes to plain(image).
  template <class Fill, class Plain>
  void convolve(const float* x, const Fill& fill, const float* bias, bool relu, Output y,
                const Plain& plain) const {
    read<kB>(input, x, patches_);
    // Where threads outnumber the blocks of outputs, they share a block's tiles.
    const int64_t rows = images_ * tiles(), strips = divide_up(rows, kStripRows);
    parallel_for(
        divide_up(output.channels, kBlockOut) * strips, kGrain, [&](int64_t begin, int64_t end) {
          for (int64_t block = begin / greater(strips, 1); block * strips < end; ++block) {
            multiply_block(fill, block * kBlockOut, greater(begin - block * strips, 0) * kStripRows,
                           lesser((end - block * strips) * kStripRows, rows));
          }
        });
    pad_bias(bias, output.channels, bias_);
    each_row(images_, output.size(), [&](int64_t i) {
      if (is_even_[i] == 0) return plain(first_ + i);
      Image image = output;
      image.data = scratch(Scratch::task, image.size());
      to_output(rows_of(i, products_), 0, tiles(), image, bias_, relu);
      image.write({y.data + (first_ + i) * image.planar_size(), y.accumulate});
    });
  }

  void add_weight_gradient(const float* x, const float* dy, Output dweight) const {
    read<kB>(input, x, patches_);
    read<kBackA>(output, dy, products_);
    const int64_t across = divide_up(input.channels, kBlockIn), row_step = 9 * input.channels;
    each_row(divide_up(output.channels, kBlockOut) * across, kGrain, [&](int64_t index) {
      const FilterBlock block;
      const int64_t out = index / across * kBlockOut,
                    outs = lesser(kBlockOut, output.channels - out);
      const int64_t in = index % across * kBlockIn, ins = lesser(kBlockIn, input.channels - in);
      for (int point = 0; point < kPoints; ++point) {
        multiply(ins, round_up(outs, kLanes), images_ * tiles(),
                 {patches_.matrix(point) + in, 1, patches_.width},
                 {products_.matrix(point) + out, products_.width},
                 {block.points.matrix(point), kBlockOut});
      }
      for (int64_t row = 0; row < ins; ++row) points_to_taps(block.points, 1, row, block.taps);
      transpose_unpadded(block.taps, kBlockOut, 9 * ins, outs,
                         {dweight.data + out * row_step + 9 * in, dweight.accumulate || first_ > 0},
                         row_step);
    });
  }

 private:
  // Rows of an odd number of cache lines spread over the cache's sets.
  Run(const Conv& shape, int64_t first, int64_t images)
      : Tiling(shape),
        first_(first),
        images_(images),
        patches_(images * tiles(), round_up(input.channels, 32) + 16),
        products_(images * tiles(), round_up(output.channels, 32) + 16) {
    patches_.data =
        scratch(Scratch::shared, patches_.size() + products_.size() + output.depth + images);
    products_.data = patches_.data + patches_.size();
    bias_ = products_.data + products_.size();
    is_even_ = bias_ + output.depth;
  }

  // The products of tiles [first, end), for the block of outputs from `out`.
  template <class Fill>
  void multiply_block(const Fill& fill, int64_t out, int64_t first, int64_t end) const {
    const FilterBlock block;
    const int64_t outs = lesser(kBlockOut, output.channels - out);
    for (int64_t in = 0; in < input.channels; in += kBlockIn) {
      const int64_t ins = lesser(kBlockIn, input.channels - in);
      fill(block, in, ins, out, outs);
      for (int point = 0; point < kPoints; ++point) {
        multiply(
            end - first, round_up(outs, kLanes), ins,
            {patches_.matrix(point) + first * patches_.width + in, patches_.width, 1},
            {block.points.matrix(point), kBlockOut},
            {products_.matrix(point) + first * products_.width + out, products_.width, in > 0});
      }
    }
  }

  Points rows_of(int64_t image, Points points) const {
    points.data += image * tiles() * points.width;
    return points;
  }

  template <const auto& T>
  void read(const Image& layout, const float* planes, const Points& points) const {
    each_row(images_, layout.size(), [&](int64_t i) {
      Image image = layout;
      image.data = scratch(Scratch::task, image.size() + image.height);
      image.read(planes + (first_ + i) * image.planar_size());
      is_even_[i] = image.is_even(image.data + image.size()) ? 1 : 0;
      to_points<T>(image, 0, tiles(), rows_of(i, points));
    });
  }

  const int64_t first_, images_;
  Points patches_, products_;
  float *bias_, *is_even_;
};

Axis reversed(const Axis& axis) { return {axis.out, axis.in, 3, 1, 2 - axis.padding, 1}; }

}  // namespace

void wide_forward(const Conv& shape, const float* x, const float* weight, const float* bias,
                  Activation activation, float* y) {
  const int64_t row_step = 9 * shape.in_channels;
  const auto fill = [=](const FilterBlock& block, int64_t in, int64_t ins, int64_t out,
                        int64_t outs) {
    transpose_padded(weight + out * row_step + 9 * in, row_step, outs, 9 * ins, block.taps,
                     kBlockOut);
    taps_to_points(block.taps, ins, false, block.points);
  };
  Run::each(shape, [&](const Run& run) {
    run.convolve(x, fill, bias, activation == Activation::relu, {y}, [&](int64_t image) {
      direct_forward(shape, image, x, weight, bias, activation, y);
    });
  });
}

void wide_backward(const Conv& shape, const float* x, const float* weight, const float* dy,
                   Output dx, Output dweight) {
  if (dweight.data != nullptr)
    Run::each(shape, [&](const Run& run) { run.add_weight_gradient(x, dy, dweight); });
  if (dx.data == nullptr) return;

  // The input's gradient is a convolution too: of dy, with the filters flipped and transposed.
  const Conv back{shape.batch, shape.out_channels, shape.in_channels,
                  1,           reversed(shape.y),  reversed(shape.x)};
  const auto fill = [&](const FilterBlock& block, int64_t in, int64_t ins, int64_t out,
                        int64_t outs) {
    for (int64_t row = 0; row < ins; ++row) {
      transpose_padded(weight + 9 * ((in + row) * shape.in_channels + out), 9, outs, 9,
                       block.taps + 9 * row * kBlockOut, kBlockOut);
    }
    taps_to_points(block.taps, ins, true, block.points);
  };
  Run::each(back, [&](const Run& run) {
    run.convolve(dy, fill, nullptr, false, dx,
                 [&](int64_t image) { direct_input_gradient(shape, image, weight, dy, dx); });
  });
}

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT::winograd
