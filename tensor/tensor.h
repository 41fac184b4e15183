#pragma once

#include <functional>
#include <iosfwd>
#include <memory>
#include <vector>

#include "lockstep/kernels/device.h"
#include "lockstep/kernels/dtype.h"
#include "lockstep/kernels/error.h"
#include "lockstep/tensor/shape.h"

namespace lockstep {

namespace detail {

struct Storage;  // Memory that views share.
struct Node;     // A place in the autograd graph, opaque to this layer.

struct TensorState {
  std::shared_ptr<Storage> storage;
  std::byte* data = nullptr;  // The first element.
  Shape shape, strides;
  int64_t numel = 0;
  DType dtype = DType::f32;
  Device device = Device::cpu;
  bool contiguous = true;
  std::shared_ptr<Node> node;
};

[[noreturn]] void refuse_undefined_tensor();

}  // namespace detail

struct VarOptions {
  double correction = 1;  // The divisor is the count less this.
  bool keepdim = false;
};

// A handle to a strided view of memory. Copies of a handle are the same tensor, and constness is
// the handle's, not the elements'. Negative `dim` arguments count from the end.
class Tensor {
 public:
  Tensor() = default;
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) = default;
  // Assignment repoints a handle, so `x[0] = y` would do nothing. It does not compile: use copy_.
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & = default;

  bool defined() const { return state_ != nullptr; }
  bool is_same(const Tensor& other) const { return state_ == other.state_; }

  const Shape& shape() const { return state().shape; }
  const Shape& strides() const { return state().strides; }
  int dim() const { return shape().size(); }
  int64_t size(int dim) const;
  int64_t numel() const { return state().numel; }
  size_t nbytes() const { return static_cast<size_t>(numel()) * size_of(dtype()); }
  DType dtype() const { return state().dtype; }
  Device device() const { return state().device; }
  bool is_contiguous() const { return state().contiguous; }

  // The first element, in the device's memory. data<T>() checks the dtype.
  void* raw_data() const { return state().data; }
  template <class T>
  T* data() const {
    if (dtype() != DTypeOf<T>::value) refuse_dtype(DTypeOf<T>::value);
    return static_cast<T*>(raw_data());
  }

  // Copies to the host, waiting for the GPU if need be. item converts; to_vector checks the dtype.
  template <class T = float>
  T item() const {
    return is_floating(dtype()) ? static_cast<T>(floating_item()) : static_cast<T>(integer_item());
  }
  template <class T = float>
  std::vector<T> to_vector() const {
    std::vector<T> values(static_cast<size_t>(numel()));
    read_into(values.data(), DTypeOf<T>::value);
    return values;
  }

  // The rest takes part in autograd, and is defined in that layer.

  // Views. reshape takes one -1, and copies only if it must. To expand, -1 keeps a size. A slice
  // clamps its ends, as in Python.
  Tensor reshape(const Shape& shape) const;
  Tensor flatten(int first_dim = 0, int last_dim = -1) const;
  Tensor unsqueeze(int dim) const;
  Tensor squeeze(int dim) const;
  Tensor transpose(int dim0, int dim1) const;
  Tensor permute(const Shape& dims) const;
  Tensor expand(const Shape& shape) const;
  Tensor slice(int dim, int64_t begin, int64_t end = INT64_MAX, int64_t step = 1) const;
  Tensor select(int dim, int64_t index) const;
  Tensor operator[](int64_t row) const { return select(0, row); }
  // Exactly `count` equal slices.
  std::vector<Tensor> chunk(int64_t count, int dim = 0) const;
  // Slices of that size, of which the last may be shorter; or of these sizes.
  std::vector<Tensor> split(int64_t size, int dim = 0) const;
  std::vector<Tensor> split(const std::vector<int64_t>& sizes, int dim = 0) const;

  // Picking and rearranging, into new tensors. Sorting is stable, and NaN is the largest value.
  struct Sorted;
  Sorted sort(int dim = -1, bool descending = false) const;
  Sorted topk(int64_t k, int dim = -1, bool largest = true) const;
  Tensor index_select(int dim, const Tensor& indices) const;
  Tensor gather(int dim, const Tensor& indices) const;
  Tensor flip(const Shape& dims) const;
  Tensor flip(int dim) const { return flip(Shape{dim}); }
  Tensor tril(int diagonal = 0) const;
  Tensor triu(int diagonal = 0) const;
  // Draws classes by these weights. For [rows, classes] the draws are rand_like's, and for
  // [classes] shared_rand's: see nn/noise.h.
  Tensor multinomial(int64_t count, bool replacement = false) const;

