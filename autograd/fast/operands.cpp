#include "lockstep/autograd/fast/operands.h"

#include "lockstep/tensor/detail/storage.h"

namespace lockstep::fast {
namespace {

Shape with_padding(Shape shape) {
  shape[shape.size() - 1] = kernels::padded_width(shape.back());
  return shape;
}

}  // namespace

Tensor empty_padded(const Shape& shape) {
  return raw::slice(empty(with_padding(shape), DType::bf16, Device::cuda), -1, 0, shape.back());
}

bool is_padded(const Tensor& x) {
  if (x.dtype() != DType::bf16) return false;
  if (x.shape().back() % 8 == 0) return x.is_contiguous() && is_aligned(x.raw_data());
  return x.strides() == raw::contiguous_strides(with_padding(x.shape())) && x.dim() > 1 &&
         x.raw_data() == x.state().storage->block.data();
}

Tensor as_padded(const Tensor& x) {
  if (is_padded(x)) return x;
  Tensor copy = empty_padded(x.shape());
  const Shape whole = with_padding(x.shape());
  if (whole != x.shape()) raw::fill(raw::view(copy, whole, copy.strides()), 0);
  raw::copy(copy, x);
  return copy;
}

}  // namespace lockstep::fast
