#include "lockstep/dist/ddp/buckets.h"

#include <algorithm>
#include <utility>

namespace lockstep::dist::detail {

// The last bucket cannot hide behind backward, so on the CPU none is a large part of the whole. A
// GPU's calls cost more: it starts the wire with a small bucket, and then sends large ones.
double bucket_bytes(const ProcessGroup& group, const GradientBuffer& buffer, bool is_first) {
  const double mib = static_cast<double>(buffer.gradients().nbytes()) / (1 << 20);
  const double on_gpu = is_first ? 1 : 25;
  const double usual = group.device() == Device::cpu ? std::clamp(mib / 32, 0.25, 4.0) : on_gpu;
  return group.info().settings.bucket_mb.value_or(usual) * (1 << 20);
}

thread_local const Buckets::Pass* Buckets::running_pass_ = nullptr;

Buckets::Buckets(const Replicated& shared, const ProcessGroup& group)
    : group_(group), total_(shared, group), is_alone_(group.world_size() == 1) {
  cut_buckets();
}

void Buckets::follow_model() {
  if (total_.follow_frozen_parameters()) cut_buckets();
}

void Buckets::cut_buckets() {
  forget_gradients();
  buckets_.clear();
  bucket_of_.resize(total_.parameters().size());
  int64_t begin = 0;
  int members = 0;
  for (size_t i = bucket_of_.size(); i-- > 0;) {
    total_.parameters()[i].node->listener = this;
    total_.parameters()[i].node->listener_index = i;
    bucket_of_[i] = buckets_.size();
    ++members;
    const int64_t end = total_.end_of(i);
    const auto count = static_cast<size_t>(end - begin);
    if (i > 0 &&
        static_cast<double>(count * sizeof(float)) < bucket_bytes(group_, total_, buckets_.empty()))
      continue;
    buckets_.push_back({total_.slice(begin, i > 0 ? end : total_.size()), count, members});
    begin = end;
    members = 0;
  }
  spans_ = std::vector<std::optional<activity::Span>>(buckets_.size());
}

void Buckets::forget_gradients() {
  for (const Trainable& parameter : total_.parameters()) parameter.node->has_grad = false;
  weight_ = 0;
  is_reduced_ = false;
}

ptrdiff_t Buckets::gradients_held() const {
  return std::count_if(total_.parameters().begin(), total_.parameters().end(),
                       [](const Trainable& parameter) { return parameter.node->has_grad; });
}

void Buckets::run_pass(const Tensor& mean_loss, const Pass& pass) {
  pass_ = pass;
  const Pass* const outer = std::exchange(running_pass_, &pass);
  try {
    const Tensor root = Gathers::of_this_thread().root_for(mean_loss, pass.weight);
    if (root.defined() && root.requires_grad()) root.backward();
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

float Buckets::pass_began(std::span<Node* const> leaves) {
  const float seed = pass_->is_unweighted ? 1 : choose_seed(leaves);
  Gathers::of_this_thread().begin_pass(pass_->late_factor);
  if (!is_alone_ && group_.rank() == 0) outside_.find(leaves);
  weight_ += pass_->weight;
  if (!pass_->reduces) return seed;

  launched_ = finished_ = 0;
  for (Bucket& bucket : buckets_) bucket.waiting = bucket.parameters;
  reached_.assign(bucket_of_.size(), false);
  for (const Node* leaf : leaves) {
    if (leaf->listener == this) reached_[leaf->listener_index] = true;
  }
  for (size_t i = 0; i < reached_.size(); ++i) {
    if (!reached_[i]) seal(i);
  }
  launch_ready_buckets();
  return seed;
}

float Buckets::choose_seed(std::span<Node* const> leaves) {
  const auto weight = static_cast<float>(pass_->weight);
  if (weight == 0 && running_pass_ != nullptr) return 1;  // It carries only others' gradients.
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

void Buckets::leaf_ready(Node& leaf) {
  if (pass_->weight == 0 && running_pass_ == nullptr) leaf.has_grad = false;  // It had no rows.
  if (pass_->late_factor != 1 && leaf.has_grad) {
    raw::binary_in_place<kernels::op::Mul>(leaf.grad,
                                           raw::scalar_like(leaf.grad, pass_->late_factor));
  }
  if (!pass_->reduces) return;
  seal(leaf.listener_index);
  launch_ready_buckets();
}

void Buckets::seal(size_t parameter) {
  total_.seal(parameter);
  --buckets_[bucket_of_[parameter]].waiting;
}

void Buckets::launch_ready_buckets() {
  if (Gathers::of_this_thread().hold_buckets()) return;
  for (; launched_ < buckets_.size() && buckets_[launched_].waiting == 0; ++launched_) {
    Bucket& bucket = buckets_[launched_];
    inspect({bucket.values.data<float>(), bucket.gradient_count});
    if (launched_ + 1 == buckets_.size()) {
      total_.finish(weight_);
      total_.own_check().apply<kernels::op::Add>(total_[GradientBuffer::kLoss]);
      total_.add_vote();
    }
    if (is_alone_) continue;
    spans_[launched_].emplace(
        activity::Event{.kind = activity::Event::Kind::bucket,
                        .name = "bucket",
                        .index = static_cast<int64_t>(launched_),
                        .bytes = static_cast<int64_t>(bucket.values.nbytes())});
    bucket.work = group_.all_reduce_async(bucket.values);
  }
}

void Buckets::between_ops() {
  if (is_alone_ || !pass_->reduces) return;
  if (group_.device() != Device::cpu) return group_.progress();  // Its stream waits at the end.
  while (finished_ < launched_ && buckets_[finished_].work.test()) spans_[finished_++].reset();
}

void Buckets::wait_for_buckets() {
  if (is_alone_ || finished_ == launched_) return;
  const activity::PhaseScope phase(activity::Phase::waiting);
  for (; finished_ < launched_; ++finished_) {
    buckets_[finished_].work.wait();
    spans_[finished_].reset();
  }
}

void Buckets::pass_ended() {
  Gathers::of_this_thread().end_pass();
  outside_.mark_gradients();
  if (!std::exchange(pass_, std::nullopt)->reduces) return;
  launch_ready_buckets();
  weight_ = 0;
  wait_for_buckets();
  total_.publish();
  is_reduced_ = true;
}

void Buckets::pass_abandoned() noexcept {
  Gathers::of_this_thread().end_pass();
  try {
    wait_for_buckets();  // They are still being written to.
  } catch (const std::exception&) {
    // The group has failed, and says so again at its next call.
    for (auto& span : spans_) span.reset();
    finished_ = launched_;
  }
  pass_.reset();
  forget_gradients();
}

}  // namespace lockstep::dist::detail
