#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lockstep/dist/settings.h"
#include "lockstep/kernels/error.h"
#include "lockstep/tensor/tensor.h"

namespace lockstep::dist {

// What collectives throw once a rank has died or fallen silent, or a link has failed. Unlike other
// errors, an elastic job survives it.
class RankLost : public Error {
 public:
  using Error::Error;
};

// The line of the program that called a collective, for error messages.
struct CallSite {
  static constexpr CallSite here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
  const char* file = "";  // A literal.
  int line = 0;
};

// The mean of integers is rounded toward zero. A NaN wins in min and max.
enum class ReduceOp : uint8_t { sum, mean, min, max };

// A tensor to send to, or to receive from, one rank.
struct Message {
  int peer;
  Tensor tensor;
};

struct RankInfo {
  std::string host;
  int machine = 0;  // Ranks with the same number share one. Counted from 0.
  int pid = 0;
  int local_rank = 0;
  std::string device;  // "cpu" or "cuda:1"
};

// What rank setup decided.
struct GroupInfo {
  Settings settings;
  std::vector<RankInfo> ranks;
  int local_world_size = 1;
  Device device = Device::cpu;
  Backend backend = Backend::shm;  // Never automatic. shm uses TCP between machines.
  Progress progress = Progress::caller;
  std::string device_reason, backend_reason;
  std::string reduces_on;  // Such as "the CPU, through shared memory".
  int64_t generation = 0;  // It rises whenever an elastic job's ranks change, as all of this may.
};

// Where the time went, by the host's clock. A step ends when the optimizer has run. Evaluating and
// saving are left out. docs/explain.md says how each figure is measured.
struct Profile {
  // Each figure is a mean per step, or a total if there was no step. Times are in seconds.
  struct Rank {
    double loading = 0;
    double computing = 0;     // Forward, backward and the optimizer.
    double transferring = 0;  // In collectives, as long as the last rank to arrive was.
    double waiting = 0;       // The rest of its time in collectives.
    double other = 0;         // The program's own code.
    double bytes_sent = 0, additions = 0;  // By Lockstep's transports: not by NCCL or MPI.
  };

  int64_t steps = 0;
  std::vector<Rank> ranks;
  // The share of communication that passed while the ranks computed, from 0 to 1. Empty if there
  // was none, or if a GPU's streams keep it from the host.
  std::optional<double> hidden;
  int slowest_rank = 0;
  std::string cause;                  // "loading", "computing" or "other"
  std::vector<std::string> findings;  // Sentences, the most important first.
};

}  // namespace lockstep::dist
