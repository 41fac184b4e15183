#include "lockstep/autograd/fast/operands.h"

namespace lockstep::fast {
namespace {

kernels::HalfHeads half_heads(const Tensor& x) {
  return {halves(x), x.strides()[0], x.strides()[1], x.strides()[2]};
}

kernels::HalfAttention describe(const Attention& a) {
  const auto size = [&](int tensor, int dim) { return static_cast<int>(a.qkv[tensor].size(dim)); };
  return {.batch = size(0, 0),
          .heads = size(0, 1),
          .kv_heads = size(1, 1),
          .queries = size(0, 2),
          .keys = size(1, 2),
          .depth = size(0, 3),
          .scale = a.scale,
          .causal = a.causal,
          .q = half_heads(a.qkv[0]),
          .k = half_heads(a.qkv[1]),
          .v = half_heads(a.qkv[2]),
          .out = half_heads(a.out),
          .log_sum_exp = floats(a.log_sum_exp)};
}

}  // namespace

bool takes_attention(Device device, const Shape& q, const Shape& k,
                     const AttentionOptions& options) {
  constexpr int64_t kLargest = kernels::kLargestFastAttention;
  return keeps_bf16(device) && !options.mask.defined() && options.scale.value_or(1) > 0 &&
         q.numel() > 0 && k.numel() > 0 && q[3] % 8 == 0 &&
         q[3] <= kernels::kDeepestFastAttention && q[0] * q[1] * std::max(q[2], k[2]) < kLargest &&
         3 * q[1] * q[3] < kLargest && is_usable(Kernel::attention);
}

Tensor as_heads(const Tensor& x) {
  const Tensor heads = raw::to(x, DType::bf16);
  const Shape& strides = heads.strides();
  const bool suits = is_aligned(heads.raw_data()) && strides[3] == 1 &&
                     (strides[0] | strides[1] | strides[2]) % 8 == 0 &&
                     strides[2] < kernels::kLargestFastAttention;
  return suits ? heads : raw::clone(heads);
}

void Attention::forward() const { run(&FastTable::attention, describe(*this)); }

void Attention::backward(const Tensor& dout, const std::array<Tensor, 3>& dqkv) const {
  const Tensor workspace =
      empty({out.size(0), out.size(1), (out.size(2) + 1) / 2, 4}, DType::f32, Device::cuda);
  run(&FastTable::attention_backward, describe(*this),
      {half_heads(dout), half_heads(dqkv[0]), half_heads(dqkv[1]), half_heads(dqkv[2]),
       floats(workspace)});
}

}  // namespace lockstep::fast
