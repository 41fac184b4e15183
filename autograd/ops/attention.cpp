#include <cmath>

#include "lockstep/autograd/detail/op.h"
#include "lockstep/autograd/fast/ops.h"

namespace lockstep {
namespace {

using namespace detail;

// Tensors as [batch, heads, position, depth]: q, k and v, or their gradients.
using Triple = std::array<Tensor, 3>;

// The plain kernels read f32, and the fast ones bf16.
Tensor readable_heads(const Tensor& x, DType dtype) {
  if (dtype == DType::bf16) return fast::as_heads(x);
  return x.strides().back() == 1 ? raw::to(x, dtype) : dense("attention", x);
}

// Each head, `times` times in a row.
Tensor repeat_heads(const Tensor& x, int64_t times) {
  return x.unsqueeze(2).expand({-1, -1, times, -1, -1}).flatten(1, 2);
}

kernels::Heads heads_of(const Tensor& x) {
  if (!x.defined() || x.dtype() != DType::f32) return {};
  return {floats(x), x.strides()[0], x.strides()[1], x.strides()[2]};
}

// Part `part` of `parts` of a contiguous [batch, position, width] tensor, cut into heads.
Tensor split_heads(const Tensor& x, int64_t heads, int part = 0, int parts = 1) {
  const int64_t positions = x.shape()[1], stride = x.shape()[2], width = stride / parts;
  return raw::view(x, {x.shape()[0], heads, positions, width / heads},
                   {positions * stride, width / heads, stride, 1}, part * width);
}

Triple split_qkv(const Tensor& qkv, int64_t heads) {
  return {split_heads(qkv, heads, 0, 3), split_heads(qkv, heads, 1, 3),
          split_heads(qkv, heads, 2, 3)};
}

Tensor additive_mask(const Tensor& given, const Shape& scores, const Tensor& q) {
  if (!given.defined()) return given;
  raw::require_same_device("attention", q, given);
  LOCKSTEP_REQUIRE(!is_grad_enabled() || !given.requires_grad(),
                   "attention: the mask is not differentiated. Detach it");
  LOCKSTEP_REQUIRE(raw::broadcast_shape("attention mask", given.shape(), scores) == scores,
                   "attention: the mask {} is larger than the scores {}", to_string(given.shape()),
                   to_string(scores));
  const Tensor mask = given.dtype() == DType::u8 ? where(given, 0, -INFINITY) : widened(given);
  raw::require_dtype("attention", "mask, unless it is u8,", mask, DType::f32);
  const Shape rows = raw::broadcast_shape("attention mask", mask.shape(), {scores.back()});
  return raw::expand(raw::contiguous(raw::expand(mask, rows)), scores);
}

// One attention, from its forward pass to its backward pass.
class Attended {
 public:
  Attended(const Triple& qkv, const Tensor& out, const AttentionOptions& options)
      : q_(qkv[0]), k_(qkv[1]), v_(qkv[2]), out_(out), mask_(Tensor()) {
    const Shape& q = qkv[0].shape();
    const int64_t keys = qkv[1].shape()[2];
    LOCKSTEP_REQUIRE(q[3] > 0 && (keys > 0 || q[2] == 0), "attention: the keys {} are empty",
                     to_string(qkv[1].shape()));
    const Tensor mask = additive_mask(options.mask, {q[0], q[1], q[2], keys}, out);
    mask_ = Saved(mask);
    log_sum_exp_ = empty({2, q[0], q[1], q[2]}, DType::f32, out.device());
    const auto scale =
        static_cast<float>(options.scale.value_or(1 / std::sqrt(static_cast<double>(q[3]))));
    shape_ = {q[0],
              q[1],
              q[2],
              keys,
              q[3],
              scale,
              options.causal,
              heads_of(qkv[0]),
              heads_of(qkv[1]),
              heads_of(qkv[2]),
              heads_of(out),
              heads_of(mask),
              floats(log_sum_exp_)};
    if (out.dtype() == DType::bf16) {
      fast::Attention{qkv, out, log_sum_exp_, scale, options.causal}.forward();
    } else if (out.numel() > 0) {
      kernels::run(out.device(), &Table::attention, shape_);
    }
  }

