#pragma once

#include "lockstep/kernels/detail/backend.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/tensor/tensor.h"

// Tensor operations that know nothing of gradients. `op` names the caller's op in errors.
namespace lockstep::raw {

// ---- Checks

// "f32[20, 10]"
std::string describe(const Tensor& tensor);
// Turns a negative dimension into its positive twin.
int checked_dim(const char* op, int dim, const Shape& shape);
void require_dtype(const char* op, const char* role, const Tensor& tensor, DType dtype);
void require_same_device(const char* op, const Tensor& a, const Tensor& b);
Shape broadcast_shape(const char* op, const Shape& a, const Shape& b);
// On the CPU, throws now if the last kernel met an index out of range.
void check_indices(Device device);

// ---- Views

Shape contiguous_strides(const Shape& shape);
// `offset` counts elements from the base's first. Nothing is checked.
Tensor view(const Tensor& base, const Shape& shape, const Shape& strides, int64_t offset = 0);
Tensor alias(const Tensor& base);
Tensor reshape(const Tensor& base, const Shape& shape);
Tensor permute(const Tensor& base, const Shape& dims);
Tensor transpose(const Tensor& base, int dim0, int dim1);
Tensor expand(const Tensor& base, const Shape& shape);
Tensor slice(const Tensor& base, int dim, int64_t begin, int64_t end, int64_t step = 1);

// Points every handle of `tensor` at the memory of `home`, keeping its place in the graph.
void rebind(const Tensor& tensor, const Tensor& home);
// No other handle or view can see this tensor's memory.
bool is_sole_owner(const Tensor& tensor);
uint32_t version(const Tensor& tensor);
// For whoever writes through a data pointer. The functions below do it themselves.
void mark_written(const Tensor& tensor);

// ---- Copies

void fill(const Tensor& target, double value);
// Broadcasts, and converts dtype and device.
void copy(const Tensor& target, const Tensor& source);
Tensor clone(const Tensor& source);
Tensor contiguous(const Tensor& source);
Tensor to(const Tensor& source, DType dtype);
Tensor to(const Tensor& source, Device device);

// ---- Arithmetic, with broadcasting. Op is a functor of kernels/detail/elementwise.h.

// A one-element tensor with the dtype and device of `model`.
Tensor scalar_like(const Tensor& model, double value);

Tensor binary(const char* op, kernels::BinaryOps::Id id, const Tensor& a, const Tensor& b);
void binary_in_place(const char* op, kernels::BinaryOps::Id id, const Tensor& a, const Tensor& b);
Tensor compare(const char* op, kernels::CompareOps::Id id, const Tensor& a, const Tensor& b);
Tensor where(const Tensor& condition, const Tensor& yes, const Tensor& no);

template <class Op>
Tensor binary(const Tensor& a, const Tensor& b, const char* op = "arithmetic") {
  return binary(op, kernels::BinaryOps::id<Op>, a, b);
}
template <class Op>
void binary_in_place(const Tensor& a, const Tensor& b, const char* op = "arithmetic") {
  binary_in_place(op, kernels::BinaryOps::id<Op>, a, b);
}

// The shape as [outer, length, inner] around dimensions `first` to `last`.
kernels::Extent extent_around(const Shape& shape, int first, int last);
// Reduces those dimensions to size 1. Integers give i64, floats f32.
Tensor reduce(kernels::ReduceOps::Id id, const Tensor& x, int first, int last);
// Undoes broadcasting, by summing.
Tensor sum_to(const Tensor& x, const Shape& shape);

}  // namespace lockstep::raw
