#pragma once

#include <cstddef>

// AddressSanitizer's hooks, which are null without it. Clang often comes without their headers.
#define EMULATOR_OPTIONAL extern "C" __attribute__((weak))

EMULATOR_OPTIONAL void __sanitizer_start_switch_fiber(void** fake_stack, const void* bottom,
                                                      size_t bytes);
EMULATOR_OPTIONAL void __sanitizer_finish_switch_fiber(void* fake_stack, const void** old_bottom,
                                                       size_t* old_bytes);
EMULATOR_OPTIONAL void __asan_poison_memory_region(const volatile void* start, size_t bytes);
EMULATOR_OPTIONAL void __asan_unpoison_memory_region(const volatile void* start, size_t bytes);

namespace emulator {

inline bool has_sanitizer() { return __asan_poison_memory_region != nullptr; }

inline void poison(const void* start, size_t bytes) {
  if (has_sanitizer()) __asan_poison_memory_region(start, bytes);
}

inline void unpoison(const void* start, size_t bytes) {
  if (has_sanitizer()) __asan_unpoison_memory_region(start, bytes);
}

}  // namespace emulator
