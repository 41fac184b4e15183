#pragma once

#include <memory>
#include <vector>

#include "lockstep/dist/process_group.h"
#include "lockstep/nn/batch_norm.h"

namespace lockstep::dist::detail {

// Shares and micro-batches that start at multiples of this cut no BatchNorm group of the model.
int64_t rows_kept_together(nn::Module& model, int64_t batch_size);

// What a model's BatchNorm layers have seen since the last reduction, side by side. It travels
// behind the gradients, so it costs no collective of its own, and exact mode sums it in its tree.
class Statistics {
 public:
  Statistics() = default;
  ~Statistics() { release(); }
  Statistics(const Statistics&) = delete;
  Statistics& operator=(const Statistics&) = delete;

  // From now on the layers add to these sums, and leave their running statistics alone.
  void hold(nn::Module& model, const ProcessGroup& group);
  int64_t size() const { return sums_.defined() ? sums_.numel() : 0; }

  // Leaves zeros behind.
  void move_to(const Tensor& fields);
  // Before a Trainer's step: forgets, with a notice, what came from outside a step.
  void drop_strays();
  // Moves the running statistics towards the sums of all ranks, unless one of those is not finite.
  // The same goes for `scale`, the step's, if it is defined.
  void apply(const Tensor& fields, const Tensor& scale) const;

 private:
  void clear();
  void release();

  std::vector<std::shared_ptr<nn::detail::RunningStatistics>> layers_;
  Tensor sums_;
  bool has_noticed_ = false;
};

}  // namespace lockstep::dist::detail
