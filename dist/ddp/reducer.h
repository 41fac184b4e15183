#pragma once

#include <optional>

#include "lockstep/dist/ddp/gradient_sum.h"
#include "lockstep/kernels/detail/activity.h"

namespace lockstep::dist::detail {

// Sums gradients over the ranks while the backward pass still runs.
//
// A pass is seeded with its weight, so what gathers in the buffer is a sum of weight * gradient.
// The buffer is cut into buckets in the order in which backward is likely to fill it. Each is
// all-reduced once its parameters are ready and all earlier buckets have gone, so that every rank
// calls the same collectives whichever branches its model took. The last carries the weight.
class Reducer final : public GradientSum, private lockstep::detail::PassListener {
 public:
  Reducer(const nn::Module& model, const ProcessGroup& group, bool belongs_to_trainer = false);

  // For Trainer, whose optimizer divides by the weight as it reads the gradients.
  void sum(std::span<const nn::Batch> share, const LossFunction& forward) override;

  // For the classic loop, in which a reduction ends with the division.
  void backward(const Tensor& mean_loss, double weight);
  // Takes part in a reduction with no more than what has accumulated.
  void follow();
  void note_forward();
  // The first call after note_forward tells what a plain loss.backward() weighs.
  void note_rows(int64_t rows);
  void note_output(const Tensor& output);
  void forget_gradients();
  bool syncs = true;  // False within no_sync.

 private:
  struct Bucket {
    Tensor values;
    int64_t gradient_count;  // The rest of the last bucket is flags and the summary.
    int parameters, waiting = 0;
    Work work = {};
  };
  struct Forward {
    std::optional<int64_t> rows;
    std::optional<std::weak_ptr<Node>> output;  // Once it is gone, no loss can depend on it.
  };
  struct Pass {
    double weight = 0;
    bool reduces = false;
    bool for_trainer = false;
    bool is_mean = false;
    float late_factor = 1;  // What the seed could not carry.
  };

  float pass_began(std::span<Node* const> leaves) override;
  void leaf_ready(Node& leaf) override;
  void between_ops() override;
  void pass_ended() override;
  void pass_abandoned() noexcept override;

  void follow_model();
  ptrdiff_t gradients_held() const;
  void run_pass(const Tensor& mean_loss, const Pass& pass);
  void forget_dropped_forwards();
  Pass pass_from_outside();
  double weight_of_plain_pass();
  void check_earlier_gradients();
  float choose_seed(std::span<Node* const> leaves);
  void seal(size_t parameter);
  void launch_ready_buckets();
  void wait_for_buckets();
  void divide_by_weight() const;

  // The pass that some Reducer is running on this thread. It may reach the models of others.
  static thread_local const Pass* running_pass_;

  std::vector<Bucket> buckets_;
  std::vector<size_t> bucket_of_;                     // By parameter.
  std::vector<char> reached_;                         // By parameter.
  std::vector<std::optional<activity::Span>> spans_;  // By bucket, while it is under way.
  size_t launched_ = 0, finished_ = 0;

  std::optional<Pass> pass_;
  double weight_ = 0;                                  // Of all passes since the last reduction.
  bool holds_gradients_ = false, holds_mean_ = false;  // As the last pass left them.
  int64_t reductions_ = 0;
  std::vector<Forward> forwards_;  // Since the last backward pass.
  bool notes_forward_ = false;     // Whether the pass under way is the last of them.
  const bool belongs_to_trainer_;
};

}  // namespace lockstep::dist::detail
