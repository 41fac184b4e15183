#pragma once

#include "lockstep/kernels/detail/scalar.h"

// Counter-based random numbers (Philox 4x32-10, by Salmon, Moraes, Dror and Shaw). A value depends
// on its key and position alone, never on who draws it or on what was drawn before.
namespace lockstep::kernels {

struct RandomBlock {
  uint32_t word[4];
};

LOCKSTEP_INLINE RandomBlock philox(uint64_t key, uint64_t stream, uint64_t position) {
  auto a = static_cast<uint32_t>(position), b = static_cast<uint32_t>(position >> 32);
  auto c = static_cast<uint32_t>(stream), d = static_cast<uint32_t>(stream >> 32);
  auto key_low = static_cast<uint32_t>(key), key_high = static_cast<uint32_t>(key >> 32);
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * a, second = uint64_t{0xCD9E8D57} * c;
    a = static_cast<uint32_t>(second >> 32) ^ b ^ key_low;
    b = static_cast<uint32_t>(second);
    c = static_cast<uint32_t>(first >> 32) ^ d ^ key_high;
    d = static_cast<uint32_t>(first);
    key_low += 0x9E3779B9;
    key_high += 0xBB67AE85;
  }
  return {{a, b, c, d}};
}

// A key that depends on both arguments.
LOCKSTEP_INLINE uint64_t derive_key(uint64_t key, uint64_t salt) {
  const RandomBlock block = philox(key, ~uint64_t{0}, salt);
  return uint64_t{block.word[0]} << 32 | block.word[1];
}

// Uniform in [0, 1).
LOCKSTEP_INLINE float unit_float(uint32_t word) { return static_cast<float>(word >> 8) * 0x1p-24f; }

}  // namespace lockstep::kernels
