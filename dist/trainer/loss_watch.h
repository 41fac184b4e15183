#pragma once

#include "lockstep/dist/ddp/replicated.h"
#include "lockstep/dist/trainer.h"

namespace lockstep::dist::detail {

// The same loss, which gives a notice if it draws from the default generator or seems to couple the
// rows of a batch. Both would make the result depend on the number of ranks.
LossFunction watched(LossFunction loss, const Replicated& shared, const TrainerOptions& options);

// Throws InputError unless each rank can call a loss that couples rows exactly once in a step.
void require_one_pass_per_rank(const TrainerOptions& options, int64_t batch_size);

// While one lives, all_gather_rows throws unless the options allow it.
class GatherGuard {
 public:
  [[nodiscard]] explicit GatherGuard(const TrainerOptions& options);
  ~GatherGuard();
  GatherGuard(const GatherGuard&) = delete;
  GatherGuard& operator=(const GatherGuard&) = delete;

 private:
  bool outer_;
};

}  // namespace lockstep::dist::detail
