#pragma once

#include <bit>
#include <string>

#include "lockstep/kernels/detail/check.h"
#include "lockstep/tensor/stored_array.h"

// What the file formats share.
namespace lockstep::formats {

static_assert(std::endian::native == std::endian::little, "Lockstep needs a little-endian host");

struct EncodingInfo {
  Encoding encoding;
  size_t size;
  DType read_as;
  std::string_view safetensors_name, npy_name;
};

// In the order of the enum.
inline constexpr EncodingInfo kEncodings[] = {
    {Encoding::f64, 8, DType::f32, "F64", "f8"},     {Encoding::f32, 4, DType::f32, "F32", "f4"},
    {Encoding::f16, 2, DType::f32, "F16", "f2"},     {Encoding::bf16, 2, DType::bf16, "BF16", ""},
    {Encoding::i64, 8, DType::i64, "I64", "i8"},     {Encoding::i32, 4, DType::i32, "I32", "i4"},
    {Encoding::i16, 2, DType::i32, "I16", "i2"},     {Encoding::i8, 1, DType::i32, "I8", "i1"},
    {Encoding::u64, 8, DType::i64, "U64", "u8"},     {Encoding::u32, 4, DType::i64, "U32", "u4"},
    {Encoding::u16, 2, DType::i32, "U16", "u2"},     {Encoding::u8, 1, DType::u8, "U8", "u1"},
    {Encoding::boolean, 1, DType::u8, "BOOL", "b1"},
};

constexpr const EncodingInfo& info(Encoding encoding) {
  return kEncodings[static_cast<int>(encoding)];
}

constexpr Encoding encoding_of(DType dtype) {
  constexpr Encoding kNative[] = {Encoding::f32, Encoding::bf16, Encoding::i64, Encoding::i32,
                                  Encoding::u8};
  return kNative[static_cast<int>(dtype)];
}

// Throws InputError for a shape of more than 2^56 elements, counting a size of 0 as 1.
size_t byte_count(const StoredArray::Layout& layout);
// Throws InputError for a ninth dimension or a size beyond 2^56.
void append_size(Shape& shape, uint64_t size);

// Converts `count` consecutive elements.
void decode(const StoredArray::Layout& from, const char* source, int64_t count, DType to,
            float divisor, void* target);

// Text from a file, made short and safe for a message.
std::string excerpt(std::string_view text);

// Runs `read`, and puts `context` before the message of any InputError.
template <class Read>
auto in_context(std::string_view context, Read read) {
  try {
    return read();
  } catch (const InputError& error) {
    fail<InputError>("{}: {}", context, error.what());
  }
}

}  // namespace lockstep::formats
