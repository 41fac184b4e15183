#pragma once

#include "lockstep/autograd/autograd.h"
#include "lockstep/autograd/ops.h"
#include "lockstep/tensor/detail/raw.h"

// What the files in ops/ share.
namespace lockstep::detail {

using autograd::Gradients;
using autograd::record;
using autograd::Saved;
using kernels::Table;

// Null for an undefined tensor.
inline float* floats(const Tensor& tensor) {
  return tensor.defined() ? tensor.data<float>() : nullptr;
}

inline kernels::Output output(Gradients& gradients, int input) {
  const Gradients::Target target = gradients.target(input);
  return {target.data, target.accumulate};
}

// The gradient of an input, as a tensor to add parts into.
inline Tensor zeroed_target(Gradients& gradients, int input, const Shape& shape, Device device) {
  const Gradients::Target target = gradients.target(input);
  Tensor sum = from_blob(target.data, shape, DType::f32, device);
  if (!target.accumulate) raw::fill(sum, 0);
  return sum;
}

// The backward of a sum.
inline void to_both_terms(const Tensor& dy, Gradients& dx) {
  for (int term = 0; term < 2; ++term) dx.add(term, dy);
}

inline void require_floats(const char* op, const char* role, const Tensor& tensor) {
  if (!is_floating(tensor.dtype())) raw::require_dtype(op, role, tensor, DType::f32);
}

inline bool is_aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }

// Contiguous. On a GPU also aligned, since NVIDIA's libraries choose the order of their sums by it.
inline Tensor aligned(const Tensor& tensor) {
  const bool is_placed = tensor.device() == Device::cpu || is_aligned(tensor.raw_data());
  return is_placed && tensor.is_contiguous() ? tensor : raw::clone(tensor);
}

// bf16 as f32, in the graph. Any other tensor stays as it is.
inline Tensor widened(const Tensor& tensor) {
  return tensor.dtype() == DType::bf16 ? tensor.to(DType::f32) : tensor;
}

// Contiguous f32 for a kernel, on the device of `peer`. bf16 is widened, so an op needs no kernel
// for it. An undefined tensor stays so.
inline Tensor dense(const char* op, const char* role, const Tensor& tensor, const Tensor& peer) {
  if (!tensor.defined()) return tensor;
  require_floats(op, role, tensor);
  raw::require_same_device(op, peer, tensor);
  return tensor.dtype() == DType::f32 ? aligned(tensor) : raw::to(tensor, DType::f32);
}

inline Tensor dense(const char* op, const Tensor& input) {
  return dense(op, "input", input, input);
}

// The same, for a weight or a bias that must have `size` elements in one dimension.
inline Tensor dense_vector(const char* op, const char* role, const Tensor& vector, int64_t size,
                           const Tensor& peer) {
  LOCKSTEP_REQUIRE(!vector.defined() || vector.shape() == Shape{size},
                   "{}: the {} must have the shape [{}], but has {}", op, role, size,
                   to_string(vector.shape()));
  return dense(op, role, vector, peer);
}

// Contiguous i64, from any integer dtype.
inline Tensor dense_indices(const char* op, const char* role, const Tensor& indices,
                            const Tensor& peer) {
  if (is_floating(indices.dtype())) raw::require_dtype(op, role, indices, DType::i64);
  raw::require_same_device(op, peer, indices);
  return raw::contiguous(raw::to(indices, DType::i64));
}

// The tensor as rows along its last dimension.
inline kernels::Rows rows_of(const char* op, const Tensor& tensor) {
  const int last = raw::checked_dim(op, -1, tensor.shape());
  const kernels::Extent extent = raw::extent_around(tensor.shape(), last, last);
  return {extent.outer, extent.length};
}

// The gradient before a fused activation. `kept` is the output for ReLU, and the input for GELU.
Tensor through_activation(Activation activation, const Tensor& kept, const Tensor& dy);

}  // namespace lockstep::detail
