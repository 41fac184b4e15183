// Convolution as matrix products. Each image is unfolded into columns, [channel and tap, position],
// and one batched product per group then covers all images that fit the workspace. An image that
// does not fit alone is taken a range of positions at a time.
#include "lockstep/kernels/cuda/reduce.cuh"
#include "lockstep/kernels/cuda/window.cuh"

namespace lockstep::kernels::cuda {
namespace {

struct ConvChunk {
  int64_t first_image, images;
  int first_position, positions;
};

LOCKSTEP_KERNEL unfold_kernel(Windows windows, ConvChunk chunk, int64_t planes, const float* x,
                              float* columns) {
  for (const int64_t n : jobs(planes * chunk.positions)) {
    const int64_t plane = n / chunk.positions;
    const auto position = static_cast<int>(n - plane * chunk.positions);
    const float* from = x + plane * windows.inputs();
    float* to = columns + plane * windows.taps() * chunk.positions + position;
    windows.for_inputs(chunk.first_position + position, [&](int tap, int input) {
      to[int64_t{tap} * chunk.positions] = input < 0 ? 0 : from[input];
    });
  }
}

LOCKSTEP_KERNEL fold_kernel(Windows windows, ConvChunk chunk, int64_t planes, const float* columns,
                            Output dx) {
  for (const int64_t n : jobs(planes * windows.inputs())) {
    const int64_t plane = n / windows.inputs();
    const float* from = columns + plane * windows.taps() * chunk.positions;
    float sum = 0;
    windows.for_outputs(static_cast<int>(n - plane * windows.inputs()), [&](int tap, int output) {
      const int position = output - chunk.first_position;
      if (position >= 0 && position < chunk.positions) {
        sum += from[int64_t{tap} * chunk.positions + position];
      }
    });
    store_one(dx, n, sum);
  }
}

class ConvPlan {
 public:
  ConvPlan(const Context& context, const Conv& conv)
      : context_(context),
        conv_(conv),
        windows_(conv.y, conv.x),
        filters_(conv.out_channels / conv.groups),
        depth_(conv.in_channels / conv.groups * windows_.taps()),
        unfolded_rows_(depth_ * conv.groups),
        outputs_(windows_.outputs()),
        columns_(static_cast<float*>(context.workspace)) {}

  void forward(const float* x, const float* weight, float* y) const {
    for_chunks(0, [&](const ConvChunk& chunk) {
      unfold(chunk, x);
      for (int64_t group = 0; group < conv_.groups; ++group) {
        multiply(context_, {filters_,
                            chunk.positions,
                            depth_,
                            weights_of(group, weight, false),
                            columns_of(chunk, group, false),
                            {y + output_offset(chunk, group)},
                            outputs_,
                            conv_.out_channels * outputs_,
                            chunk.images});
      }
    });
  }

  void input_gradient(const float* weight, const float* dy, Output dx) const {
    for_chunks(0, [&](const ConvChunk& chunk) {
      for (int64_t group = 0; group < conv_.groups; ++group) {
        multiply(context_, {depth_,
                            chunk.positions,
                            filters_,
                            weights_of(group, weight, true),
                            outputs_of(chunk, group, dy),
                            {columns_ + group * depth_ * chunk.positions},
                            chunk.positions,
                            unfolded_rows_ * chunk.positions,
                            chunk.images});
      }
      const int64_t planes = chunk.images * conv_.in_channels;
      launch(context_, planes * windows_.inputs(), fold_kernel, windows_, chunk, planes, columns_,
             {dx.data + input_offset(chunk), dx.accumulate || chunk.first_position > 0});
    });
  }

  // Each image's product goes behind the columns, and they are then added in order.
  void weight_gradient(const float* x, const float* dy, Output dweight) const {
    const int64_t weights = conv_.out_channels * depth_;
    const auto add_images = [&](const float* products, int64_t images) {
      const Extent extent{1, images, weights};
      reduce_pieces<op::Add>(context_, extent, 1, 0.f, ReadArray<float>{products, extent},
                             WriteOutput{dweight});
    };
    if (conv_.batch * outputs_ == 0) return add_images(nullptr, 0);
    for_chunks(weights, [&](const ConvChunk& chunk) {
      unfold(chunk, x);
      float* products = columns_ + chunk.images * unfolded_rows_ * chunk.positions;
      const Output target = chunk.images == 1 ? dweight : Output{products};
      for (int64_t group = 0; group < conv_.groups; ++group) {
        multiply(context_, {filters_,
                            depth_,
                            chunk.positions,
                            outputs_of(chunk, group, dy),
                            columns_of(chunk, group, true),
                            {target.data + group * filters_ * depth_, target.accumulate},
                            depth_,
                            weights,
                            chunk.images});
      }
      if (chunk.images > 1) add_images(products, chunk.images);
      dweight.accumulate = true;
    });
  }

