// Making tensors, and reading their values on the host.
#include "lockstep/tensor/tensor.h"

#include <numeric>

#include "lockstep/tensor/detail/raw.h"
#include "lockstep/tensor/detail/storage.h"

namespace lockstep {
namespace {

Tensor without_memory(const Shape& shape, DType dtype, Device device) {
  auto state = std::make_shared<detail::TensorState>();
  state->numel = shape.numel();
  state->shape = shape;
  state->strides = raw::contiguous_strides(shape);
  state->dtype = dtype;
  state->device = device;
  state->storage = std::make_shared<detail::Storage>();
  return Tensor(std::move(state));
}

template <class T>
T only_element(const Tensor& tensor) {
  LOCKSTEP_REQUIRE(tensor.numel() == 1,
                   "item: the tensor must have one element, but is {}; use to_vector for more",
                   raw::describe(tensor));
  const Tensor converted = raw::to(tensor, DTypeOf<T>::value);
  T value;
  kernels::backend(tensor.device()).runtime.download(&value, converted.raw_data(), sizeof value);
  return value;
}

}  // namespace

void detail::refuse_undefined_tensor() {
  fail(
      "the tensor is undefined: it was never assigned, or is a gradient that no backward pass has "
      "reached. Check defined() first");
}

void Tensor::refuse_dtype(DType asked) const {
  fail("the tensor is {} but was read as {}: convert it with to(DType::{})", raw::describe(*this),
       to_string(asked), to_string(asked));
}

int64_t Tensor::size(int dim) const { return shape()[raw::checked_dim("size", dim, shape())]; }

float Tensor::floating_item() const { return only_element<float>(*this); }
int64_t Tensor::integer_item() const { return only_element<int64_t>(*this); }

void Tensor::read_into(void* host, DType expected) const {
  if (dtype() != expected) refuse_dtype(expected);
  raw::copy(from_blob(host, shape(), dtype()), *this);
}

Tensor empty(const Shape& shape, DType dtype, Device device) {
  Tensor result = without_memory(shape, dtype, device);
  detail::TensorState& state = result.state();
  state.storage->block.acquire(device, result.nbytes());
  state.data = state.storage->block.data();
  return result;
}

Tensor from_blob(void* data, const Shape& shape, DType dtype, Device device,
                 std::shared_ptr<void> owner) {
  Tensor result = without_memory(shape, dtype, device);
  LOCKSTEP_REQUIRE(result.numel() == 0 ||
                       (data != nullptr && reinterpret_cast<uintptr_t>(data) % size_of(dtype) == 0),
                   "from_blob: {} needs memory that is aligned to {} bytes, but the pointer is {}",
                   raw::describe(result), size_of(dtype), data);
  result.state().data = static_cast<std::byte*>(data);
  result.state().storage->owner = std::move(owner);
  return result;
}

Tensor full(const Shape& shape, double value, DType dtype, Device device) {
  Tensor result = empty(shape, dtype, device);
  raw::fill(result, value);
  return result;
}

Tensor zeros(const Shape& shape, DType dtype, Device device) {
  return full(shape, 0, dtype, device);
}
Tensor ones(const Shape& shape, DType dtype, Device device) {
  return full(shape, 1, dtype, device);
}
Tensor empty_like(const Tensor& model) {
  return empty(model.shape(), model.dtype(), model.device());
}
Tensor zeros_like(const Tensor& model) {
  return zeros(model.shape(), model.dtype(), model.device());
}
Tensor ones_like(const Tensor& model) { return ones(model.shape(), model.dtype(), model.device()); }

Tensor arange(int64_t count, DType dtype, Device device) {
  const Tensor values = empty({count}, DType::i64);
  std::iota(values.data<int64_t>(), values.data<int64_t>() + count, int64_t{0});
  return raw::to(raw::to(values, dtype), device);
}

Tensor detail::copy_of_values(const void* values, size_t count, const Shape& shape, DType dtype) {
  LOCKSTEP_REQUIRE(static_cast<size_t>(shape.numel()) == count,
                   "tensor: the shape {} takes {} values, but {} were given", to_string(shape),
                   shape.numel(), count);
  return raw::clone(from_blob(const_cast<void*>(values), shape, dtype));
}

}  // namespace lockstep
