#pragma once

#include <optional>
#include <span>

#include "lockstep/dist/ddp/gathers.h"
#include "lockstep/dist/ddp/gradient_buffer.h"
#include "lockstep/dist/ddp/notices.h"
#include "lockstep/kernels/detail/activity.h"

namespace lockstep::dist::detail {

// A bucket closes once it holds so much. That may decide the order of a sum, so it depends on no
// measurement.
double bucket_bytes(const ProcessGroup& group, const GradientBuffer& buffer, bool is_first = false);

// Sums gradients over the ranks while the backward pass still runs. LossWeight builds the classic
// loop on it, and BucketSum a Trainer's step.
//
// A pass is seeded with its weight, so what gathers in the buffer is a sum of weight * gradient.
// The buffer is cut into buckets in the order in which backward is likely to fill it. Each is
// all-reduced once its parameters are ready and all earlier buckets have gone, so that every rank
// calls the same collectives whichever branches its model took. The last carries the weight.
class Buckets : protected lockstep::detail::PassListener {
 public:
  Buckets(const Replicated& shared, const ProcessGroup& group);
  ~Buckets() override { Gathers::of_this_thread().end_pass(); }  // They hold the group.

 protected:
  struct Pass {
    double weight = 0;
    bool reduces = false;       // Else it only accumulates.
    bool is_exclusive = false;  // It must not reach a model that other Buckets hold.
    bool is_unweighted = false;
    float late_factor = 1;  // What the seed could not carry.
  };

  // Cuts the buckets afresh if parameters were added, frozen or thawed.
  void follow_model();
  void run_pass(const Tensor& mean_loss, const Pass& pass);
  ptrdiff_t gradients_held() const;
  void forget_gradients();

  // An override sets `pass_` first, or throws, if run_pass did not begin this pass.
  float pass_began(std::span<Node* const> leaves) override;
  void pass_ended() override;
  void pass_abandoned() noexcept override;
  // With a full bucket's gradients, just before they leave.
  virtual void inspect(std::span<const float>) {}

  // The pass that some Buckets are running on this thread. It may reach the models of others.
  static thread_local const Pass* running_pass_;

  const ProcessGroup group_;
  GradientBuffer total_;
  std::optional<Pass> pass_;
  double weight_ = 0;        // Of all passes since the last reduction.
  bool is_reduced_ = false;  // The gradients are those of all ranks.

 private:
  struct Bucket {
    Tensor values;
    size_t gradient_count;  // The rest of the last bucket is flags and the summary.
    int parameters, waiting = 0;
    Work work = {};
  };

  void cut_buckets();
  float choose_seed(std::span<Node* const> leaves);
  void leaf_ready(Node& leaf) override;
  void seal(size_t parameter);
  void launch_ready_buckets();
  void between_ops() override;
  void wait_for_buckets();

  const bool is_alone_;
  std::vector<Bucket> buckets_;
  std::vector<size_t> bucket_of_;                     // By parameter.
  std::vector<char> reached_;                         // By parameter.
  std::vector<std::optional<activity::Span>> spans_;  // By bucket, while it is under way.
  size_t launched_ = 0, finished_ = 0;
  OutsideLeaves outside_;
};

}  // namespace lockstep::dist::detail