 private:
  // Chunks of several images leave `extra` floats for each.
  template <class Body>
  void for_chunks(int64_t extra, const Body& body) const {
    const auto room = static_cast<int64_t>(context_.workspace_bytes / sizeof(float));
    require_at_most(room, unfolded_rows_, "conv2d: input channels times kernel size");
    const int64_t images = larger(room / larger(unfolded_rows_ * outputs_ + extra, 1), 1);
    const int64_t positions = room / larger(unfolded_rows_, 1);
    const auto lock = lock_workspace();
    for (int64_t image = 0; image < conv_.batch; image += images) {
      for (int64_t position = 0; position < outputs_; position += positions) {
        body(ConvChunk{image, smaller(images, conv_.batch - image), static_cast<int>(position),
                       static_cast<int>(smaller(positions, outputs_ - position))});
      }
    }
  }

  void unfold(const ConvChunk& chunk, const float* x) const {
    const int64_t planes = chunk.images * conv_.in_channels;
    launch(context_, planes * chunk.positions, unfold_kernel, windows_, chunk, planes,
           x + input_offset(chunk), columns_);
  }

  int64_t input_offset(const ConvChunk& chunk) const {
    return chunk.first_image * conv_.in_channels * windows_.inputs();
  }
  int64_t output_offset(const ConvChunk& chunk, int64_t group) const {
    return (chunk.first_image * conv_.out_channels + group * filters_) * outputs_ +
           chunk.first_position;
  }

  Matrix weights_of(int64_t group, const float* weight, bool transposed) const {
    return {weight + group * filters_ * depth_, depth_, transposed, 0};
  }
  Matrix columns_of(const ConvChunk& chunk, int64_t group, bool transposed) const {
    return {columns_ + group * depth_ * chunk.positions, chunk.positions, transposed,
            unfolded_rows_ * chunk.positions};
  }
  Matrix outputs_of(const ConvChunk& chunk, int64_t group, const float* dy) const {
    return {dy + output_offset(chunk, group), outputs_, false, conv_.out_channels * outputs_};
  }

  const Context& context_;
  const Conv& conv_;
  Windows windows_;
  int64_t filters_, depth_;  // Per group: output channels, and the length of each one's weights.
  int64_t unfolded_rows_, outputs_;
  float* columns_;
};

void conv(const Context& context, const Conv& c, const float* x, const float* weight,
          const float* bias, Activation activation, float* y) {
  ConvPlan(context, c).forward(x, weight, y);
  apply_epilogue(context, {c.batch * c.out_channels, c.y.out * c.x.out},
                 {bias, c.out_channels, activation, nullptr}, y);
}

// One channel's elements, over all images.
struct ReadChannel {
  const float* data;
  int64_t channels, plane;

  LOCKSTEP_DEVICE float operator()(int64_t channel, int64_t n, int64_t) const {
    const int64_t image = n / plane;
    return data[(image * channels + channel) * plane + (n - image * plane)];
  }
};

void conv_backward(const Context& context, const Conv& c, const float* x, const float* weight,
                   const float* dy, Output dx, Output dweight, Output dbias) {
  const ConvPlan plan(context, c);
  if (dweight.data != nullptr) plan.weight_gradient(x, dy, dweight);
  if (dx.data != nullptr) plan.input_gradient(weight, dy, dx);
  if (dbias.data == nullptr) return;
  const int64_t plane = c.y.out * c.x.out;
  reduce_along<op::Add>(context, {c.out_channels, c.batch * plane, 1}, 0.f,
                        ReadChannel{dy, c.out_channels, plane}, WriteOutput{dbias});
}

}  // namespace

void add_conv(Table& table) {
  table.conv = conv;
  table.conv_backward = conv_backward;
}

}  // namespace lockstep::kernels::cuda
