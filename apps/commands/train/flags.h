#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "apps/commands/train/setup.h"

namespace lockstep::apps {

struct TrainFlags : StepFlags {
  std::filesystem::path out;
  std::optional<int64_t> batch, epochs, steps, eval_every, patience;  // --epochs auto is in `task`.
  std::string schedule = "constant";
  int64_t warmup = 0, checkpoint_every = 0;
  bool no_shuffle = false, resume = false, overwrite = false, json = false;
  cli::Arguments given;  // All of them, as they were written.
};

// The flags of `lockstep train`, and the checks on them that need no data.
void add_train_flags(cli::Command& command, TrainFlags& flags);

}  // namespace lockstep::apps
