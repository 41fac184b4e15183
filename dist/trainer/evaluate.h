#pragma once

#include "lockstep/dist/trainer.h"

namespace lockstep::dist::detail {

// Trainer::evaluate.
Totals evaluate(nn::Module& model, nn::DataLoader& loader, const ProcessGroup& group,
                const Measure& measure, const TrainerOptions& options);

}  // namespace lockstep::dist::detail
