#include "lockstep/tensor/shape.h"

#include "lockstep/kernels/detail/check.h"

namespace lockstep {

void Shape::insert(int dim, int64_t size) {
  push_back(size);
  for (int i = dims_ - 1; i > dim; --i) std::swap(sizes_[i], sizes_[i - 1]);
}

void Shape::erase(int dim) {
  for (int i = dim + 1; i < dims_; ++i) sizes_[i - 1] = sizes_[i];
  --dims_;
}

int64_t Shape::numel() const {
  constexpr int64_t kLimit = int64_t{1} << 56;
  // Zeros are left out of the product, since strides must not overflow even in an empty tensor.
  int64_t product = 1;
  bool is_empty = false;
  for (int64_t size : *this) {
    LOCKSTEP_REQUIRE(size >= 0, "the shape {} has a negative size", to_string(*this));
    is_empty |= size == 0;
    const int64_t factor = std::max<int64_t>(size, 1);
    // The first test spares nearly every shape the division.
    LOCKSTEP_REQUIRE((product | factor) < (1 << 28) || factor <= kLimit / product,
                     "the shape {} is beyond the limit of 2^56 elements", to_string(*this));
    product *= factor;
  }
  return is_empty ? 0 : product;
}

void Shape::refuse_another_dim() const {
  fail("a tensor has at most {} dimensions, and {} has them all: merge some with reshape", kMaxDims,
       to_string(*this));
}

std::string to_string(const Shape& shape) {
  std::string text = "[";
  for (int dim = 0; dim < shape.size(); ++dim) {
    if (dim > 0) text += ", ";
    text += std::to_string(shape[dim]);
  }
  return text + "]";
}

}  // namespace lockstep
