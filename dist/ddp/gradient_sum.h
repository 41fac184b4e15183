#pragma once

#include <optional>
#include <span>

#include "lockstep/dist/ddp/gradient_buffer.h"
#include "lockstep/dist/trainer.h"

namespace lockstep::dist::detail {

// Adds up a model's weighted gradients over micro-batches and ranks. Reducer does it as fast as it
// can, ExactSum in an order that does not depend on the ranks.
class GradientSum {
 public:
  virtual ~GradientSum();
  GradientSum(const GradientSum&) = delete;
  GradientSum& operator=(const GradientSum&) = delete;

  // Runs forward and backward on this rank's micro-batches, and leaves the sums over all ranks in
  // total(). They are not yet divided by the weight. A rank's check is not finite if its own loss
  // or gradients were not.
  virtual void sum(std::span<const nn::Batch> share, const LossFunction& forward) = 0;
  const GradientBuffer& total() const { return *total_; }

  // What this rank adds to the votes from now on.
  void set_vote(float vote);

 protected:
  GradientSum(const nn::Module& model, const ProcessGroup& group);

  // Lays out total() afresh, and returns true, if parameters were frozen or thawed since last time.
  bool follow_frozen_parameters();
  bool is_all_frozen() const;
  // Throws unless the weight is 0, or is positive and the loss is one f32 on the device.
  void check(const Tensor& mean_loss, double weight) const;
  void add_vote() const { total()[GradientBuffer::kVotes].apply<kernels::op::Add>(Scalar(vote_)); }
  Scalar own_check() const { return total()[GradientBuffer::kChecks + rank_]; }

  const ProcessGroup group_;
  const int rank_, ranks_;
  const Device device_;
  std::vector<Trainable> parameters_;

 private:
  void release_parameters();

  NamedTensors all_parameters_;
  std::optional<GradientBuffer> total_;
  Tensor vote_;  // On the device, where a recorded step sees it change.
  float host_vote_ = 0;
};

}  // namespace lockstep::dist::detail
