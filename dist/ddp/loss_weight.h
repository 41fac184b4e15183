#pragma once

#include "lockstep/dist/ddp/buckets.h"

namespace lockstep::dist::detail {

// The classic loop, in which the program calls backward. It works out how much each loss counts,
// refuses where it cannot know, and ends each reduction by dividing by the weight of all ranks.
class LossWeight final : public Buckets {
 public:
  using Buckets::Buckets;

  void note_forward();
  // The first call after note_forward tells what a plain loss.backward() weighs.
  void note_rows(int64_t rows, int64_t elements = 0);
  void note_output(const Tensor& output);
  // As in Replica.
  void backward(const Tensor& mean_loss, double weight);
  void join(const std::function<void()>& update);
  void follow(const Replicated& shared);
  bool syncs = true;  // False within no_sync.

 private:
  struct Forward {
    std::optional<int64_t> rows;
    int64_t elements = 0;  // Of the output, or else of the input that told the rows.
    std::optional<std::weak_ptr<Node>> output;  // Once it is gone, no loss can depend on it.
  };

  float pass_began(std::span<Node* const> leaves) override;
  void pass_ended() override;
  void pass_abandoned() noexcept override;

  void forget_dropped_forwards();
  Pass pass_from_outside();
  double weight_of_plain_pass();
  void check_earlier_gradients();
  void divide_by_weight() const;

  bool holds_gradients_ = false;  // As the last pass left them.
  int64_t reductions_ = 0;
  std::vector<Forward> forwards_;  // Since the last backward pass.
  bool notes_forward_ = false;     // Whether the pass under way is the last of them.
  RowsCheck rows_check_;
};

}  // namespace lockstep::dist::detail
