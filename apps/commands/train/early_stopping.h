#pragma once

#include <filesystem>

#include "apps/commands/train/flags.h"
#include "apps/commands/train/run_folder.h"

namespace lockstep::apps {

// --epochs auto: keeps the weights of the lowest held-out loss, and says when to stop looking.
// Every rank has one, and all that it knows is in tensors that Trainer saves and shares.
class EarlyStopping {
 public:
  static constexpr int64_t kMostEpochs = 1000;

  EarlyStopping(Task& task, const TrainFlags& flags, int64_t eval_every);

  void define(dist::TrainerOptions& options) const;

  // Returns whether the run is over. Seeing a step again changes nothing.
  bool observe(int64_t step, const Score& score);
  // Whether this evaluation is worth a notice. A small table has hundreds.
  bool tells_of(int64_t step) const { return step % kStepsPerNotice < eval_every_; }
  // 0 until some loss was finite.
  int64_t best_step() const;
  Score best_score() const;
  // Has the task save the best weights. The model keeps its latest ones.
  void save_best(const std::filesystem::path& folder) const;

 private:
  static constexpr int64_t kStepsPerNotice = 100;

  Task& task_;
  int64_t eval_every_, patience_ = 0;  // In steps.
  NamedTensors live_, best_;  // Without frozen parameters, which are the same at every step.
  Tensor record_;             // The best step and its score.
};

// From the sums of Task::measure, and "samples".
Score score_of(const dist::Totals& totals, const Task& task);

}  // namespace lockstep::apps
