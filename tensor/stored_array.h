#pragma once

#include <span>

#include "lockstep/tensor/file.h"
#include "lockstep/tensor/tensor.h"

namespace lockstep {

// The element types of files. Those that are no DType are read as the nearest one: f64 and f16 as
// f32; i8, i16 and u16 as i32; u32 and u64 as i64; boolean as u8.
enum class Encoding : uint8_t {
  f64,
  f32,
  f16,
  bf16,
  i64,
  i32,
  i16,
  i8,
  u64,
  u32,
  u16,
  u8,
  boolean
};

// An array as a file stores it. Rows are decoded when they are asked for, so a mapped file of any
// encoding costs no memory. Any number of threads may read at once.
class StoredArray {
 public:
  struct Layout {
    Encoding encoding = Encoding::f32;
    Shape shape;
    bool big_endian = false;
    bool column_major = false;
  };

  // Throws InputError unless `bytes` is exactly as long as the layout needs.
  StoredArray(const Layout& layout, Bytes bytes);
  // Shares the memory of a contiguous CPU tensor, and copies any other.
  StoredArray(const Tensor& tensor);

  const Layout& layout() const { return layout_; }
  const Shape& shape() const { return layout_.shape; }
  DType dtype() const;
  const Bytes& bytes() const { return bytes_; }

  // All of it. Shares the bytes where encoding, order and alignment allow.
  Tensor tensor() const;
  // Copies of these rows, as `dtype`. A divisor is for f32 only.
  Tensor rows(std::span<const int64_t> indices, DType dtype, float divisor = 1) const;
  Tensor row_range(int64_t first, int64_t count, DType dtype) const;

 private:
  Layout layout_;
  Bytes bytes_;
};

}  // namespace lockstep
