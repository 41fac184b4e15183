#pragma once

#include <algorithm>
#include <bit>

#include "lockstep/kernels/detail/philox.h"

namespace lockstep::nn::detail {

// A shuffle of 0 to count - 1 that is computed, not stored: no rank holds a list as long as the
// dataset, and any position costs the same. It is a Feistel network over the next power of two,
// applied again until the value is in range.
//
// Checkpoints rely on this order. Changing it changes which samples a resumed run sees.
class Permutation {
 public:
  Permutation(int64_t count, uint64_t key) : count_(count) {
    // Halves of very few bits would mix poorly.
    const int bits = std::max(8, static_cast<int>(std::bit_width(count_ - 1)));
    low_bits_ = bits / 2;
    low_mask_ = (uint64_t{1} << low_bits_) - 1;
    high_mask_ = (uint64_t{1} << (bits - low_bits_)) - 1;
    for (int round = 0; round < kRounds; ++round) keys_[round] = kernels::derive_key(key, round);
  }

  int64_t operator()(int64_t position) const {
    uint64_t value = position;
    do {
      uint64_t low = value & low_mask_, high = value >> low_bits_;
      for (int round = 0; round < kRounds; round += 2) {
        low ^= mix(high + keys_[round]) & low_mask_;
        high ^= mix(low + keys_[round + 1]) & high_mask_;
      }
      value = high << low_bits_ | low;
    } while (value >= count_);
    return static_cast<int64_t>(value);
  }

 private:
  static constexpr int kRounds = 8;

  // The finaliser of SplitMix64.
  static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
  }

  uint64_t count_, low_mask_, high_mask_, keys_[kRounds];
  int low_bits_;
};

}  // namespace lockstep::nn::detail
