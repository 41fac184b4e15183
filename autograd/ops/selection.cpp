// Tensor's methods that pick or rearrange elements. All move them with index_rows, where or slice.
#include <utility>

#include "lockstep/autograd/detail/op.h"

namespace lockstep {
namespace {

using namespace detail;

// The first `count` elements in sorted order.
Tensor::Sorted first_sorted(const char* op, const Tensor& input, int dim, int64_t count,
                            bool descending) {
  const DType keys = is_floating(input.dtype()) ? DType::f32 : DType::i64;
  const Tensor x = raw::contiguous(raw::to(raw::transpose(input, dim, -1), keys));
  const Tensor order = empty(x.shape(), DType::i64, x.device());
  const Tensor spare = x.device() == Device::cpu ? order : empty_like(order);
  if (x.numel() > 0) {
    kernels::run(x.device(), &Table::sort, {rows_of(op, x), count, descending, keys}, x.raw_data(),
                 order.data<int64_t>(), spare.data<int64_t>());
  }
  const Tensor indices = order.slice(-1, 0, count).transpose(dim, -1).contiguous();
  return {input.gather(dim, indices), indices};
}

// Each element's column minus its row.
Tensor diagonals_of(const char* op, const Tensor& x) {
  LOCKSTEP_REQUIRE(x.dim() >= 2, "{}: the input must be [..., rows, columns], but has the shape {}",
                   op, to_string(x.shape()));
  return arange(x.size(-1), DType::i64, x.device()) -
         arange(x.size(-2), DType::i64, x.device()).unsqueeze(1);
}

}  // namespace

Tensor Tensor::index_select(int along, const Tensor& indices) const {
  along = raw::checked_dim("index_select", along, shape());
  LOCKSTEP_REQUIRE(indices.dim() == 1, "index_select: the indices must be a list, but are {}",
                   raw::describe(indices));
  return index_rows(transpose(0, along), indices).transpose(0, along);
}

Tensor Tensor::gather(int along, const Tensor& any_indices) const {
  along = raw::checked_dim("gather", along, shape());
  const Tensor indices = dense_indices("gather", "indices", any_indices, *this);
  bool fits = indices.dim() == dim();
  for (int other = 0; fits && other < dim(); ++other)
    fits = other == along || indices.size(other) <= size(other);
  LOCKSTEP_REQUIRE(fits,
                   "gather: the indices have the shape {} and the input {}. They need as many "
                   "dimensions, none larger than the input's except dimension {}",
                   to_string(indices.shape()), to_string(shape()), along);
  // Looked up, not multiplied, so that an index out of range is reported as it was given.
  const Shape steps = raw::contiguous_strides(shape());
  const auto offsets = [&](int64_t count, int of) {
    const Tensor places = arange(count, DType::i64, device());
    return places * static_cast<double>(steps[of]);
  };
  Tensor places = index_rows(offsets(size(along), along), indices);
  for (int other = 0; other < dim(); ++other) {
    if (other == along) continue;
    Shape unit_steps;
    for (int i = 0; i < dim(); ++i) unit_steps.push_back(i == other ? 1 : 0);
    places.add_(raw::view(offsets(indices.size(other), other), indices.shape(), unit_steps));
  }
  return index_rows(flatten(), places);
}

Tensor::Sorted Tensor::sort(int along, bool descending) const {
  along = raw::checked_dim("sort", along, shape());
  return first_sorted("sort", *this, along, size(along), descending);
}

Tensor::Sorted Tensor::topk(int64_t count, int along, bool largest) const {
  along = raw::checked_dim("topk", along, shape());
  LOCKSTEP_REQUIRE(count >= 0 && count <= size(along),
                   "topk: k is {}, but dimension {} of the shape {} has {} elements", count, along,
                   to_string(shape()), size(along));
  return first_sorted("topk", *this, along, count, largest);
}

std::vector<Tensor> Tensor::split(const std::vector<int64_t>& sizes, int along) const {
  const int64_t length = shape()[raw::checked_dim("split", along, shape())];
  std::vector<Tensor> parts;
  int64_t begin = 0;
  for (const int64_t part : sizes) {
    LOCKSTEP_REQUIRE(part >= 0 && part <= length - begin,
                     "split: part {} is to have the size {}, but {} of {} elements are left",
                     parts.size(), part, length - begin, length);
    parts.push_back(slice(along, begin, begin + part));
    begin += part;
  }
  LOCKSTEP_REQUIRE(
      begin == length,
      "split: the sizes add up to {}, but dimension {} of the shape {} has {} elements", begin,
      along, to_string(shape()), length);
  return parts;
}

std::vector<Tensor> Tensor::split(int64_t part, int along) const {
  LOCKSTEP_REQUIRE(part > 0, "split: the size of a part must be positive, but is {}", part);
  const int64_t length = shape()[raw::checked_dim("split", along, shape())];
  std::vector<int64_t> sizes(length / part, part);
  if (length % part > 0 || length == 0) sizes.push_back(length % part);
  return split(sizes, along);
}

Tensor Tensor::flip(const Shape& dims) const {
  Tensor y = dims.empty() ? clone() : *this;
  bool is_flipped[Shape::kMaxDims] = {};
  for (const int64_t asked : dims) {
    const int along = raw::checked_dim("flip", static_cast<int>(asked), shape());
    LOCKSTEP_REQUIRE(!std::exchange(is_flipped[along], true),
                     "flip: {} names a dimension of the shape {} twice", to_string(dims),
                     to_string(shape()));
    const Tensor places = arange(size(along), DType::i64, device());
    y = y.index_select(along, static_cast<double>(size(along) - 1) - places);
  }
  return y;
}

Tensor Tensor::tril(int diagonal) const {
  return where(le(diagonals_of("tril", *this), diagonal), *this, 0);
}

Tensor Tensor::triu(int diagonal) const {
  return where(ge(diagonals_of("triu", *this), diagonal), *this, 0);
}

}  // namespace lockstep
