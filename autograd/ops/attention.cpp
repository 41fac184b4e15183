#include <cmath>

#include "lockstep/autograd/detail/op.h"

namespace lockstep {
namespace {

using namespace detail;

// Tensors as [batch, heads, position, depth]: q, k and v, or their gradients.
using Triple = std::array<Tensor, 3>;

Tensor with_dense_rows(const Tensor& x) { return x.strides().back() == 1 ? x : raw::clone(x); }

kernels::Heads heads_of(const Tensor& x) {
  if (!x.defined()) return {};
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
  const Tensor mask = given.dtype() == DType::u8 ? where(given, 0, -INFINITY) : given;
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
    if (out.numel() > 0) kernels::run(out.device(), &Table::attention, shape_);
  }

  void backward(const Tensor& dout, const Triple& dqkv) const {
    for (const Saved* saved : {&q_, &k_, &v_, &out_, &mask_})
      **saved;  // Throws if it was overwritten.
    if (dout.numel() == 0) {
      for (const Tensor& gradient : dqkv) raw::fill(gradient, 0);
      return;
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
  LOCKSTEP_REQUIRE(
      q.dim() == 4 && k.dim() == 4 && v.shape() == k.shape() &&
          (k.shape() == Shape{q.size(0), q.size(1), k.size(2), q.size(3)}),
      "attention: q {}, k {} and v {} must be [batch, heads, position, depth], and only "
      "the number of q's positions may differ",
      to_string(q.shape()), to_string(k.shape()), to_string(v.shape()));
  for (const Tensor* input : {&q, &k, &v}) {
    raw::require_dtype("attention", "input", *input, DType::f32);
    raw::require_same_device("attention", q, *input);
  }
  const Tensor out = empty_like(q);
  const Attended attended({with_dense_rows(q), with_dense_rows(k), with_dense_rows(v)}, out,
                          options);
  return record("attention", out, {q, k, v},
                [attended, keys = k.shape()](const Tensor& dy, Gradients& dx) {
                  Triple dqkv{empty_like(dy), empty(keys, DType::f32, dy.device()),
                              empty(keys, DType::f32, dy.device())};
                  attended.backward(with_dense_rows(dy), dqkv);
                  for (int i = 0; i < 3; ++i) dx.add(i, std::move(dqkv[i]));
                });
}

Tensor self_attention(const Tensor& input, int64_t heads, const AttentionOptions& options) {
  LOCKSTEP_REQUIRE(
      input.dim() == 3 && heads > 0 && input.size(2) % 3 == 0 && input.size(2) / 3 % heads == 0,
      "self_attention: the input must be [batch, position, 3 * width], with width a "
      "multiple of the {} heads, but has the shape {}",
      heads, to_string(input.shape()));
  const Tensor qkv = dense("self_attention", input);
  const Tensor out = empty({qkv.size(0), qkv.size(1), qkv.size(2) / 3}, DType::f32, qkv.device());
  const Attended attended(split_qkv(qkv, heads), split_heads(out, heads), options);
  return record("self_attention", out, {input},
                [attended, heads, shape = qkv.shape()](const Tensor& dy, Gradients& dx) {
                  Tensor dqkv = empty(shape, DType::f32, dy.device());
                  attended.backward(split_heads(raw::contiguous(dy), heads),
                                    split_qkv(dqkv, heads));
                  dx.add(0, std::move(dqkv));
                });
}

}  // namespace lockstep
