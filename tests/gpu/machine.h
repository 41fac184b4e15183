#pragma once

#include "lockstep/tensor/named_tensors.h"
#include "tests/support/expect.h"
#include "tests/support/process.h"

namespace lockstep::test {

// Where GPU tests run: the emulator, or this computer's own cards.
struct Machine {
  std::string name;
  int emulated_cards;  // 0: the real ones.
  std::string order = "forward";

  // Empty if tests can run here.
  std::string why_unusable() const;
  std::string program(const std::string& file) const;
  Env env(Env added) const;
  // Where cards are too few for NCCL, this tells it that each rank is a machine of its own.
  Env nccl_env(int rank, int ranks) const;
};
inline std::ostream& operator<<(std::ostream& stream, const Machine& machine) {
  return stream << machine.name;
}

// Ranks of tests/gpu/rank.cpp, started by hand.
class GpuJob {
 public:
  // `own_env` gives a rank's further variables.
  GpuJob(const Machine& machine, int ranks, const std::string& scenario, const Args& words = {},
         const Env& env = {}, const std::function<Env(int rank)>& own_env = {});

  Process& operator[](int rank) { return *ranks_.at(rank); }
  std::vector<Outcome> wait();
  // Waits, and expects every rank to succeed.
  std::vector<Outcome> finish();
  // Finishes, and gives the weights that were saved.
  NamedTensors weights();

 private:
  TempDir folder_;
  FreePort port_;
  std::vector<std::unique_ptr<Process>> ranks_;
};

// With tolerance 0, the same bits.
testing::AssertionResult same_weights(const NamedTensors& actual, const NamedTensors& expected,
                                      double tolerance);

}  // namespace lockstep::test
