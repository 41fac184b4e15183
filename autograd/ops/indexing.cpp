#include "lockstep/autograd/detail/op.h"

namespace lockstep {

using namespace detail;

Tensor cat(const std::vector<Tensor>& tensors, int dim) {
  LOCKSTEP_REQUIRE(!tensors.empty(), "cat: the list of tensors is empty");
  const Tensor& first = tensors.front();
  DType dtype = first.dtype();
  dim = raw::checked_dim("cat", dim, first.shape());
  Shape shape = first.shape();
  std::vector<int64_t> starts{0};
  for (const Tensor& part : tensors) {
    if (part.dim() == first.dim()) shape[dim] = part.shape()[dim];
    LOCKSTEP_REQUIRE(part.shape() == shape && (part.dtype() == dtype ||
                                               (is_floating(part.dtype()) && is_floating(dtype))),
                     "cat: tensor {} is {} but the first is {}. They may differ only in the size "
                     "of dimension {}",
                     starts.size() - 1, raw::describe(part), raw::describe(first), dim);
    raw::require_same_device("cat", first, part);
    if (part.dtype() != dtype) dtype = DType::f32;
    starts.push_back(starts.back() + shape[dim]);
  }
  shape[dim] = starts.back();
  const Tensor y = empty(shape, dtype, first.device());
  for (size_t i = 0; i < tensors.size(); ++i)
    raw::copy(raw::slice(y, dim, starts[i], starts[i + 1]), tensors[i]);
  return record("cat", y, tensors,
                [dim, starts = std::move(starts)](const Tensor& dy, Gradients& dx) {
                  for (size_t i = 0; i + 1 < starts.size(); ++i)
                    dx.add(static_cast<int>(i), raw::slice(dy, dim, starts[i], starts[i + 1]));
                });
}

Tensor stack(const std::vector<Tensor>& tensors, int dim) {
  LOCKSTEP_REQUIRE(!tensors.empty(), "stack: the list of tensors is empty");
  std::vector<Tensor> parts;
  for (const Tensor& part : tensors) {
    LOCKSTEP_REQUIRE(part.shape() == tensors[0].shape(),
                     "stack: tensor {} is {} but the first is {}. All need one shape", parts.size(),
                     raw::describe(part), raw::describe(tensors[0]));
    parts.push_back(part.unsqueeze(dim));
  }
  return cat(parts, dim);
}

Tensor index_rows(const Tensor& table, const Tensor& any_indices) {
  const Tensor indices = dense_indices("index_rows", "indices", any_indices, table);
  const int64_t table_rows = table.shape()[raw::checked_dim("index_rows", 0, table.shape())];
  const int64_t width = raw::extent_around(table.shape(), 0, 0).inner;
  Shape shape = indices.shape();
  for (int dim = 1; dim < table.dim(); ++dim) shape.push_back(table.shape()[dim]);
  const Tensor y = empty(shape, table.dtype(), table.device());
  if (y.numel() > 0) {
    kernels::run(y.device(), &Table::gather_rows,
                 {indices.numel(), width * static_cast<int64_t>(size_of(y.dtype()))}, table_rows,
                 raw::contiguous(table).raw_data(), indices.data<int64_t>(), y.raw_data());
    raw::check_indices(y.device());
  }
  return record(
      "index_rows", y, {table}, [=, indices = Saved(indices)](const Tensor& dy, Gradients& dx) {
        const Tensor sum = zeroed_target(dx, 0, {table_rows, width}, dy.device());
        if (dy.numel() == 0) return;
        kernels::run(dy.device(), &Table::scatter_add_rows, {indices->numel(), width}, table_rows,
                     floats(dense("index_rows", dy)), indices->data<int64_t>(), floats(sum));
      });
}

}  // namespace lockstep
