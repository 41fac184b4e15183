// The parts of a Llama block that have kernels of their own.
#include "lockstep/autograd/detail/op.h"
#include "lockstep/nn/functional.h"

namespace lockstep::nn::functional {
namespace {

using lockstep::detail::dense, lockstep::detail::floats, lockstep::detail::output;

void turn_pairs(const Tensor& x, const Tensor& cos, const Tensor& sin, float direction,
                kernels::Output y) {
  if (x.numel() == 0) return;
  kernels::run(
      x.device(), &kernels::Table::rotary,
      {x.size(0), x.size(1), x.size(2), x.size(3) / 2, floats(cos), floats(sin), direction},
      floats(x), y);
}

}  // namespace

Tensor rotary(const Tensor& input, const Tensor& cos, const Tensor& sin) {
  LOCKSTEP_REQUIRE(input.dim() == 4 && input.size(3) % 2 == 0 && cos.shape() == sin.shape() &&
                       (cos.shape() == Shape{input.size(1), input.size(3) / 2}),
                   "rotary: the input {} must be [batch, position, heads, depth] with an even "
                   "depth, and cos {} and sin {} must be [position, depth / 2]",
                   to_string(input.shape()), to_string(cos.shape()), to_string(sin.shape()));
  LOCKSTEP_REQUIRE(!is_grad_enabled() || !(cos.requires_grad() || sin.requires_grad()),
                   "rotary: cos and sin are not differentiated. Detach them");
  const Tensor x = dense("rotary", input), y = empty_like(x);
  const Tensor c = dense("rotary", "cos", cos, x), s = dense("rotary", "sin", sin, x);
  turn_pairs(x, c, s, 1, {floats(y)});
  return autograd::record(
      "rotary", y, {input},
      [c = autograd::Saved(c), s = autograd::Saved(s)](const Tensor& dy, autograd::Gradients& dx) {
        turn_pairs(raw::contiguous(dy), *c, *s, -1, output(dx, 0));
      });
}

Tensor swiglu(const Tensor& gate, const Tensor& up) {
  LOCKSTEP_REQUIRE(gate.shape() == up.shape(), "swiglu: the shapes {} and {} must be equal",
                   to_string(gate.shape()), to_string(up.shape()));
  const Tensor a = dense("swiglu", gate), b = dense("swiglu", "second input", up, gate);
  const Tensor y = empty_like(a);
  if (y.numel() > 0)
    kernels::run(y.device(), &kernels::Table::swiglu, y.numel(), floats(a), floats(b), floats(y));
  return autograd::record(
      "swiglu", y, {gate, up},
      [a = autograd::Saved(a), b = autograd::Saved(b)](const Tensor& dy, autograd::Gradients& dx) {
        const kernels::Output targets[] = {output(dx, 0), output(dx, 1)};
        if (dy.numel() == 0) return;
        kernels::run(dy.device(), &kernels::Table::swiglu_backward, dy.numel(), floats(*a),
                     floats(*b), floats(raw::contiguous(dy)), targets[0], targets[1]);
      });
}

}  // namespace lockstep::nn::functional
