#pragma once

#include <array>
#include <optional>

#include "lockstep/autograd/ops.h"
#include "lockstep/kernels/detail/table.h"

// Where the ops in ../ops/ turn off to the GPU's fast kernels. Each of these declines whatever its
// kernel does not cover, bad arguments included, and the op then takes its plain way.
namespace lockstep::fast {

// The type to which a plain product on this device rounds its operands.
DType operand_type(Device device);

// A product with a bias, in one pass.
bool multiply(Device device, const kernels::Gemm& product);

std::optional<Tensor> linear(const Tensor& x, const Tensor& weight, const Tensor& bias,
                             Activation activation);
std::optional<Tensor> conv2d(const kernels::Conv& conv, const Tensor& x, const Tensor& weight,
                             const Tensor& bias, Activation activation);
// As add_layer_norm. The residual may be undefined.
std::optional<std::array<Tensor, 2>> layer_norm(const Tensor& x, const Tensor& residual,
                                                const Tensor& weight, const Tensor& bias,
                                                double eps);
// The labels are contiguous i64.
std::optional<Tensor> cross_entropy(const Tensor& logits, const Tensor& labels,
                                    int64_t ignore_index, Reduction reduction);

// The output alone, of a bf16 input.
std::optional<Tensor> dropout(const kernels::Dropout& mask, const Tensor& x);

// q and k are shapes [batch, heads, position, depth].
bool takes_attention(Device device, const Shape& q, const Shape& k,
                     const AttentionOptions& options);
// As bf16, in memory that the attention kernels can read.
Tensor as_heads(const Tensor& x);

struct Attention {
  std::array<Tensor, 3> qkv;
  Tensor out, log_sum_exp;
  float scale;
  bool causal;

  void forward() const;
  void backward(const Tensor& dout, const std::array<Tensor, 3>& dqkv) const;
};

}  // namespace lockstep::fast
