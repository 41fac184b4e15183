#pragma once

#include <exception>

#include "lockstep/dist/trainer.h"

namespace lockstep::dist::detail {

// All ranks end an evaluation in the same way.
struct Evaluation {
  Totals totals;
  bool was_stopped = false;
  std::exception_ptr error;  // This rank's own, or one that names the rank that failed.
};

// Trainer::evaluate. Given `wants_to_stop`, it ends early if that says so on any rank, or if one
// rank's part throws.
Evaluation evaluate(nn::Module& model, nn::DataLoader& loader, const nn::Shard& shard,
                    const ProcessGroup& group, const Measure& measure,
                    const TrainerOptions& options, const std::function<bool()>& wants_to_stop);

}  // namespace lockstep::dist::detail
