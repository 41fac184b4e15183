#include "lockstep/tensor/stored_array.h"

#include <cstring>

#include "lockstep/kernels/detail/compiler.h"
#include "lockstep/tensor/detail/raw.h"
#include "lockstep/tensor/formats/encoding.h"

namespace lockstep {
namespace {

// Decodes an array's rows into a new tensor.
class RowDecoder {
 public:
  RowDecoder(const StoredArray& array, int64_t rows, DType dtype, float divisor)
      : array_(array), element_(formats::info(array.layout().encoding).size), divisor_(divisor) {
    Shape shape = array.shape();
    LOCKSTEP_REQUIRE(!shape.empty(), "rows: the array is a single number, which has no rows");
    LOCKSTEP_REQUIRE(divisor == 1 || dtype == DType::f32, "rows: a divisor needs f32, not {}",
                     to_string(dtype));
    shape[0] = rows;
    result_ = empty(shape, dtype);
    target_ = static_cast<char*>(result_.raw_data());
    width_ = rows == 0 ? 0 : result_.numel() / rows;
  }

  void append(int64_t first, int64_t count) {
    const int64_t rows = array_.shape()[0];
    LOCKSTEP_REQUIRE(first >= 0 && first <= rows - count,
                     "rows: asked for {} from row {}, but the array has {}", count, first, rows);
    if (width_ == 0) return;
    if (!array_.layout().column_major)
      return convert(array_.bytes().data() + first * width_ * element_, count * width_);
    for (int64_t row = first; row < first + count; ++row) convert(collect(row), width_);
  }

  // Shuffled rows are cache misses; asking for the next one early hides most of the wait.
  void prefetch(int64_t row) const {
    if (array_.layout().column_major || row < 0 || row >= array_.shape()[0]) return;
    const size_t bytes = width_ * element_;
    for (size_t offset = 0; offset < std::min<size_t>(bytes, 1024); offset += 64)
      LOCKSTEP_PREFETCH(array_.bytes().data() + row * bytes + offset);
  }

  const Tensor& result() const { return result_; }

 private:
  void convert(const char* source, int64_t count) {
    formats::decode(array_.layout(), source, count, result_.dtype(), divisor_, target_);
    target_ += count * size_of(result_.dtype());
  }

  // The scattered elements of a column-major row, in row-major order.
  const char* collect(int64_t row) {
    const Shape& shape = array_.shape();
    scratch_.resize(width_ * element_);
    for (int64_t i = 0; i < width_; ++i) {
      int64_t offset = 0, rest = i;
      for (int dim = shape.size() - 1; dim > 0; --dim) {
        offset = offset * shape[dim] + rest % shape[dim];
        rest /= shape[dim];
      }
      memcpy(&scratch_[i * element_], array_.bytes().data() + (offset * shape[0] + row) * element_,
             element_);
    }
    return scratch_.data();
  }

  const StoredArray& array_;
  size_t element_;
  float divisor_;
  Tensor result_;
  char* target_;
  int64_t width_;
  std::string scratch_;
};

}  // namespace

StoredArray::StoredArray(const Layout& layout, Bytes bytes)
    : layout_(layout), bytes_(std::move(bytes)) {
  const size_t needed = formats::byte_count(layout);
  if (needed != bytes_.size())
    fail<InputError>("{}{} needs {} bytes of data but has {}; the file is {}",
                     formats::info(layout.encoding).safetensors_name, to_string(layout.shape),
                     needed, bytes_.size(),
                     needed > bytes_.size() ? "truncated or damaged" : "damaged");
}

StoredArray::StoredArray(const Tensor& tensor)
    : layout_{formats::encoding_of(tensor.dtype()), tensor.shape()} {
  const auto host =
      std::make_shared<Tensor>(raw::alias(raw::contiguous(raw::to(tensor, Device::cpu))));
  bytes_ = {static_cast<char*>(host->raw_data()), host->nbytes(), host};
}

DType StoredArray::dtype() const { return formats::info(layout_.encoding).read_as; }

Tensor StoredArray::tensor() const {
  if (layout_.column_major && shape().size() > 1) return row_range(0, shape()[0], dtype());
  if (bytes_.size() == 0) return empty(shape(), dtype());
  const bool aligned = reinterpret_cast<uintptr_t>(bytes_.data()) % size_of(dtype()) == 0;
  if (aligned && !layout_.big_endian && layout_.encoding == formats::encoding_of(dtype()))
    return from_blob(bytes_.data(), shape(), dtype(), Device::cpu, bytes_.owner());
  Tensor copy = empty(shape(), dtype());
  formats::decode(layout_, bytes_.data(), copy.numel(), dtype(), 1, copy.raw_data());
  return copy;
}

Tensor StoredArray::rows(std::span<const int64_t> indices, DType dtype, float divisor) const {
  RowDecoder decoder(*this, std::ssize(indices), dtype, divisor);
  for (size_t i = 0; i < indices.size(); ++i) {
    if (i + 1 < indices.size()) decoder.prefetch(indices[i + 1]);
    decoder.append(indices[i], 1);
  }
  return decoder.result();
}

Tensor StoredArray::row_range(int64_t first, int64_t count, DType dtype) const {
  RowDecoder decoder(*this, count, dtype, 1);
  decoder.append(first, count);
  return decoder.result();
}

}  // namespace lockstep
