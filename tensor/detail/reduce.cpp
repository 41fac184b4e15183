#include "lockstep/tensor/detail/raw.h"

namespace lockstep::raw {

kernels::Extent extent_around(const Shape& shape, int first, int last) {
  kernels::Extent extent{1, 1, 1};
  for (int dim = 0; dim < shape.size(); ++dim) {
    (dim < first ? extent.outer : dim <= last ? extent.length : extent.inner) *= shape[dim];
  }
  return extent;
}

Tensor reduce(kernels::ReduceOps::Id id, const Tensor& x, int first, int last) {
  const Tensor input = contiguous(to(x, is_floating(x.dtype()) ? DType::f32 : DType::i64));
  Shape shape = x.shape();
  for (int dim = first; dim <= last; ++dim) shape[dim] = 1;
  Tensor result = empty(shape, input.dtype(), x.device());
  if (result.numel() == 0) return result;
  kernels::run(x.device(), &kernels::Table::reduce, id, extent_around(x.shape(), first, last),
               input.dtype(), input.raw_data(), result.raw_data(), false);
  return result;
}

Tensor sum_to(const Tensor& x, const Shape& shape) {
  if (x.shape() == shape) return x;
  const int added = x.dim() - shape.size();
  const auto is_summed = [&](int dim) { return dim < added || shape[dim - added] == 1; };
  Tensor result = x;
  // Each run of neighbouring dimensions is one reduction.
  for (int first = 0; first < x.dim(); ++first) {
    if (!is_summed(first) || x.shape()[first] == 1) continue;
    int last = first;
    while (last + 1 < x.dim() && is_summed(last + 1)) ++last;
    result = reduce(kernels::ReduceOps::id<kernels::op::Add>, result, first, last);
    first = last;
  }
  return reshape(result, shape);
}

}  // namespace lockstep::raw
