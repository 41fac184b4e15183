#pragma once

#include "apps/commands/explain/inputs.h"
#include "apps/commands/explain/prediction.h"

namespace lockstep::apps::explain {

// One rank's step, with the time that it spent in collectives taken out of its work.
struct RankStep {
  struct Call : StepCall {
    const Slice* slice = nullptr;
  };
  double duration = 0;  // Without evaluating and saving.
  double loading = 0, forward = 0, backward = 0, update = 0, other = 0, last_pass = 0;
  // The program's time in moving data between its ops, and the bytes that went each way meanwhile.
  double copying = 0, bytes_copied = 0;
  // The usual stretch of work for which a call under way was left alone; 0 with a progress thread.
  double poll_gap = 0;
  std::vector<Call> calls;

  double work() const { return loading + forward + backward; }
  double busy() const { return work() + update + other; }
};

// `slices` are those of that rank and step.
RankStep read_rank_step(const Slice& step, std::vector<const Slice*> slices);

}  // namespace lockstep::apps::explain
