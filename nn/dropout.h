#pragma once

#include <utility>
#include <vector>

#include "lockstep/nn/module.h"

namespace lockstep::nn {

// Zeroes elements at random while training, and scales up the rest. The input's first dimension
// must run over the batch's rows, or over equal parts of them, such as each row's tokens.
class Dropout : public Layer {
 public:
  explicit Dropout(double probability = 0.5);
  Tensor operator()(const Tensor& x) override;

 private:
  double probability_;
};

// Makes dropout on this thread independent of the rank count, for one forward pass. A mask then
// depends on the seed, the step, the module's path, how often it was called in this scope, and the
// row's position in the global batch. Outside a scope, each rank draws from a stream of its own.
class RandomScope {
 public:
  // The pass covers `rows` rows of the global batch, from `first_row`.
  RandomScope(uint64_t seed, int64_t step, int64_t first_row, int64_t rows);
  // With key(seed, step) already on the device, where a recorded step can see it change.
  RandomScope(Tensor key, int64_t first_row, int64_t rows);
  ~RandomScope();
  RandomScope(const RandomScope&) = delete;
  RandomScope& operator=(const RandomScope&) = delete;

  // One i64, on the CPU.
  static Tensor key(uint64_t seed, int64_t step);

 private:
  friend class Dropout;

  uint64_t seed_ = 0;
  int64_t step_ = 0;
  Tensor key_;  // Made on first use, unless given.
  int64_t first_row_, rows_;
  std::vector<const Dropout*> calls_;
  RandomScope* outer_;
};

namespace detail {
// Rank setup passes the rank.
void set_dropout_stream(uint64_t stream);
}  // namespace detail

}  // namespace lockstep::nn
