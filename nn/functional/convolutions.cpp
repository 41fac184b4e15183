// Other convolutions, through the kernels of conv2d.
#include <climits>

#include "lockstep/autograd/detail/op.h"
#include "lockstep/nn/functional.h"

namespace lockstep::nn::functional {
namespace {

// The axis of the plain convolution that goes the other way: from our output to our input.
kernels::Axis opposite_axis(int64_t in, int64_t kernel, int64_t stride, int64_t padding,
                            int64_t output_padding, int64_t dilation) {
  LOCKSTEP_REQUIRE(std::min({kernel, stride, dilation}) > 0 && padding >= 0 &&
                       std::max({in, kernel, stride, padding, dilation}) <= INT_MAX,
                   "conv_transpose2d: kernel ({}), stride ({}) and dilation ({}) must be positive, "
                   "and padding ({}) not negative, all below 2^31",
                   kernel, stride, dilation, padding);
  LOCKSTEP_REQUIRE(output_padding >= 0 && output_padding < std::max(stride, dilation),
                   "conv_transpose2d: output_padding ({}) must be at least 0, and below the stride "
                   "({}) or the dilation ({})",
                   output_padding, stride, dilation);
  const int64_t out =
      (in - 1) * stride - 2 * padding + (kernel - 1) * dilation + output_padding + 1;
  LOCKSTEP_REQUIRE(out > 0 && out <= INT_MAX,
                   "conv_transpose2d: with the padding {}, {} pixels would become {}", padding, in,
                   out);
  return {out, in, kernel, stride, padding, dilation};
}

kernels::Conv opposite_conv(const Shape& x, const Shape& w, const ConvTranspose2dOptions& options) {
  LOCKSTEP_REQUIRE(x.size() == 4 && w.size() == 4 && x[1] == w[0] && x[2] * x[3] > 0 &&
                       w[0] * w[1] > 0 && options.groups > 0 && w[0] % options.groups == 0,
                   "conv_transpose2d: the input must be [batch, in, height, width] and the weight "
                   "[in, out / groups, height, width], with in a multiple of the {} groups, but "
                   "they have the shapes {} and {}",
                   options.groups, to_string(x), to_string(w));
  return {x[0],
          w[1] * options.groups,
          w[0],
          options.groups,
          opposite_axis(x[2], w[2], options.stride.height, options.padding.height,
                        options.output_padding.height, options.dilation.height),
          opposite_axis(x[3], w[3], options.stride.width, options.padding.width,
                        options.output_padding.width, options.dilation.width)};
}

// The input gradient of that convolution, whose own input gradient is the convolution itself.
Tensor run_backwards(const kernels::Conv& conv, const Tensor& input, const Tensor& weight) {
  using namespace lockstep::detail;
  const Tensor x = dense("conv_transpose2d", input),
               w = dense("conv_transpose2d", "weight", weight, input);
  const Tensor y =
      empty({conv.batch, conv.in_channels, conv.y.in, conv.x.in}, DType::f32, x.device());
  if (conv.batch > 0) {
    kernels::run(x.device(), &Table::conv_backward, conv, floats(y), floats(w), floats(x),
                 {floats(y)}, {}, {});
  }
  return record("conv_transpose2d", y, {input, weight},
                [conv, x = Saved(x), w = Saved(w)](const Tensor& dy, Gradients& dx) {
                  const Tensor gradient = raw::contiguous(dy), dinput = empty_like(*x);
                  if (conv.batch > 0 && dx.wanted(0)) {
                    kernels::run(dy.device(), &Table::conv, conv, floats(gradient), floats(*w),
                                 nullptr, Activation::none, floats(dinput));
                  }
                  dx.add(0, dinput);
                  if (conv.batch == 0) return dx.add(1, zeros_like(*w));
                  if (!dx.wanted(1)) return;
                  kernels::run(dy.device(), &Table::conv_backward, conv, floats(gradient),
                               floats(*w), floats(*x), {}, output(dx, 1), {});
                });
}

}  // namespace

Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias,
              const Conv1dOptions& options) {
  LOCKSTEP_REQUIRE(x.dim() == 3 && weight.dim() == 3,
                   "conv1d: the input must be [batch, in, length] and the weight [out, in / "
                   "groups, kernel], but they have the shapes {} and {}",
                   to_string(x.shape()), to_string(weight.shape()));
  return conv2d(x.unsqueeze(2), weight.unsqueeze(2), bias,
                {{1, options.stride}, {0, options.padding}, {1, options.dilation}, options.groups})
      .squeeze(2);
}

Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const ConvTranspose2dOptions& options) {
  const kernels::Conv conv = opposite_conv(x.shape(), weight.shape(), options);
  lockstep::detail::dense_vector("conv_transpose2d", "bias", bias, conv.in_channels, x);
  // A generator's first layer spreads one pixel over the kernel, which is one product for the
  // batch.
  const auto spreads = [](const kernels::Axis& axis) {
    return axis.out == 1 && axis.in == axis.kernel && axis.padding == 0;
  };
  const Tensor y = spreads(conv.y) && spreads(conv.x) && conv.groups == 1
                       ? matmul(x.flatten(1), weight.flatten(1))
                             .reshape({conv.batch, conv.in_channels, conv.y.in, conv.x.in})
                       : run_backwards(conv, x, weight);
  return bias.defined() ? y + bias.reshape({conv.in_channels, 1, 1}) : y;
}

}  // namespace lockstep::nn::functional
