#include "lockstep/tensor/formats/encoding.h"

#include <algorithm>

#include "lockstep/kernels/detail/scalar.h"

namespace lockstep::formats {
namespace {

constexpr int64_t kMostStoredElements = int64_t{1} << 56;

float half_to_float(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000u} << 16, rest = uint32_t{bits & 0x7FFFu} << 13;
  if ((bits & 0x7C00) == 0x7C00) return std::bit_cast<float>(sign | 0x7F800000 | rest);
  if ((bits & 0x7C00) != 0) return std::bit_cast<float>(sign | (rest + ((127 - 15) << 23)));
  return static_cast<float>(bits & 0x3FF) * (sign != 0 ? -0x1p-24f : 0x1p-24f);
}

int64_t checked_signed(uint64_t value) {
  if (value > INT64_MAX) fail<InputError>("the u64 value {} does not fit in an i64", value);
  return static_cast<int64_t>(value);
}

// The path of every batch of images. Blocks of a fixed width are vectorised even at -O2.
void decode_pixels(const uint8_t* __restrict source, int64_t count, float divisor,
                   float* __restrict target) {
  int64_t i = 0;
  for (; i + 16 <= count; i += 16)
    for (int lane = 0; lane < 16; ++lane) target[i + lane] = source[i + lane] / divisor;
  for (; i < count; ++i) target[i] = source[i] / divisor;
}

// Any other conversion passes through a block of floats or of i64, which keeps the number of
// loops at encodings plus dtypes, instead of their product.
class DecodedBlock {
 public:
  static constexpr int64_t kCapacity = 256;

  DecodedBlock(const StoredArray::Layout& layout, const char* source, int64_t count)
      : source_(source), count_(count), swapped_(layout.big_endian) {
    load(layout.encoding);
  }

  template <class To>
  void store(To* target) const {
    for (int64_t i = 0; i < count_; ++i)
      target[i] = floating_ ? kernels::convert<To>(floats_[i]) : kernels::convert<To>(integers_[i]);
  }

 private:
  void load(Encoding encoding) {
    const auto as_float = [](auto value) { return kernels::convert<float>(value); };
    const auto as_integer = [](auto value) { return int64_t{value}; };
    switch (encoding) {
      case Encoding::f64:
        return load_as<double>(as_float);
      case Encoding::f32:
        return load_as<float>(as_float);
      case Encoding::f16:
        return load_as<uint16_t>(half_to_float);
      case Encoding::bf16:
        return load_as<kernels::BFloat16>(as_float);
      case Encoding::i64:
        return load_as<int64_t>(as_integer);
      case Encoding::i32:
        return load_as<int32_t>(as_integer);
      case Encoding::i16:
        return load_as<int16_t>(as_integer);
      case Encoding::i8:
        return load_as<int8_t>(as_integer);
      case Encoding::u64:
        return load_as<uint64_t>(checked_signed);
      case Encoding::u32:
        return load_as<uint32_t>(as_integer);
      case Encoding::u16:
        return load_as<uint16_t>(as_integer);
      case Encoding::u8:
        return load_as<uint8_t>(as_integer);
      case Encoding::boolean:
        return load_as<uint8_t>([](uint8_t value) { return int64_t{value != 0}; });
    }
  }

  template <class Stored, class Widen>
  void load_as(Widen widen) {
    constexpr bool kFloating = std::is_same_v<decltype(widen(Stored{})), float>;
    floating_ = kFloating;
    for (int64_t i = 0; i < count_; ++i) {
      char bytes[sizeof(Stored)];
      memcpy(bytes, source_ + i * sizeof bytes, sizeof bytes);
      if (swapped_) std::reverse(bytes, bytes + sizeof bytes);
      if constexpr (kFloating) {
        floats_[i] = widen(std::bit_cast<Stored>(bytes));
      } else {
        integers_[i] = widen(std::bit_cast<Stored>(bytes));
      }
    }
  }

  const char* source_;
  int64_t count_;
  bool swapped_, floating_ = false;
  float floats_[kCapacity];
  int64_t integers_[kCapacity];
};

}  // namespace

size_t byte_count(const StoredArray::Layout& layout) {
  int64_t bound = 1;
  for (int64_t size : layout.shape) {
    if (size < 0 || size > kMostStoredElements / bound)
      fail<InputError>("the shape {} is beyond the limit of 2^56 elements",
                       to_string(layout.shape));
    bound *= std::max<int64_t>(size, 1);
  }
  return static_cast<size_t>(layout.shape.numel()) * info(layout.encoding).size;
}

void append_size(Shape& shape, uint64_t size) {
  if (shape.size() == Shape::kMaxDims)
    fail<InputError>("the shape has more than {} dimensions, which is the limit", Shape::kMaxDims);
  if (size > uint64_t{kMostStoredElements})
    fail<InputError>("the size {} is beyond the limit of 2^56 elements", size);
  shape.push_back(static_cast<int64_t>(size));
}

void decode(const StoredArray::Layout& from, const char* source, int64_t count, DType to,
            float divisor, void* target) {
  if (from.encoding == Encoding::u8 && to == DType::f32)
    return decode_pixels(reinterpret_cast<const uint8_t*>(source), count, divisor,
                         static_cast<float*>(target));
  const size_t size = info(from.encoding).size;
  if (from.encoding == encoding_of(to) && !from.big_endian) {
    memcpy(target, source, count * size);
  } else {
    for (int64_t done = 0; done < count; done += DecodedBlock::kCapacity) {
      const DecodedBlock block(from, source + done * size,
                               std::min(DecodedBlock::kCapacity, count - done));
      kernels::with_dtype(to, [&]<class To>(To) { block.store(static_cast<To*>(target) + done); });
    }
  }
  if (divisor != 1)
    for (float& value : std::span(static_cast<float*>(target), count)) value /= divisor;
}

std::string excerpt(std::string_view text) {
  constexpr size_t kLongest = 80;
  std::string shown = "\"";
  for (unsigned char byte : text.substr(0, kLongest))
    shown += byte < 0x20 || byte >= 0x7F ? fmt::format("\\x{:02x}", byte) : std::string(1, byte);
  return shown + (text.size() > kLongest ? "...\"" : "\"");
}

}  // namespace lockstep::formats
