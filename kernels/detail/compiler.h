#pragma once

// What compilers spell differently. [[gnu::...]] and #pragma GCC need no place here: they are only
// hints, which other compilers skip.

#ifdef __GNUC__
#define LOCKSTEP_ALWAYS_INLINE inline __attribute__((always_inline))
// Marks the lambda of a loop over vectors.
#define LOCKSTEP_LOOP __attribute__((always_inline))
// The address; optionally 1 if it will be written; optionally 2 to stop at the second cache.
#define LOCKSTEP_PREFETCH(...) __builtin_prefetch(__VA_ARGS__)
#else
#include <intrin.h>
#define LOCKSTEP_ALWAYS_INLINE __forceinline
#define LOCKSTEP_LOOP [[msvc::forceinline]]
#define LOCKSTEP_PREFETCH(address, ...) \
  _mm_prefetch(reinterpret_cast<const char*>(address), _MM_HINT_T0)
#endif
