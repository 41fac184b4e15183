#pragma once

#include <cstddef>
#include <cstdint>

namespace lockstep {

enum class DType : uint8_t { f32, bf16, i64, i32, u8 };

constexpr size_t size_of(DType dtype) {
  constexpr size_t kSizes[] = {4, 2, 8, 4, 1};
  return kSizes[static_cast<int>(dtype)];
}

constexpr const char* to_string(DType dtype) {
  constexpr const char* kNames[] = {"f32", "bf16", "i64", "i32", "u8"};
  return kNames[static_cast<int>(dtype)];
}

constexpr bool is_floating(DType dtype) { return dtype == DType::f32 || dtype == DType::bf16; }

// The dtype of a C++ type: float, int64_t, int32_t or uint8_t.
template <class T>
struct DTypeOf;
template <>
struct DTypeOf<float> {
  static constexpr DType value = DType::f32;
};
template <>
struct DTypeOf<int64_t> {
  static constexpr DType value = DType::i64;
};
template <>
struct DTypeOf<int32_t> {
  static constexpr DType value = DType::i32;
};
template <>
struct DTypeOf<uint8_t> {
  static constexpr DType value = DType::u8;
};

// What a linear layer or a convolution can apply to its output in the same pass.
enum class Activation : uint8_t { none, relu, gelu_tanh };

}  // namespace lockstep
