#pragma once

#include "apps/commands/train/flags.h"

// A resumed run reads its data by the rules that it began with.
namespace lockstep::apps {

// Collective. The task's options, with the rules of reading that the checkpoint was trained under.
TaskOptions as_trained(const TrainFlags& flags, const dist::ProcessGroup& group);
// Has checkpoints name those rules.
void define_reading(const Reading& reading, dist::TrainerOptions& options);

}  // namespace lockstep::apps
