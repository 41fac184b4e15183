// Copies and arithmetic on strided, broadcast tensors: each describes its operands as one walk and
// hands that to a kernel.
#include <cmath>

#include "lockstep/tensor/detail/raw.h"

namespace lockstep::raw {
namespace {

using kernels::Table;

// Dimensions are merged wherever all operands allow, so that most walks are one long row.
template <class... Inputs>
kernels::Walk<1 + sizeof...(Inputs)> walk_over(const Tensor& out, const Inputs&... inputs) {
  constexpr int kOperands = 1 + sizeof...(Inputs);
  const detail::TensorState* operands[] = {&out.state(), &inputs.state()...};
  kernels::Walk<kOperands> walk;
  walk.dims = 0;
  walk.count = out.numel();
  for (int dim = 0; dim < out.dim(); ++dim) {
    const int64_t size = out.shape()[dim];
    if (size == 1) continue;
    int64_t strides[kOperands];
    bool merges = walk.dims > 0;
    for (int i = 0; i < kOperands; ++i) {
      const int own = dim - (out.dim() - operands[i]->shape.size());
      strides[i] = own >= 0 && operands[i]->shape[own] != 1 ? operands[i]->strides[own] : 0;
      merges = merges && walk.stride[i][walk.dims - 1] == strides[i] * size;
    }
    if (!merges) walk.size[walk.dims++] = 1;
    walk.size[walk.dims - 1] *= size;
    for (int i = 0; i < kOperands; ++i) walk.stride[i][walk.dims - 1] = strides[i];
  }
  if (walk.dims == 0) {
    walk.size[walk.dims++] = 1;
    for (int i = 0; i < kOperands; ++i) walk.stride[i][0] = 1;
  }
  return walk;
}

void require_alike(const char* op, const Tensor& a, const Tensor& b) {
  require_same_device(op, a, b);
  LOCKSTEP_REQUIRE(
      a.dtype() == b.dtype(),
      "{}: the operands are {} and {}, and dtypes are never promoted. Convert one with "
      "to(dtype)",
      op, describe(a), describe(b));
}

void require_arithmetic(const char* op, kernels::BinaryOps::Id id, const Tensor& a,
                        const Tensor& b) {
  require_alike(op, a, b);
  if (id == kernels::BinaryOps::id<kernels::op::Div> && !is_floating(a.dtype())) {
    require_dtype(op, "dividend", a, DType::f32);
  }
}

void begin_write(const char* op, const Tensor& target) {
  for (int dim = 0; dim < target.dim() && !target.is_contiguous(); ++dim) {
    LOCKSTEP_REQUIRE(target.strides()[dim] != 0 || target.shape()[dim] == 1,
                     "{}: the target {} is an expanded view, whose elements share memory. Clone it "
                     "first",
                     op, describe(target));
  }
  mark_written(target);
}

const std::byte* end_of(const Tensor& tensor) {
  int64_t last = 0;
  for (int dim = 0; dim < tensor.dim(); ++dim)
    last += (tensor.shape()[dim] - 1) * tensor.strides()[dim];
  return tensor.state().data + (last + 1) * size_of(tensor.dtype());
}

// The source, or a copy of it if writing the target could change elements that are yet to be read.
Tensor safe_to_read(const char* op, const Tensor& source, const Tensor& target) {
  LOCKSTEP_REQUIRE(source.shape() == target.shape() ||
                       broadcast_shape(op, source.shape(), target.shape()) == target.shape(),
                   "{}: the source {} is larger than the target {}", op, describe(source),
                   describe(target));
  const detail::TensorState &from = source.state(), &to = target.state();
  if (from.storage != to.storage || to.numel == 0) return source;
  const bool is_target =
      from.data == to.data && from.shape == to.shape && from.strides == to.strides;
  const bool is_apart = end_of(source) <= to.data || end_of(target) <= from.data;
  return is_target || is_apart ? source : clone(source);
}

void copy_across_devices(const Tensor& target, const Tensor& source) {
  if (!target.is_contiguous() || target.dtype() != source.dtype() ||
      target.shape() != source.shape()) {
    return copy(target, to(source, target.device()));
  }
  const Tensor dense = contiguous(source);
  kernels::Runtime& gpu = kernels::cuda_backend().runtime;
  if (target.device() == Device::cuda)
    return gpu.upload(target.raw_data(), dense.raw_data(), dense.nbytes());
  gpu.download(target.raw_data(), dense.raw_data(), dense.nbytes());
}

void run_binary(kernels::BinaryOps::Id id, const Tensor& out, const Tensor& a, const Tensor& b) {
  if (out.numel() == 0) return;
  kernels::run(out.device(), &Table::binary, id, walk_over(out, a, b), out.dtype(), out.raw_data(),
               a.raw_data(), b.raw_data());
}

}  // namespace

void fill(const Tensor& target, double value) {
  begin_write("fill", target);
  if (target.numel() == 0) return;
  uint64_t bits = 0;
  kernels::with_dtype(target.dtype(), [&]<class T>(T) {
    const T element = kernels::convert<T>(value);
    std::memcpy(&bits, &element, sizeof element);
  });
  kernels::run(target.device(), &Table::fill, walk_over(target), target.dtype(), target.raw_data(),
               bits);
}

void copy(const Tensor& target, const Tensor& source) {
  const Tensor from = safe_to_read("copy", source, target);
  begin_write("copy", target);
  if (target.numel() == 0) return;
  if (target.device() != from.device()) return copy_across_devices(target, from);
  kernels::run(target.device(), &Table::copy, walk_over(target, from), target.dtype(),
               target.raw_data(), from.dtype(), from.raw_data());
}

Tensor clone(const Tensor& source) {
  Tensor result = empty_like(source);
  copy(result, source);
  return result;
}

Tensor contiguous(const Tensor& source) { return source.is_contiguous() ? source : clone(source); }

Tensor to(const Tensor& source, DType dtype) {
  if (source.dtype() == dtype) return source;
  Tensor result = empty(source.shape(), dtype, source.device());
  copy(result, source);
  return result;
}

Tensor to(const Tensor& source, Device device) {
  if (source.device() == device) return source;
  Tensor result = empty(source.shape(), source.dtype(), device);
  copy(result, source);
  return result;
}

Tensor scalar_like(const Tensor& model, double value) {
  kernels::with_dtype(model.dtype(), [&]<class T>(T) {
    if constexpr (std::is_integral_v<T>) {
      LOCKSTEP_REQUIRE(static_cast<double>(kernels::convert<T>(value)) == value,
                       "the number {} does not fit the other operand, {}. Convert that with "
                       "to(DType::f32)",
                       value, describe(model));
    }
  });
  return full({}, value, model.dtype(), model.device());
}

Tensor binary(const char* op, kernels::BinaryOps::Id id, const Tensor& a, const Tensor& b) {
  require_arithmetic(op, id, a, b);
  Tensor result = empty(broadcast_shape(op, a.shape(), b.shape()), a.dtype(), a.device());
  run_binary(id, result, a, b);
  return result;
}

void binary_in_place(const char* op, kernels::BinaryOps::Id id, const Tensor& a, const Tensor& b) {
  require_arithmetic(op, id, a, b);
  const Tensor other = safe_to_read(op, b, a);
  begin_write(op, a);
  run_binary(id, a, a, other);
}

Tensor compare(const char* op, kernels::CompareOps::Id id, const Tensor& a, const Tensor& b) {
  require_alike(op, a, b);
  Tensor mask = empty(broadcast_shape(op, a.shape(), b.shape()), DType::u8, a.device());
  if (mask.numel() == 0) return mask;
  kernels::run(a.device(), &Table::compare, id, walk_over(mask, a, b), a.dtype(),
               mask.data<uint8_t>(), a.raw_data(), b.raw_data());
  return mask;
}

Tensor where(const Tensor& condition, const Tensor& yes, const Tensor& no) {
  require_dtype("where", "mask", condition, DType::u8);
  require_same_device("where", condition, yes);
  require_alike("where", yes, no);
  const Shape values = broadcast_shape("where", yes.shape(), no.shape());
  Tensor result =
      empty(broadcast_shape("where", condition.shape(), values), yes.dtype(), yes.device());
  if (result.numel() == 0) return result;
  kernels::run(yes.device(), &Table::where, walk_over(result, condition, yes, no), yes.dtype(),
               result.raw_data(), condition.data<uint8_t>(), yes.raw_data(), no.raw_data());
  return result;
}

}  // namespace lockstep::raw