  void backward(const Tensor& dout, const Triple& dqkv) const {
    for (const Saved* saved : {&q_, &k_, &v_, &out_, &mask_})
      **saved;  // Throws if it was overwritten.
    if (dout.numel() == 0) {
      for (const Tensor& gradient : dqkv) raw::fill(gradient, 0);
      return;
    }
    if (dout.dtype() == DType::bf16) {
      return fast::Attention{{*q_, *k_, *v_}, *out_, log_sum_exp_, shape_.scale, shape_.causal}
          .backward(dout, dqkv);
    }
    kernels::run(dout.device(), &Table::attention_backward, shape_, heads_of(dout),
                 heads_of(dqkv[0]), heads_of(dqkv[1]), heads_of(dqkv[2]));
  }

 private:
  Saved q_, k_, v_, out_, mask_;
  Tensor log_sum_exp_;
  kernels::Attention shape_;
};

}  // namespace

Tensor scaled_dot_product_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                    const AttentionOptions& options) {
  LOCKSTEP_REQUIRE(q.dim() == 4 && k.dim() == 4 && v.shape() == k.shape() &&
                       (k.shape() == Shape{q.size(0), k.size(1), k.size(2), q.size(3)}) &&
                       (k.size(1) == q.size(1) || (k.size(1) > 0 && q.size(1) % k.size(1) == 0)),
                   "attention: q {}, k {} and v {} must be [batch, heads, position, depth], and q "
                   "may differ only in its "
                   "number of positions, or by a multiple of the heads",
                   to_string(q.shape()), to_string(k.shape()), to_string(v.shape()));
  for (const Tensor* input : {&q, &k, &v}) {
    require_floats("attention", "input", *input);
    raw::require_same_device("attention", q, *input);
  }
  const bool is_fast = fast::takes_attention(q.device(), q.shape(), k.shape(), options);
  if (!is_fast && k.size(1) != q.size(1)) {
    const int64_t group = q.size(1) / k.size(1);
    return scaled_dot_product_attention(q, repeat_heads(k, group), repeat_heads(v, group), options);
  }
  const DType dtype = is_fast ? DType::bf16 : DType::f32;
  const Tensor out = empty(q.shape(), dtype, q.device());
  const Attended attended(
      {readable_heads(q, dtype), readable_heads(k, dtype), readable_heads(v, dtype)}, out, options);
  return record("attention", out, {q, k, v},
                [attended, dtype, keys = k.shape()](const Tensor& dy, Gradients& dx) {
                  Triple dqkv{empty(dy.shape(), dtype, dy.device()),
                              empty(keys, dtype, dy.device()), empty(keys, dtype, dy.device())};
                  attended.backward(readable_heads(dy, dtype), dqkv);
                  for (int i = 0; i < 3; ++i) dx.add(i, std::move(dqkv[i]));
                });
}

Tensor self_attention(const Tensor& input, int64_t heads, const AttentionOptions& options) {
  LOCKSTEP_REQUIRE(
      input.dim() == 3 && heads > 0 && input.size(2) % 3 == 0 && input.size(2) / 3 % heads == 0,
      "self_attention: the input must be [batch, position, 3 * width], with width a "
      "multiple of the {} heads, but has the shape {}",
      heads, to_string(input.shape()));
  require_floats("self_attention", "input", input);
  const Shape q{input.size(0), heads, input.size(1), input.size(2) / 3 / heads};
  const DType dtype =
      fast::takes_attention(input.device(), q, q, options) ? DType::bf16 : DType::f32;
  const Tensor qkv = aligned(raw::to(input, dtype));
  const Tensor out = empty({qkv.size(0), qkv.size(1), qkv.size(2) / 3}, dtype, qkv.device());
  const Attended attended(split_qkv(qkv, heads), split_heads(out, heads), options);
  return record("self_attention", out, {input},
                [attended, heads, dtype, shape = qkv.shape()](const Tensor& dy, Gradients& dx) {
                  Tensor dqkv = empty(shape, dtype, dy.device());
                  attended.backward(split_heads(aligned(raw::to(dy, dtype)), heads),
                                    split_qkv(dqkv, heads));
                  dx.add(0, std::move(dqkv));
                });
}

}  // namespace lockstep
