#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "lockstep/kernels/detail/compiler.h"
#include "lockstep/kernels/dtype.h"

// Marks code that CPU and CUDA kernels share. It is always inlined: an outlined copy built for one
// instruction set could be picked by the linker for all of them.
#ifdef __CUDACC__
#define LOCKSTEP_INLINE __host__ __device__ __forceinline__
#else
#define LOCKSTEP_INLINE LOCKSTEP_ALWAYS_INLINE
#endif

namespace lockstep::kernels {

// The upper half of an f32.
struct BFloat16 {
  uint16_t bits;
};

// Converts between any two element types. Floats round to the nearest even bf16.
template <class To, class From>
LOCKSTEP_INLINE To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<From, BFloat16>) {
    const uint32_t bits = uint32_t{value.bits} << 16;
    float wide;
    memcpy(&wide, &bits, sizeof wide);
    return convert<To>(wide);
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    const auto wide = static_cast<float>(value);
    uint32_t bits;
    memcpy(&bits, &wide, sizeof bits);
    if (wide != wide) return {0x7FC0};
    return {static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    // C++ leaves NaN and values beyond the range undefined.
    return value > From(-9.2e18) && value < From(9.2e18)
               ? static_cast<To>(static_cast<int64_t>(value))
               : To{0};
  } else {
    return static_cast<To>(value);
  }
}

// By squaring, for an exponent of 0 or more. Unlike pow, it is the same with every math library.
LOCKSTEP_INLINE double integer_power(double base, int64_t exponent) {
  double power = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2 != 0) power *= base;
  }
  return power;
}

// Math libraries differ in the last few bits of an f64. This is true, as it nearly always is, if
// those cannot change its rounding to f32. If not, ask the slower functions of portable.h.
LOCKSTEP_INLINE bool rounds_alike(double value) {
  return float(value * (1 - 0x1p-44)) == float(value * (1 + 0x1p-44));
}

// The type in which arithmetic on T is done.
template <class T>
using Arithmetic = std::conditional_t<std::is_same_v<T, BFloat16>, float, T>;

// Calls `body` with a value of the dtype's element type.
template <class Body>
void with_dtype(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::f32:
      return body(float{});
    case DType::bf16:
      return body(BFloat16{});
    case DType::i64:
      return body(int64_t{});
    case DType::i32:
      return body(int32_t{});
    case DType::u8:
      return body(uint8_t{});
  }
}

}  // namespace lockstep::kernels
