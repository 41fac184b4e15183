#include "lockstep/dist/ddp/reducer.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace lockstep::dist::detail {
namespace {

// A small first bucket starts the wire early. Later ones are larger, to spread the cost of a call.
double bucket_bytes(const ProcessGroup& group, size_t bucket) {
  const double by_default = bucket == 0 ? 1 : group.device() == Device::cpu ? 4 : 25;
  return group.info().settings.bucket_mb.value_or(by_default) * (1 << 20);
}

}  // namespace

thread_local const Reducer::Pass* Reducer::running_pass_ = nullptr;

Reducer::Reducer(const nn::Module& model, const ProcessGroup& group, bool belongs_to_trainer)
    : GradientSum(model, group), belongs_to_trainer_(belongs_to_trainer) {
  follow_model();
}

void Reducer::follow_model() {
  if (!follow_frozen_parameters()) return;
  weight_ = 0;
  holds_mean_ = false;
  buckets_.clear();
  bucket_of_.resize(parameters_.size());
  int64_t begin = 0;
  int members = 0;
  for (size_t i = parameters_.size(); i-- > 0;) {
    parameters_[i].node->listener = this;
    parameters_[i].node->listener_index = i;
    bucket_of_[i] = buckets_.size();
    ++members;
    const int64_t end = total().end_of(i);
    const auto bytes = static_cast<double>(end - begin) * sizeof(float);
    if (i > 0 && bytes < bucket_bytes(group_, buckets_.size())) continue;
    buckets_.push_back({total().slice(begin, i > 0 ? end : total().size()), end - begin, members});
    begin = end;
    members = 0;
  }
  spans_ = std::vector<std::optional<activity::Span>>(buckets_.size());
}

void Reducer::forget_gradients() {
  for (const Trainable& parameter : parameters_) parameter.node->has_grad = false;
  weight_ = 0;
  holds_mean_ = false;
}

ptrdiff_t Reducer::gradients_held() const {
  return std::count_if(parameters_.begin(), parameters_.end(),
                       [](const Trainable& parameter) { return parameter.node->has_grad; });
}

// ---- The ways in

void Reducer::sum(std::span<const nn::Batch> share, const LossFunction& forward) {
  follow_model();
  forget_gradients();
  total().clear_summary();
  for (const nn::Batch& batch : share) {
    const ptrdiff_t held = gradients_held();
    const Loss loss = batch.rows > 0 ? forward(batch) : Loss{};
    LOCKSTEP_REQUIRE(gradients_held() == held,
                     "Trainer: the loss function discarded the gradients of earlier micro-batches. "
                     "It must not call zero_grad, or freeze parameters.");
    check(loss.mean, loss.weight);
    if (loss.weight > 0) total().add_loss(loss.mean, loss.weight);
    run_pass(loss.mean,
             {.weight = loss.weight, .reduces = &batch == &share.back(), .for_trainer = true});
  }
}

void Reducer::backward(const Tensor& mean_loss, double weight) {
  check(mean_loss, weight);
  follow_model();
  check_earlier_gradients();
  run_pass(mean_loss, {.weight = weight, .reduces = syncs});
}

void Reducer::follow() {
  if (holds_mean_) forget_gradients();
  backward({}, 0);
}

// A model that is frozen whole, as a GAN's critic is while its generator learns, is only passed
// through.
void Reducer::note_forward() {
  if (!is_grad_enabled()) return;
  notes_forward_ = !is_all_frozen();
  if (!notes_forward_) return;
  follow_model();
  forget_dropped_forwards();
  forwards_.emplace_back();
}

void Reducer::note_rows(int64_t rows) {
  if (is_grad_enabled() && notes_forward_ && !forwards_.back().rows) forwards_.back().rows = rows;
}

void Reducer::note_output(const Tensor& output) {
  if (!is_grad_enabled() || !notes_forward_ || forwards_.empty()) return;
  if (lockstep::detail::node_of(output) != nullptr) forwards_.back().output = output.state().node;
}

void Reducer::forget_dropped_forwards() {
  std::erase_if(forwards_,
                [](const Forward& forward) { return forward.output && forward.output->expired(); });
}

