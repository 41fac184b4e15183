#include "lockstep/dist/ddp/loss_weight.h"

#include <algorithm>
#include <limits>

namespace lockstep::dist::detail {

constexpr const char* kSumOfLosses =
    R"(For a sum of losses, add them and go backward once. A GAN's step is:
  d.zero_grad();
  D.backward(loss(D(real), 1) + loss(D(fake.detach()), 0), rows);
  d_optimizer.step();
  g.zero_grad(), d.zero_grad();
  G.backward(loss(D(fake), 1), rows);
  g_optimizer.step();)";

// A model that is frozen whole, as a GAN's critic is while its generator learns, is only passed
// through.
void LossWeight::note_forward() {
  if (!is_grad_enabled()) return;
  notes_forward_ = !total_.is_all_frozen();
  if (!notes_forward_) return;
  follow_model();
  forget_dropped_forwards();
  forwards_.emplace_back();
}

void LossWeight::note_rows(int64_t rows, int64_t elements) {
  if (!is_grad_enabled() || !notes_forward_ || forwards_.back().rows) return;
  forwards_.back().rows = rows;
  forwards_.back().elements = elements;
}

void LossWeight::note_output(const Tensor& output) {
  if (!is_grad_enabled() || !notes_forward_ || forwards_.empty()) return;
  if (lockstep::detail::node_of(output) == nullptr) return;
  forwards_.back().output = output.state().node;
  if (output.dim() > 0) forwards_.back().elements = output.numel();
}

void LossWeight::forget_dropped_forwards() {
  std::erase_if(forwards_,
                [](const Forward& forward) { return forward.output && forward.output->expired(); });
}

void LossWeight::backward(const Tensor& mean_loss, double weight) {
  total_.check_loss(mean_loss, weight);
  follow_model();
  check_earlier_gradients();
  run_pass(mean_loss, {.weight = weight, .reduces = syncs});
}

void LossWeight::follow(const Replicated& shared) {
  total_.follow(shared);
  if (!total_.is_all_frozen()) follow_model();
}

// A rank that has joined says so with its vote in each reduction.
void LossWeight::join(const std::function<void()>& update) {
  LOCKSTEP_REQUIRE(syncs, "ddp.join must be called outside ddp.no_sync()");
  for (bool all_joined = false; !all_joined;) {
    if (is_reduced_) forget_gradients();
    total_.set_vote(1);
    backward({}, 0);
    total_.set_vote(0);
    const Tensor summary = total_.summary();
    all_joined = summary[GradientBuffer::kVotes].item<int>() == group_.world_size();
    // Micro-batches that were left unreduced still count.
    if (!all_joined || summary[GradientBuffer::kWeight].item() > 0) update();
  }
  forget_gradients();
}

// For a pass that backward() did not start. A loss has one weight, so the one given to another
// wrapper's backward holds here too.
Buckets::Pass LossWeight::pass_from_outside() {
  LOCKSTEP_REQUIRE(running_pass_ == nullptr || !running_pass_->is_exclusive,
                   "a Trainer's loss reached '{}', which a DistributedDataParallel holds. Make it "
                   "part of the Trainer's model, or freeze it for that step.",
                   total_.parameters().front().name);
  check_earlier_gradients();
  if (running_pass_ == nullptr) return {.weight = weight_of_plain_pass(), .reduces = true};
  return {.weight = running_pass_->weight, .reduces = syncs && running_pass_->reduces};
}

double LossWeight::weight_of_plain_pass() {
  forget_dropped_forwards();
  constexpr const char* kAdvice =
      "Call ddp.backward(mean_loss, weight), where the weight is the number of rows or tokens "
      "that the loss is the mean of.";
  LOCKSTEP_REQUIRE(syncs && weight_ == 0,
                   "loss.backward() cannot know how much each of several micro-batches counts. {}",
                   kAdvice);
  LOCKSTEP_REQUIRE(forwards_.size() == 1,
                   "loss.backward() counts for the rows of one forward pass, but the wrapper has "
                   "seen {} outside NoGrad since the last backward pass. {} {}",
                   forwards_.size(), kAdvice, forwards_.size() > 1 ? kSumOfLosses : "");
  LOCKSTEP_REQUIRE(forwards_[0].rows.has_value(),
                   "loss.backward() counts for the rows of the forward pass, but that was given no "
                   "tensor or batch to tell them from. {}",
                   kAdvice);
  return static_cast<double>(*forwards_[0].rows);
}

// A weighted sum cannot be added to a finished mean. And zero_grad discards an unfinished sum.
void LossWeight::check_earlier_gradients() {
  const auto kept =
      std::find_if(total_.parameters().begin(), total_.parameters().end(),
                   [](const Trainable& parameter) { return parameter.node->has_grad; });
  if (kept == total_.parameters().end()) {
    if (holds_gradients_) weight_ = 0;
    is_reduced_ = false;
  }
  LOCKSTEP_REQUIRE(!is_reduced_,
                   "'{}' still holds the gradient of the last reduction. Call zero_grad before the "
                   "next backward pass (the model's, if the optimizer does not cover this "
                   "parameter). For one mean over several micro-batches, accumulate within "
                   "ddp.no_sync(). {}",
                   kept->name, kSumOfLosses);
}

float LossWeight::pass_began(std::span<Node* const> leaves) {
  if (!pass_) pass_ = pass_from_outside();
  if (pass_->reduces) total_.clear_summary();
  if (running_pass_ == nullptr && group_.world_size() > 1)
    rows_check_.report(total_, forwards_[0].elements, *forwards_[0].rows);
  // Alone and in one pass, the mean is already what backward gives.
  pass_->is_unweighted = group_.world_size() == 1 && weight_ == 0 && pass_->reduces;
  return Buckets::pass_began(leaves);
}

void LossWeight::pass_ended() {
  const Pass pass = *pass_;
  forwards_.clear();
  holds_gradients_ = gradients_held() > 0;
  Buckets::pass_ended();
  if (!pass.reduces) return;
  rows_check_.compare(total_, group_.rank());
  if (!pass.is_unweighted) divide_by_weight();
  total_.apply_statistics();
  activity::step.store(++reductions_, std::memory_order_relaxed);
}

void LossWeight::pass_abandoned() noexcept {
  forwards_.clear();
  Buckets::pass_abandoned();
}

// With no weight at all the gradients are zeros, and stay so.
void LossWeight::divide_by_weight() const {
  const Tensor divisor = full({}, std::numeric_limits<float>::min(), DType::f32, group_.device());
  Scalar(divisor).apply<kernels::op::Max>(total_[GradientBuffer::kWeight]);
  raw::binary_in_place<kernels::op::Div>(total_.gradients(), divisor);
}

}  // namespace lockstep::dist::detail
