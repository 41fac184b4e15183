// Convolution and pooling.
#include <climits>

#include "lockstep/autograd/detail/op.h"
#include "lockstep/autograd/fast/ops.h"

namespace lockstep {
namespace {

using namespace detail;

void require_images(const char* op, const Tensor& x) {
  LOCKSTEP_REQUIRE(
      x.dim() == 4 && x.shape()[1] > 0 && x.shape()[2] > 0 && x.shape()[3] > 0 &&
          x.shape()[2] * x.shape()[3] <= INT_MAX,
      "{}: the input must be [batch, channels, height, width], with 1 to 2^31 - 1 pixels "
      "an image, but has the shape {}",
      op, to_string(x.shape()));
}

kernels::Axis axis(const char* op, int64_t in, int64_t kernel, int64_t stride, int64_t padding,
                   int64_t dilation) {
  LOCKSTEP_REQUIRE(
      std::min({kernel, stride, dilation}) > 0 && padding >= 0 &&
          std::max({kernel, stride, padding, dilation}) <= INT_MAX,
      "{}: kernel ({}), stride ({}) and dilation ({}) must be positive, and padding ({}) "
      "not negative, all below 2^31",
      op, kernel, stride, dilation, padding);
  const int64_t span = (kernel - 1) * dilation + 1;
  LOCKSTEP_REQUIRE(span <= in + 2 * padding,
                   "{}: the kernel spans {} pixels, but the image has only {} with its padding", op,
                   span, in + 2 * padding);
  return {in, (in + 2 * padding - span) / stride + 1, kernel, stride, padding, dilation};
}

Tensor pool2d(const char* op, const Tensor& input, Size2d kernel, const Pool2dOptions& options,
              bool average) {
  require_images(op, input);
  const Tensor x = dense(op, input);
  const Size2d stride = options.stride.value_or(kernel), padding = options.padding;
  const kernels::Pool pool{x.shape()[0] * x.shape()[1],
                           axis(op, x.shape()[2], kernel.height, stride.height, padding.height, 1),
                           axis(op, x.shape()[3], kernel.width, stride.width, padding.width, 1),
                           average};
  LOCKSTEP_REQUIRE(2 * padding.height <= kernel.height && 2 * padding.width <= kernel.width,
                   "{}: the padding ({}, {}) may be at most half the kernel ({}, {})", op,
                   padding.height, padding.width, kernel.height, kernel.width);
  const Tensor y =
      empty({x.shape()[0], x.shape()[1], pool.y.out, pool.x.out}, DType::f32, x.device());
  const Tensor winners = empty(average ? Shape{0} : y.shape(), DType::i32, x.device());
  if (y.numel() > 0)
    kernels::run(x.device(), &Table::pool, pool, floats(x), floats(y), winners.data<int32_t>());
  return record(op, y, {input}, [=](const Tensor& dy, Gradients& dx) {
    const kernels::Output target = output(dx, 0);
    if (dy.numel() == 0) return;
    kernels::run(dy.device(), &Table::pool_backward, pool, winners.data<int32_t>(),
                 floats(raw::contiguous(dy)), target);
  });
}

kernels::Conv conv_shape(const Tensor& input, const Tensor& weight, const Conv2dOptions& options) {
  require_images("conv2d", input);
  const Shape &x = input.shape(), &w = weight.shape();
  LOCKSTEP_REQUIRE(
      w.size() == 4 && w[0] > 0 && options.groups > 0 && w[0] % options.groups == 0,
      "conv2d: the weight must be [out, in / groups, height, width], with out a multiple "
      "of the {} groups, but has the shape {}",
      options.groups, to_string(w));
  LOCKSTEP_REQUIRE(x[1] == w[1] * options.groups,
                   "conv2d: the input has {} channels (shape {}) but the weight expects {} (shape "
                   "{}, {} groups)",
                   x[1], to_string(x), w[1] * options.groups, to_string(w), options.groups);
  return {x[0],
          x[1],
          w[0],
          options.groups,
          axis("conv2d", x[2], w[2], options.stride.height, options.padding.height,
               options.dilation.height),
          axis("conv2d", x[3], w[3], options.stride.width, options.padding.width,
               options.dilation.width)};
}

}  // namespace

Tensor conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias,
              const Conv2dOptions& options, Activation activation) {
  if (activation == Activation::gelu_tanh) return gelu_tanh(conv2d(input, weight, bias, options));
  const kernels::Conv conv = conv_shape(input, weight, options);
  if (const auto y = fast::conv2d(conv, input, weight, bias, activation)) return *y;
  const Tensor x = dense("conv2d", input), w = dense("conv2d", "weight", weight, input);
  const Tensor b = dense_vector("conv2d", "bias", bias, conv.out_channels, input);
  const Tensor y =
      empty({conv.batch, conv.out_channels, conv.y.out, conv.x.out}, DType::f32, x.device());
  if (conv.batch > 0)
    kernels::run(x.device(), &Table::conv, conv, floats(x), floats(w), floats(b), activation,
                 floats(y));
  return record(
      "conv2d", y, {input, weight, bias},
      [=, x = Saved(x), w = Saved(w), kept = Saved(activation == Activation::relu ? y : Tensor())](
          const Tensor& dy, Gradients& dx) {
        if (conv.batch == 0) {
          dx.add(0, zeros_like(*x));
          dx.add(1, zeros_like(*w));
          return dx.add(2, zeros({conv.out_channels}, DType::f32, dy.device()));
        }
        const Tensor dz = through_activation(activation, *kept, dy);
        kernels::run(dz.device(), &Table::conv_backward, conv, floats(*x), floats(*w), floats(dz),
                     output(dx, 0), output(dx, 1), output(dx, 2));
      });
}

Tensor max_pool2d(const Tensor& x, Size2d kernel, const Pool2dOptions& options) {
  return pool2d("max_pool2d", x, kernel, options, false);
}

Tensor avg_pool2d(const Tensor& x, Size2d kernel, const Pool2dOptions& options) {
  return pool2d("avg_pool2d", x, kernel, options, true);
}

}  // namespace lockstep
