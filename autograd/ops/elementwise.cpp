#include "lockstep/autograd/detail/autocast.h"
#include "lockstep/autograd/detail/op.h"

namespace lockstep {
namespace {

using namespace detail;
namespace op = kernels::op;

// Overwrites dy if nobody else can see it, which saves memory and a trip to it.
template <class Op>
Tensor unary_gradient(const Tensor& kept, const Tensor& dy, float parameter) {
  const bool reuses = dy.is_contiguous() && raw::is_sole_owner(dy);
  const Tensor gradient = raw::contiguous(dy);
  Tensor dx = reuses || !dy.is_contiguous() ? gradient : empty_like(dy);
  if (dx.numel() == 0) return dx;
  kernels::run(dy.device(), &Table::unary_backward, kernels::UnaryOps::id<Op>, parameter,
               dx.numel(), floats(kept), floats(gradient), {floats(dx)});
  return dx;
}

template <class Op>
Tensor unary(const char* name, const Tensor& input, float parameter = 0) {
  const Tensor x = dense(name, input);
  const Tensor y = empty_like(x);
  if (y.numel() > 0) {
    kernels::run(x.device(), &Table::unary, kernels::UnaryOps::id<Op>, parameter, x.numel(),
                 floats(x), floats(y));
  }
  return record(
      name, y, {input},
      [parameter, kept = Saved(Op::kKeepsOutput ? y : x)](const Tensor& dy, Gradients& dx) {
        dx.add(0, unary_gradient<Op>(*kept, dy, parameter));
      });
}

// A factor is kept only if the other one needs a gradient.
Saved saved_for(const Tensor& other, const Tensor& factor) {
  return Saved(other.requires_grad() ? factor : Tensor());
}

// The winner takes the gradient, and a tie splits it. Beside a NaN neither loses, as in PyTorch.
template <class Op>
Tensor extreme(const char* name, const Operand& first, const Operand& second) {
  const Tensor a = first.like(second), b = second.like(first);
  const auto loses = std::is_same_v<Op, op::Max> ? lt : gt;
  return record(name, raw::binary<Op>(a, b, name), {a, b},
                [loses, a = Saved(a), b = Saved(b)](const Tensor& dy, Gradients& dx) {
                  const Tensor share = where(eq(*a, *b), dy * 0.5, dy);
                  if (dx.wanted(0)) dx.add(0, where(loses(*a, *b), 0, share));
                  if (dx.wanted(1)) dx.add(1, where(loses(*b, *a), 0, share));
                });
}

template <class Op>
Tensor compare(const char* name, const Operand& a, const Operand& b) {
  return raw::compare(name, kernels::CompareOps::id<Op>, a.like(b), b.like(a));
}

}  // namespace

Tensor detail::through_activation(Activation activation, const Tensor& kept, const Tensor& dy) {
  switch (activation) {
    case Activation::relu:
      return unary_gradient<op::Relu>(kept, dy, 0);
    case Activation::gelu_tanh:
      return unary_gradient<op::GeluTanh>(kept, dy, 0);
    case Activation::none:
      break;
  }
  return raw::contiguous(dy);
}

Tensor Operand::like(const Operand& other) const {
  const std::optional<Tensor>& model = tensor_ ? tensor_ : other.tensor_;
  if (!model) return full({}, number_);
  // Arithmetic on activations is done in f32. Other bf16 tensors stay so among themselves.
  const auto wants_f32 = [](const std::optional<Tensor>& x) {
    return x && (x->dtype() == DType::f32 || x->requires_grad());
  };
  if (model->dtype() == DType::bf16 &&
      (autocast.activations == DType::bf16 || wants_f32(tensor_) || wants_f32(other.tensor_))) {
    return tensor_ ? widened(*tensor_) : full({}, number_, DType::f32, model->device());
  }
  return tensor_ ? *tensor_ : raw::scalar_like(*model, number_);
}

Tensor operator+(const Operand& first, const Operand& second) {
  const Tensor a = first.like(second), b = second.like(first);
  return record("add", raw::binary<op::Add>(a, b, "add"), {a, b}, to_both_terms);
}

Tensor operator-(const Operand& first, const Operand& second) {
  const Tensor a = first.like(second), b = second.like(first);
  return record("sub", raw::binary<op::Sub>(a, b, "sub"), {a, b},
                [](const Tensor& dy, Gradients& dx) {
                  dx.add(0, dy);
                  if (dx.wanted(1)) dx.add(1, -dy);
                });
}

Tensor operator*(const Operand& first, const Operand& second) {
  const Tensor a = first.like(second), b = second.like(first);
  return record("mul", raw::binary<op::Mul>(a, b, "mul"), {a, b},
                [a = saved_for(b, a), b = saved_for(a, b)](const Tensor& dy, Gradients& dx) {
                  if (dx.wanted(0)) dx.add(0, dy * *b);
                  if (dx.wanted(1)) dx.add(1, dy * *a);
                });
}

Tensor operator/(const Operand& first, const Operand& second) {
  const Tensor a = first.like(second), b = second.like(first);
  return record("div", raw::binary<op::Div>(a, b, "div"), {a, b},
                [a = saved_for(b, a), b = Saved(b)](const Tensor& dy, Gradients& dx) {
                  const Tensor da = dy / *b;
                  dx.add(0, da);
                  if (dx.wanted(1)) dx.add(1, -da * (*a / *b));
                });
}

Tensor operator-(const Tensor& x) { return x * -1; }
Tensor maximum(const Operand& a, const Operand& b) { return extreme<op::Max>("maximum", a, b); }
Tensor minimum(const Operand& a, const Operand& b) { return extreme<op::Min>("minimum", a, b); }

// As in PyTorch, only what lies strictly between the bounds gets a gradient.
Tensor clamp(const Tensor& x, double low, double high) {
  LOCKSTEP_REQUIRE(low <= high, "clamp: low ({}) must not be above high ({})", low, high);
  const Tensor bounded = minimum(maximum(x.detach(), low), high);
  return x.requires_grad() ? where(gt(x, low) * lt(x, high), x, bounded) : bounded;
}

Tensor eq(const Operand& a, const Operand& b) { return compare<op::Equal>("eq", a, b); }
Tensor ne(const Operand& a, const Operand& b) { return compare<op::NotEqual>("ne", a, b); }
Tensor lt(const Operand& a, const Operand& b) { return compare<op::Less>("lt", a, b); }
Tensor le(const Operand& a, const Operand& b) { return compare<op::LessEqual>("le", a, b); }
Tensor gt(const Operand& a, const Operand& b) { return compare<op::Less>("gt", b, a); }
Tensor ge(const Operand& a, const Operand& b) { return compare<op::LessEqual>("ge", b, a); }

Tensor where(const Tensor& mask, const Operand& yes, const Operand& no) {
  // Two numbers give f32, on the mask's device.
  const auto placed = [&](const Tensor& x) { return x.dim() == 0 ? x.to(mask.device()) : x; };
  const Tensor a = placed(yes.like(no)), b = placed(no.like(yes));
  return record("where", raw::where(mask, a, b), {a, b},
                [mask = Saved(mask)](const Tensor& dy, Gradients& dx) {
                  if (dx.wanted(0)) dx.add(0, where(*mask, dy, 0));
                  if (dx.wanted(1)) dx.add(1, where(*mask, 0, dy));
                });
}

Tensor exp(const Tensor& x) { return unary<op::Exp>("exp", x); }
Tensor log(const Tensor& x) { return unary<op::Log>("log", x); }
Tensor sqrt(const Tensor& x) { return unary<op::Sqrt>("sqrt", x); }
Tensor pow(const Tensor& x, double exponent) {
  return unary<op::Pow>("pow", x, static_cast<float>(exponent));
}
Tensor abs(const Tensor& x) { return unary<op::Abs>("abs", x); }
Tensor sin(const Tensor& x) { return unary<op::Sin>("sin", x); }
Tensor cos(const Tensor& x) { return unary<op::Cos>("cos", x); }
Tensor relu(const Tensor& x) { return unary<op::Relu>("relu", x); }
Tensor tanh(const Tensor& x) { return unary<op::Tanh>("tanh", x); }
Tensor sigmoid(const Tensor& x) { return unary<op::Sigmoid>("sigmoid", x); }
Tensor softplus(const Tensor& x) { return unary<op::Softplus>("softplus", x); }
Tensor gelu(const Tensor& x) { return unary<op::Gelu>("gelu", x); }
Tensor gelu_tanh(const Tensor& x) { return unary<op::GeluTanh>("gelu_tanh", x); }

}  // namespace lockstep
