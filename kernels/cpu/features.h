#pragma once

#include "lockstep/kernels/detail/compiler.h"

// Which vector code an x86 processor runs, and its system saves the registers of.
namespace lockstep::kernels::cpu {

#ifdef __GNUC__

inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
inline bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
}

#else

// `features` are bits of the seventh leaf's EBX, and `registers` of XCR0.
inline bool has_features(unsigned features, unsigned registers) {
  constexpr int kFmaAndXsave = 1 << 12 | 1 << 27;
  int basic[4], extended[4];
  __cpuid(basic, 1);
  __cpuidex(extended, 7, 0);
  return (basic[2] & kFmaAndXsave) == kFmaAndXsave && (_xgetbv(0) & registers) == registers &&
         (extended[1] & features) == features;
}
inline bool has_avx2() { return has_features(1 << 5, 0x06); }
// MSVC may use all of F, DQ, CD, BW and VL.
inline bool has_avx512() { return has_features(0xD0030000, 0xE6); }

#endif

}  // namespace lockstep::kernels::cpu
