#pragma once

#include "apps/cli/command.h"
#include "apps/models/task.h"

// The flags that `lockstep train` and `lockstep bench step` share, and what they build.
namespace lockstep::apps {

struct StepFlags {
  TaskOptions task;
  std::optional<int64_t> micro_batch;
  bool exact = false;
  std::string optimizer;  // Empty: the model's.
  std::optional<double> lr, momentum, weight_decay;
  double clip = 0;
  std::string precision = "f32";
  bool cuda_graph = false;
  std::vector<int64_t> shares;
  bool auto_shares = false;
};

// All but --data and the flags that only make sense with it.
void add_step_flags(cli::Command& command, StepFlags& flags);

std::unique_ptr<nn::Optimizer> make_optimizer(const StepFlags& flags, Task& task);
int loader_workers(const StepFlags& flags, const Task& task, Device device);
dist::TrainerOptions make_trainer_options(const StepFlags& flags, const Task& task, int64_t batch);

}  // namespace lockstep::apps
