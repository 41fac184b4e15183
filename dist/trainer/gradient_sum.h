#pragma once

#include "lockstep/dist/ddp/gradient_buffer.h"
#include "lockstep/dist/trainer.h"

namespace lockstep::dist::detail {

// Adds up a model's weighted gradients over micro-batches and ranks.
class GradientSum {
 public:
  virtual ~GradientSum() = default;
  // Runs forward and backward on this rank's micro-batches, and leaves the sums over all ranks in
  // total(). The optimizer divides them by the weight as it reads them.
  virtual void sum(std::span<const nn::Batch> share, const LossFunction& forward) = 0;
  virtual GradientBuffer& total() = 0;
};

// As fast as it can.
std::unique_ptr<GradientSum> make_bucket_sum(const Replicated& shared, const ProcessGroup& group);
// In an order that does not depend on the ranks. It follows later changes to the shard's weights.
std::unique_ptr<GradientSum> make_exact_sum(const Replicated& shared, const ProcessGroup& group,
                                            const nn::Shard& shard);

}  // namespace lockstep::dist::detail
