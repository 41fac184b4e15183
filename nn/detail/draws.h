#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/kernels/detail/table.h"
#include "lockstep/nn/noise.h"
#include "lockstep/tensor/random.h"

// Which random numbers a draw gets. Dropout and noise share this.
namespace lockstep::nn::detail {

// The part of a training step that draws. Each has numbers of its own.
enum class Place : uint8_t { pass, before_step, update };

// The state of a RandomScope.
struct Draws {
  uint64_t seed = 0;
  int64_t step = 0, first_row = 0, rows = 0;
  Tensor key = {};  // Made on first use, unless given.
  std::map<std::string, int64_t> dropout_calls = {};
  int64_t noise_calls = 0;
  std::vector<Shape> shared_calls = {};
  Place place = Place::pass;
};

// This thread's, or null.
const Draws* current_scope();

// A scope for what every rank does alike in a step. It has no rows, so all ranks draw the same.
class StepScope {
 public:
  // `key` is as for RandomScope, if it is defined.
  [[nodiscard]] StepScope(Place place, uint64_t seed, int64_t step, Tensor key = {});

 private:
  RandomScope scope_;
};

// The arguments of a kernel that draws: see kernels::Dropout.
struct Draw {
  Tensor key;
  uint64_t site;
  kernels::Rows rows;
  int64_t first_row;

  const uint64_t* key_data() const { return static_cast<const uint64_t*>(key.raw_data()); }
};

// Each takes its turn in the scope. An empty tensor does too, so that ranks stay in step.
Draw next_dropout(const std::string& path, const Tensor& x);
Draw next_noise(const char* function, const Tensor& model);
Draw next_shared(const Shape& shape, Device device);

// Where all sources of random numbers stand: this thread's RandomScope with its call counts, the
// default generator, and the rank's own stream.
class RandomState {
 public:
  static RandomState current();

 private:
  friend class RandomReplay;
  RandomState() = default;
  void restore() const;

  std::optional<Draws> scope_;
  Generator generator_;
  uint64_t own_position_ = 0;
};

// While one lives, draws repeat those that followed `from`. Afterwards they go on as if it had not.
class RandomReplay {
 public:
  [[nodiscard]] explicit RandomReplay(const RandomState& from) { from.restore(); }
  ~RandomReplay() { outer_.restore(); }
  RandomReplay(const RandomReplay&) = delete;
  RandomReplay& operator=(const RandomReplay&) = delete;

 private:
  const RandomState outer_ = RandomState::current();
};

}  // namespace lockstep::nn::detail