void Reducer::run_pass(const Tensor& mean_loss, const Pass& pass) {
  pass_ = pass;
  const Pass* const outer = std::exchange(running_pass_, &pass);
  try {
    if (pass.weight > 0 && mean_loss.requires_grad()) mean_loss.backward();
    if (pass_) {  // No pass reached the model. The other ranks must still hear from this one.
      pass_began({});
      pass_ended();
    }
  } catch (...) {
    running_pass_ = outer;
    pass_abandoned();
    throw;
  }
  running_pass_ = outer;
}

// For a pass that this Reducer did not start. A loss has one weight, so the one given to another
// wrapper's backward holds here too.
Reducer::Pass Reducer::pass_from_outside() {
  LOCKSTEP_REQUIRE(!belongs_to_trainer_,
                   "a backward pass reached the model of a Trainer ('{}') outside that Trainer's "
                   "step. Its loss function must not call backward. Between its steps, freeze the "
                   "model with requires_grad_(false) to let another loss pass through.",
                   parameters_.front().name);
  LOCKSTEP_REQUIRE(running_pass_ == nullptr || !running_pass_->for_trainer,
                   "a Trainer's loss reached '{}', which a DistributedDataParallel holds. Make it "
                   "part of the Trainer's model, or freeze it for that step.",
                   parameters_.front().name);
  check_earlier_gradients();
  if (running_pass_ == nullptr) return {.weight = weight_of_plain_pass(), .reduces = true};
  return {.weight = running_pass_->weight, .reduces = syncs && running_pass_->reduces};
}

double Reducer::weight_of_plain_pass() {
  forget_dropped_forwards();
  constexpr const char* kAdvice =
      "Call ddp.backward(mean_loss, weight), where the weight is the number of rows or tokens "
      "that the loss is the mean of.";
  LOCKSTEP_REQUIRE(syncs && weight_ == 0,
                   "loss.backward() cannot know how much each of several micro-batches counts. {}",
                   kAdvice);
  LOCKSTEP_REQUIRE(forwards_.size() == 1,
                   "loss.backward() counts for the rows of one forward pass, but the wrapper has "
                   "seen {} outside NoGrad since the last backward pass. {}",
                   forwards_.size(), kAdvice);
  LOCKSTEP_REQUIRE(forwards_[0].rows.has_value(),
                   "loss.backward() counts for the rows of the forward pass, but that was given no "
                   "tensor or batch to tell them from. {}",
                   kAdvice);
  return static_cast<double>(*forwards_[0].rows);
}

// A weighted sum cannot be added to a finished mean. And zero_grad discards an unfinished sum.
void Reducer::check_earlier_gradients() {
  const auto kept =
      std::find_if(parameters_.begin(), parameters_.end(),
                   [](const Trainable& parameter) { return parameter.node->has_grad; });
  if (kept == parameters_.end()) {
    if (holds_gradients_) weight_ = 0;
    holds_mean_ = false;
  }
  LOCKSTEP_REQUIRE(!holds_mean_,
                   "'{}' still holds the gradient of the last reduction. Call zero_grad before the "
                   "next backward pass (the model's, if the optimizer does not cover this "
                   "parameter), or accumulate within ddp.no_sync().",
                   kept->name);
}

// ---- Following a pass

float Reducer::pass_began(std::span<Node* const> leaves) {
  if (!pass_) pass_ = pass_from_outside();
  const float seed = choose_seed(leaves);
  weight_ += pass_->weight;
  if (!pass_->reduces) return seed;

  if (!pass_->for_trainer) total().clear_summary();
  launched_ = finished_ = 0;
  for (Bucket& bucket : buckets_) bucket.waiting = bucket.parameters;
  reached_.assign(parameters_.size(), false);
  for (const Node* leaf : leaves) {
    if (leaf->listener == this) reached_[leaf->listener_index] = true;
  }
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (!reached_[i]) seal(i);
  }
  launch_ready_buckets();
  return seed;
}

