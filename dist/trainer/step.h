#pragma once

#include "lockstep/dist/trainer/gradient_sum.h"
#include "lockstep/dist/trainer/run_ahead.h"

namespace lockstep::dist::detail {

// What became of a step, once the device has done it.
struct Outcome {
  StepReport report;
  bool is_finite;
  std::vector<int> non_finite_ranks;
  bool stop_voted;
};

// One training step, in parts. Whatever changes from step to step reaches the device in prepare,
// and the results stay there until collect. So run only queues work, and can be recorded once and
// replayed.
class TrainingStep {
 public:
  TrainingStep(const Replicated& shared, nn::Optimizer& optimizer, const ProcessGroup& group,
               LossFunction loss, const TrainerOptions& options, const nn::Shard& shard);

  void follow(const Replicated& shared) { sum_->total().follow(shared); }
  // `number` counts from 0.
  void prepare(int64_t number, bool vote_to_stop);
  // Forward, backward, reduction, clipping and the update. The batches are on the device.
  void run(std::span<const nn::Batch> share);
  // Notes the results on the device. True if it is time to collect them.
  bool note();
  // Waits for the device, and gives the outcomes noted since the last call, oldest first.
  void collect(const std::function<void(const Outcome&)>& receive);

  // If set, run calls it between the reduction and all that changes the model.
  std::function<void(const Tensor& summary)> before_update;

 private:
  // What run works out besides the summary.
  enum Result { kScale, kSquaredNorm, kResults };

  Loss forward(const nn::Batch& batch) const;
  void work_out_scale() const;
  Outcome read(const float* row, StepReport report) const;

  nn::Optimizer& optimizer_;
  const LossFunction loss_, forward_;
  const TrainerOptions& options_;
  const Device device_;
  const int ranks_;
  std::unique_ptr<GradientSum> sum_;

  RunAhead ahead_;
  int64_t number_ = 0;
  Tensor dropout_key_;  // On a GPU only.
  Tensor results_, scale_;
  Tensor journal_;  // A row for each step that waits to be collected: the results and the summary.
  std::vector<std::pair<Tensor, Tensor>> journal_rows_;
  std::vector<StepReport> waiting_, collected_;
  std::vector<float> host_journal_;
};

}  // namespace lockstep::dist::detail
