// Convolution in cuDNN, on f32 or bf16. A bias or an activation takes one more pass, which gives
// f32.
#include "lockstep/autograd/fast/operands.h"
#include "lockstep/autograd/fast/rounded_weights.h"

namespace lockstep::fast {

std::optional<Tensor> conv2d(const kernels::Conv& conv, const Tensor& input, const Tensor& weight,
                             const Tensor& bias, Activation activation) {
  using kernels::ConvPass;
  if (input.device() != Device::cuda || !are_operands({input, weight}) || !is_usable(Kernel::conv))
    return {};
  const DType dtype = keeps_bf16(Device::cuda) ? DType::bf16 : DType::f32;
  const auto has = [&](ConvPass::Kind kind) {
    return note_taken(run(&FastTable::has_conv, {conv, kind, dtype}));
  };
  const auto lacks = [&](ConvPass::Kind kind, const Tensor& differentiated) {
    return autograd::is_recorded({&differentiated, 1}) && !has(kind);
  };
  if (!has(ConvPass::output) || lacks(ConvPass::input_gradient, input) ||
      lacks(ConvPass::weight_gradient, weight)) {
    return {};
  }
  const auto convolve = [=](ConvPass::Kind kind, const Tensor& x, const Tensor& w,
                            const Tensor& y) {
    run(&FastTable::conv, {conv, kind, dtype}, x.raw_data(), w.raw_data(), y.raw_data());
  };

  const Tensor x = dense_as(dtype, input);
  const Tensor w = dtype == DType::bf16 ? rounded(weight) : dense_as(dtype, weight);
  const Tensor b = dense_vector("conv2d", "bias", bias, conv.out_channels, input);
  const Tensor sums =
      empty({conv.batch, conv.out_channels, conv.y.out, conv.x.out}, dtype, Device::cuda);
  convolve(ConvPass::output, x, w, sums);
  Tensor y = sums;
  if (b.defined() || activation != Activation::none) {
    if (dtype != DType::f32) y = empty(sums.shape(), DType::f32, Device::cuda);
    run(&FastTable::conv_epilogue, conv, dtype, sums.raw_data(), floats(b), activation, floats(y));
  }

  return record(
      "conv2d", y, {input, weight, bias},
      [=, x = Saved(x), w = Saved(w), kept = Saved(activation == Activation::relu ? y : Tensor()),
       filters = weight.shape()](const Tensor& dy, Gradients& dx) {
        const Tensor dz = through_activation(activation, *kept, dy);
        if (dx.wanted(2)) {
          kernels::run(Device::cuda, &Table::conv_backward, conv, nullptr, nullptr, floats(dz), {},
                       {}, output(dx, 2));
        }
        const Tensor g = dense_as(dtype, dz);
        if (dx.wanted(0)) {
          Tensor gradient = empty_like(*x);
          convolve(ConvPass::input_gradient, gradient, *w, g);
          dx.add(0, std::move(gradient));
        }
        if (dx.wanted(1)) {
          Tensor gradient = empty(filters, dtype, Device::cuda);
          convolve(ConvPass::weight_gradient, *x, gradient, g);
          dx.add(1, std::move(gradient));
        }
      });
}

}  // namespace lockstep::fast
