#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/dist/process_group.h"

namespace lockstep::dist {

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

// A table and the findings, in lines of plain text.
std::string to_string(const Profile& profile);

// Keeps count of this rank's time for as long as it lives, in a fixed amount of memory:
//
//   dist::Profiler profiler(group);
//   trainer.train(steps);
//   const dist::Profile profile = profiler.gather();
//   if (group.rank() == 0) log_notice(to_string(profile));
class Profiler {
 public:
  explicit Profiler(const ProcessGroup& group);
  ~Profiler();
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;

  // Collective. Every rank gets the same profile of the steps so far.
  Profile gather(CallSite site = CallSite::here()) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep::dist
