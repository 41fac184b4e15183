#include <optional>

#include "lockstep/tensor/detail/raw.h"
#include "lockstep/tensor/detail/storage.h"

namespace lockstep::raw {
namespace {

bool is_dense(const Shape& shape, const Shape& strides) {
  int64_t expected = 1;
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    if (shape[dim] != 1 && strides[dim] != expected) return false;
    expected *= shape[dim];
  }
  return true;
}

Shape with_size_inferred(const Tensor& base, const Shape& asked) {
  Shape shape = asked;
  const auto unknown = static_cast<int>(std::find(shape.begin(), shape.end(), -1) - shape.begin());
  if (unknown < shape.size()) {
    shape[unknown] = 1;
    shape[unknown] = base.numel() / std::max<int64_t>(shape.numel(), 1);
  }
  LOCKSTEP_REQUIRE(shape.numel() == base.numel(),
                   "reshape: the {} elements of the shape {} do not fill the shape {}",
                   base.numel(), to_string(base.shape()), to_string(asked));
  return shape;
}

// The strides with which `shape` walks the base's elements in order, if any do. Each evenly spaced
// run of the base's dimensions must be split among whole dimensions of the new shape.
std::optional<Shape> strides_for(const Tensor& base, const Shape& shape) {
  Shape strides = shape;
  int64_t stride = 1, left_in_run = 1;
  int source = base.dim() - 1;
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    while (left_in_run % shape[dim] != 0) {
      if (left_in_run == 1) stride = base.strides()[source];
      if (base.shape()[source] != 1 && base.strides()[source] != stride * left_in_run) return {};
      left_in_run *= base.shape()[source--];
    }
    strides[dim] = stride;
    stride *= shape[dim];
    left_in_run /= shape[dim];
  }
  return strides;
}

}  // namespace

Shape contiguous_strides(const Shape& shape) {
  Shape strides = shape;
  int64_t stride = 1;
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    strides[dim] = stride;
    stride *= std::max<int64_t>(shape[dim], 1);
  }
  return strides;
}

Tensor view(const Tensor& base, const Shape& shape, const Shape& strides, int64_t offset) {
  const detail::TensorState& source = base.state();
  const int64_t numel = shape.numel();
  std::byte* data = source.data + (numel == 0 ? 0 : offset * size_of(source.dtype));
  return Tensor(std::make_shared<detail::TensorState>(
      detail::TensorState{source.storage, data, shape, strides, numel, source.dtype, source.device,
                          numel == 0 || is_dense(shape, strides)}));
}

Tensor alias(const Tensor& base) {
  auto state = std::make_shared<detail::TensorState>(base.state());
  state->node = nullptr;
  return Tensor(std::move(state));
}

Tensor reshape(const Tensor& base, const Shape& asked) {
  const Shape shape = with_size_inferred(base, asked);
  if (!base.is_contiguous()) {
    if (const auto strides = strides_for(base, shape)) return view(base, shape, *strides);
  }
  return view(contiguous(base), shape, contiguous_strides(shape));
}

Tensor permute(const Tensor& base, const Shape& dims) {
  Shape shape, strides;
  unsigned seen = 0;
  for (int64_t asked : dims) {
    const int dim = checked_dim("permute", static_cast<int>(asked), base.shape());
    seen |= 1U << dim;
    shape.push_back(base.shape()[dim]);
    strides.push_back(base.strides()[dim]);
  }
  LOCKSTEP_REQUIRE(dims.size() == base.dim() && seen + 1 == 1U << base.dim(),
                   "permute: {} must name each dimension of the shape {} once", to_string(dims),
                   to_string(base.shape()));
  return view(base, shape, strides);
}

Tensor transpose(const Tensor& base, int dim0, int dim1) {
  Shape shape = base.shape(), strides = base.strides();
  dim0 = checked_dim("transpose", dim0, shape);
  dim1 = checked_dim("transpose", dim1, shape);
  std::swap(shape[dim0], shape[dim1]);
  std::swap(strides[dim0], strides[dim1]);
  return view(base, shape, strides);
}

Tensor expand(const Tensor& base, const Shape& shape) {
  LOCKSTEP_REQUIRE(broadcast_shape("expand", base.shape(), shape) == shape,
                   "expand: the shape {} cannot grow to {}: only sizes of 1 can",
                   to_string(base.shape()), to_string(shape));
  Shape strides = shape;
  for (int dim = 0; dim < shape.size(); ++dim) {
    const int source = dim - (shape.size() - base.dim());
    strides[dim] = source >= 0 && base.shape()[source] == shape[dim] ? base.strides()[source] : 0;
  }
  return view(base, shape, strides);
}

Tensor slice(const Tensor& base, int dim, int64_t begin, int64_t end, int64_t step) {
  Shape shape = base.shape(), strides = base.strides();
  dim = checked_dim("slice", dim, shape);
  LOCKSTEP_REQUIRE(step > 0, "slice: the step must be positive, but is {}", step);
  const int64_t size = shape[dim];
  begin = std::clamp<int64_t>(begin < 0 ? begin + size : begin, 0, size);
  end = std::clamp<int64_t>(end < 0 ? end + size : end, begin, size);
  const int64_t offset = begin * strides[dim];
  shape[dim] = end == begin ? 0 : (end - begin - 1) / step + 1;
  if (shape[dim] > 1) strides[dim] *= step;
  return view(base, shape, strides, offset);
}

void rebind(const Tensor& tensor, const Tensor& home) {
  auto node = tensor.state().node;
  tensor.state() = home.state();
  tensor.state().node = std::move(node);
}

bool is_sole_owner(const Tensor& tensor) {
  const auto& storage = tensor.state().storage;
  return tensor.handle_count() == 1 && storage.use_count() == 1 && storage->block.data() != nullptr;
}

uint32_t version(const Tensor& tensor) {
  return tensor.state().storage->version.load(std::memory_order_relaxed);
}

// Two threads that count at once may count one write, which still shows as a change.
void mark_written(const Tensor& tensor) {
  tensor.state().storage->version.store(version(tensor) + 1, std::memory_order_relaxed);
}

}  // namespace lockstep::raw
