#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

namespace lockstep {

// The sizes or strides of a tensor: up to 8 integers, held without an allocation.
class Shape {
 public:
  static constexpr int kMaxDims = 8;

  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes) {
    for (int64_t size : sizes) push_back(size);
  }
  explicit Shape(std::span<const int64_t> sizes) {
    for (int64_t size : sizes) push_back(size);
  }

  int size() const { return dims_; }
  bool empty() const { return dims_ == 0; }
  int64_t operator[](int dim) const { return sizes_[dim]; }
  int64_t& operator[](int dim) { return sizes_[dim]; }
  int64_t back() const { return sizes_[dims_ - 1]; }
  const int64_t* begin() const { return sizes_; }
  const int64_t* end() const { return sizes_ + dims_; }

  void push_back(int64_t size) {
    if (dims_ == kMaxDims) refuse_another_dim();
    sizes_[dims_++] = size;
  }
  void insert(int dim, int64_t size);
  void erase(int dim);

  // The product of the sizes. Throws if one is negative, or if it exceeds 2^56.
  int64_t numel() const;

  bool operator==(const Shape& other) const {
    return dims_ == other.dims_ && std::equal(begin(), end(), other.begin(), std::equal_to<>());
  }

 private:
  [[noreturn]] void refuse_another_dim() const;

  int64_t sizes_[kMaxDims] = {};
  int dims_ = 0;
};

// "[20, 10]"
std::string to_string(const Shape& shape);

}  // namespace lockstep
