#pragma once

#include "lockstep/tensor/tensor.h"

namespace lockstep {

// A counter-based source of random numbers. Different streams of one seed are independent.
class Generator {
 public:
  explicit Generator(uint64_t seed = 0, uint64_t stream = 0) : seed_(seed), stream_(stream) {}
  uint64_t seed() const { return seed_; }
  // Uniform over all 64-bit values.
  uint64_t next();
  // A copy keeps its place, so comparing with an earlier one tells whether anything was drawn.
  bool operator==(const Generator&) const = default;

 private:
  uint64_t seed_, stream_, position_ = 0;
};

// What layers draw their first weights from. It starts at seed 0, and is for one thread at a time.
Generator& default_generator();
// Restarts the default generator, and the rank's own stream: see nn::RandomScope.
void manual_seed(uint64_t seed);

// These draw on the CPU, so that the values are the same whichever device they are moved to.
// Ranks that are seeded alike draw alike. For noise within a loss, see nn/noise.h.
Tensor rand(const Shape& shape, Generator& generator = default_generator());
Tensor randn(const Shape& shape, Generator& generator = default_generator());
// i64 values in [low, high).
Tensor randint(int64_t low, int64_t high, const Shape& shape,
               Generator& generator = default_generator());
Tensor randperm(int64_t count, Generator& generator = default_generator());

}  // namespace lockstep