float Reducer::choose_seed(std::span<Node* const> leaves) {
  // Alone and in one pass, the mean is already what backward gives.
  pass_->is_mean = ranks_ == 1 && weight_ == 0 && pass_->reduces && !pass_->for_trainer;
  if (pass_->is_mean) return 1;
  const auto weight = static_cast<float>(pass_->weight);
  if (std::all_of(leaves.begin(), leaves.end(),
                  [this](const Node* leaf) { return leaf->listener == this; })) {
    return weight;
  }
  // The pass also reaches an input or another model, whose gradients must not be weighted.
  pass_->late_factor = weight;
  for (const Node* leaf : leaves) {
    if (leaf->listener != this || !leaf->has_grad) continue;
    raw::binary_in_place<kernels::op::Div>(leaf->grad, raw::scalar_like(leaf->grad, weight));
  }
  return 1;
}

void Reducer::leaf_ready(Node& leaf) {
  if (pass_->weight == 0) leaf.has_grad = false;  // A plain pass over no rows.
  if (pass_->late_factor != 1 && leaf.has_grad) {
    raw::binary_in_place<kernels::op::Mul>(leaf.grad,
                                           raw::scalar_like(leaf.grad, pass_->late_factor));
  }
  if (!pass_->reduces) return;
  seal(leaf.listener_index);
  launch_ready_buckets();
}

void Reducer::seal(size_t parameter) {
  total().seal(parameter, *parameters_[parameter].node);
  --buckets_[bucket_of_[parameter]].waiting;
}

void Reducer::launch_ready_buckets() {
  for (; launched_ < buckets_.size() && buckets_[launched_].waiting == 0; ++launched_) {
    Bucket& bucket = buckets_[launched_];
    // Before the sum, so that a NaN can be traced to its rank, and while the values are in cache.
    if (pass_->for_trainer) {
      own_check().add_squares(bucket.values.data<float>(), bucket.gradient_count);
    }
    if (launched_ + 1 == buckets_.size()) {
      total().finish(parameters_, weight_);
      own_check().apply<kernels::op::Add>(total()[GradientBuffer::kLoss]);
      add_vote();
    }
    if (ranks_ == 1) continue;
    spans_[launched_].emplace(
        activity::Event{.kind = activity::Event::Kind::bucket,
                        .name = "bucket",
                        .index = static_cast<int64_t>(launched_),
                        .bytes = static_cast<int64_t>(bucket.values.nbytes())});
    bucket.work = group_.all_reduce_async(bucket.values);
  }
}

void Reducer::between_ops() {
  if (ranks_ == 1 || !pass_->reduces) return;
  if (device_ != Device::cpu) return group_.progress();  // The stream's wait comes at the end.
  while (finished_ < launched_ && buckets_[finished_].work.test()) spans_[finished_++].reset();
}

void Reducer::wait_for_buckets() {
  if (ranks_ == 1 || finished_ == launched_) return;
  const activity::PhaseScope phase(activity::Phase::waiting);
  for (; finished_ < launched_; ++finished_) {
    buckets_[finished_].work.wait();
    spans_[finished_].reset();
  }
}

void Reducer::pass_ended() {
  const Pass pass = *pass_;
  pass_.reset();
  forwards_.clear();
  holds_gradients_ = gradients_held() > 0;
  if (!pass.reduces) return;
  weight_ = 0;
  wait_for_buckets();
  total().publish(parameters_);
  holds_mean_ = true;
  if (pass.for_trainer) return;
  if (!pass.is_mean) divide_by_weight();
  activity::step.store(++reductions_, std::memory_order_relaxed);
}

// With no weight at all the gradients are zeros, and stay so.
void Reducer::divide_by_weight() const {
  const Tensor divisor = full({}, std::numeric_limits<float>::min(), DType::f32, device_);
  Scalar(divisor).apply<kernels::op::Max>(total()[GradientBuffer::kWeight]);
  raw::binary_in_place<kernels::op::Div>(total().gradients(), divisor);
}

void Reducer::pass_abandoned() noexcept {
  try {
    wait_for_buckets();  // They are still being written to.
  } catch (const std::exception&) {
    // The group has failed, and says so again at its next call.
    for (auto& span : spans_) span.reset();
    finished_ = launched_;
  }
  pass_.reset();
  forwards_.clear();
  forget_gradients();
}

}  // namespace lockstep::dist::detail
