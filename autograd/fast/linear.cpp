// A linear layer on bf16 activations. Where the number of outputs is no multiple of 8, as GPT-2's
// 50,257 is not, the weight's copy and the output are padded, so that tensor cores run at full
// speed. The parameters and their gradients never are.
#include "lockstep/autograd/detail/autocast.h"
#include "lockstep/autograd/fast/operands.h"
#include "lockstep/autograd/fast/rounded_weights.h"

namespace lockstep::fast {
namespace {

using kernels::Gemm;
using kernels::Matrix;

// Into bf16.
bool multiply_halves(const Gemm& g, const Tensor& c, const Tensor& bias = {}) {
  return note_taken(run(&FastTable::product, {g.m, g.n, g.k, g.a, g.b, DType::bf16, c.raw_data(),
                                              DType::bf16, halves(bias)}));
}

// Into f32.
bool multiply_floats(const Gemm& g) {
  return is_aligned(g.a.data) && is_aligned(g.b.data) && is_aligned(g.c.data) &&
         note_taken(run(&FastTable::product, {g.m, g.n, g.k, g.a, g.b, g.operands, g.c.data,
                                              DType::f32, g.bias, g.c.accumulate}));
}

void multiply_for_gradient(int64_t m, int64_t n, int64_t k, Matrix a, Matrix b, kernels::Output c) {
  const Gemm product{m, n, k, a, b, c, 1, DType::bf16};
  if (m > 0 && !multiply_floats(product)) kernels::run(Device::cuda, &Table::gemm, product);
}

// The gradient of the product, padded, from that of the output. One pass rounds it, takes it
// through the activation, and sums the bias's.
Tensor product_gradient(const Tensor& given, Activation activation, const Tensor& kept,
                        kernels::Output dbias) {
  const bool is_own = raw::is_sole_owner(given);
  const bool stays_f32 = given.dtype() == DType::f32 && given.shape().back() % 8 == 0;
  Tensor dy = stays_f32 ? aligned(given) : as_padded(given);
  const bool writes = stays_f32 || activation != Activation::none;
  if (!writes && dbias.data == nullptr) return dy;
  const bool is_writable = !stays_f32 && (is_own || !dy.is_same(given));
  Tensor dz = !writes || is_writable ? dy : empty_padded(dy.shape());
  run(&FastTable::product_gradient, {rows_of("linear", dy), dy.raw_data(), dy.dtype(), activation,
                                     halves(kept), writes ? halves(dz) : nullptr, dbias});
  return dz;
}

}  // namespace

// Older cards cannot multiply bf16. A program that asked for bf16 activations gets f32 there.
DType operand_type(Device device) {
  const bool lacks_bf16 =
      autocast.activations == DType::bf16 && device == Device::cuda && !keeps_bf16(device);
  return lacks_bf16 ? DType::f32 : autocast.operands;
}

bool multiply(Device device, const Gemm& g) {
  return device == Device::cuda && g.bias != nullptr && g.activation == Activation::none &&
         !kernels::is_tiny_product(g.m, g.n, g.k) && g.operands == DType::f32 &&
         is_usable(Kernel::product) && multiply_floats(g);
}

std::optional<Tensor> linear(const Tensor& input, const Tensor& weight, const Tensor& bias,
                             Activation activation) {
  if (!keeps_bf16(input.device())) return {};
  const int64_t m = rows_of("linear", input).count, n = weight.shape()[0], k = weight.shape()[1];
  if (k % 8 != 0 || !are_operands({input, weight, bias}) ||
      (bias.defined() && bias.shape() != Shape{n}) || !is_usable(Kernel::product) ||
      !is_usable(Kernel::activation)) {
    return {};
  }
  const int64_t padded = kernels::padded_width(n);
  const Tensor x = dense_as(DType::bf16, input), w = rounded(weight);
  Shape shape = input.shape();
  shape[shape.size() - 1] = n;
  const Tensor z = empty_padded(shape);
  if (!multiply_halves({m, padded, k, {x.raw_data(), k}, {w.raw_data(), k, true}}, z,
                       bias.defined() ? rounded(bias) : bias)) {
    return {};
  }
  const Tensor inputs[] = {input, weight, bias};
  const bool keeps_input = activation == Activation::gelu_tanh && autograd::is_recorded(inputs);
  const Tensor y = keeps_input ? empty_padded(shape) : z;
  if (activation != Activation::none)
    run(&FastTable::activate, activation, m * padded, halves(z), halves(y));

  return record(
      "linear", y, inputs,
      [=, x = Saved(x), w = Saved(w), kept = Saved(activation != Activation::none ? z : Tensor()),
       input_is_bf16 = input.dtype() == DType::bf16](const Tensor& dy, Gradients& dx) {
        const Tensor dz = product_gradient(dy, activation, *kept, output(dx, 2));
        if (dx.wanted(0)) {
          const Matrix a{dz.raw_data(), padded}, b{w->raw_data(), k};
          Tensor gradient = input_is_bf16 ? empty_like(*x) : Tensor();
          if (input_is_bf16 && multiply_halves({m, k, padded, a, b}, gradient)) {
            dx.add(0, std::move(gradient));
          } else {
            multiply_for_gradient(m, k, padded, a, b, output(dx, 0));
          }
        }
        if (!dx.wanted(1)) return;
        // The last few rows apart, so that the others make a multiple of 8.
        const kernels::Output dw = output(dx, 1);
        const int64_t most = n / 8 * 8;
        for (const auto& [first, rows] : {std::pair(int64_t{0}, most), std::pair(most, n - most)}) {
          multiply_for_gradient(rows, k, m, {halves(dz) + first, padded, true}, {x->raw_data(), k},
                                {dw.data + first * k, dw.accumulate});
        }
      });
}

}  // namespace lockstep::fast