  // Statistics, over everything or along the given dimensions.
  Tensor var() const;
  Tensor var(int dim, const VarOptions& options = {}) const;
  Tensor var(const Shape& dims, const VarOptions& options = {}) const;
  Tensor std() const;
  Tensor std(int dim, const VarOptions& options = {}) const;
  Tensor std(const Shape& dims, const VarOptions& options = {}) const;
  Tensor logsumexp(int dim, bool keepdim = false) const;
  Tensor cumsum(int dim) const;

  // Copies. All but clone return this tensor if there is nothing to change.
  Tensor clone() const;
  Tensor contiguous() const;
  [[nodiscard]] Tensor to(Device device) const;
  [[nodiscard]] Tensor to(DType dtype) const;

  // Writes in place are not recorded, so a tensor that requires a gradient takes them only under
  // NoGrad. copy_ broadcasts, and converts dtype and device. Each returns this tensor.
  Tensor copy_(const Tensor& source) const;
  Tensor fill_(double value) const;
  Tensor zero_() const { return fill_(0); }
  Tensor add_(const Tensor& other) const;
  Tensor sub_(const Tensor& other) const;
  Tensor mul_(const Tensor& other) const;
  Tensor mul_(double factor) const;
  Tensor div_(const Tensor& other) const;
  Tensor div_(double divisor) const;

  bool requires_grad() const;
  // Only for a tensor that no recorded op made. False freezes a parameter.
  Tensor requires_grad_(bool wanted = true) const;
  // Undefined until a backward pass reaches this tensor, and again after zero_grad. The memory is
  // kept for the next pass, so clone a gradient that must outlive zero_grad.
  Tensor grad() const;
  void zero_grad() const;
  // The same memory, outside the graph.
  Tensor detach() const;
  // Adds to the gradient of every tensor that this one was computed from, and frees the graph.
  // `seed` is this tensor's own gradient; a one-element tensor needs none.
  void backward(const Tensor& seed = {}) const;
  // `hook` sees this tensor's gradient once per pass, and may return a replacement.
  void register_hook(std::function<Tensor(const Tensor& grad)> hook) const;

  // For the library's own layers. Like all of `detail`, these three may change.
  explicit Tensor(std::shared_ptr<detail::TensorState> state) : state_(std::move(state)) {}
  detail::TensorState& state() const {
    if (!state_) detail::refuse_undefined_tensor();
    return *state_;
  }
  long handle_count() const { return state_.use_count(); }

 private:
  [[noreturn]] void refuse_dtype(DType asked) const;
  float floating_item() const;
  int64_t integer_item() const;
  void read_into(void* host, DType expected) const;

  std::shared_ptr<detail::TensorState> state_;
};

struct Tensor::Sorted {
  Tensor values, indices;
};

Tensor empty(const Shape& shape, DType dtype = DType::f32, Device device = Device::cpu);
Tensor full(const Shape& shape, double value, DType dtype = DType::f32,
            Device device = Device::cpu);
Tensor zeros(const Shape& shape, DType dtype = DType::f32, Device device = Device::cpu);
Tensor ones(const Shape& shape, DType dtype = DType::f32, Device device = Device::cpu);
Tensor empty_like(const Tensor& model);
Tensor zeros_like(const Tensor& model);
Tensor ones_like(const Tensor& model);
// 0 to count - 1.
Tensor arange(int64_t count, DType dtype = DType::i64, Device device = Device::cpu);

// Wraps the caller's contiguous memory without a copy. `owner` is held until the last view is gone;
// without one, the caller keeps the memory alive.
Tensor from_blob(void* data, const Shape& shape, DType dtype = DType::f32,
                 Device device = Device::cpu, std::shared_ptr<void> owner = {});

namespace detail {
Tensor copy_of_values(const void* values, size_t count, const Shape& shape, DType dtype);
}

// A copy of the values: tensor({1, 2, 3, 4}, {2, 2}), or tensor<int64_t>({3, 1}).
template <class T = float>
Tensor tensor(const std::vector<T>& values, const Shape& shape) {
  return detail::copy_of_values(values.data(), values.size(), shape, DTypeOf<T>::value);
}
template <class T = float>
Tensor tensor(const std::vector<T>& values) {
  return tensor(values, {static_cast<int64_t>(values.size())});
}

// The values, with the middle of long dimensions left out.
std::string to_string(const Tensor& tensor);
std::ostream& operator<<(std::ostream& stream, const Tensor& tensor);

}  // namespace lockstep
