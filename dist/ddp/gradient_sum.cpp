#include "lockstep/dist/ddp/gradient_sum.h"

#include <algorithm>
#include <cmath>

namespace lockstep::dist::detail {

GradientSum::GradientSum(const nn::Module& model, const ProcessGroup& group)
    : group_(group),
      rank_(group.rank()),
      ranks_(group.world_size()),
      device_(group.device()),
      all_parameters_(model.named_parameters()),
      vote_(zeros({}, DType::f32, device_)) {}

GradientSum::~GradientSum() { release_parameters(); }

void GradientSum::release_parameters() {
  for (const Trainable& parameter : parameters_) {
    parameter.node->listener = nullptr;
    parameter.node->used = {};
  }
}

void GradientSum::set_vote(float vote) {
  if (vote != host_vote_) Scalar(vote_).fill(vote);
  host_vote_ = vote;
}

bool GradientSum::is_all_frozen() const {
  return std::none_of(all_parameters_.begin(), all_parameters_.end(),
                      [](const auto& entry) { return entry.second.requires_grad(); });
}

bool GradientSum::follow_frozen_parameters() {
  size_t matched = 0;
  bool same = total_.has_value();
  for (const auto& [name, value] : all_parameters_) {
    const Node* node = lockstep::detail::node_of(value);
    if (node == nullptr) continue;
    same = same && matched < parameters_.size() && parameters_[matched].node == node;
    ++matched;
  }
  if (same && matched == parameters_.size()) return false;
  LOCKSTEP_REQUIRE(matched > 0,
                   "there is nothing to train: none of the model's {} parameters requires a "
                   "gradient",
                   all_parameters_.size());

  release_parameters();
  for (const Trainable& parameter : parameters_) parameter.node->has_grad = false;
  parameters_.clear();
  for (const auto& [name, value] : all_parameters_) {
    if (Node* node = lockstep::detail::node_of(value)) parameters_.push_back({name, value, node});
  }
  total_.emplace(parameters_, ranks_, device_);
  total_->attach(parameters_);
  return true;
}

void GradientSum::check(const Tensor& mean_loss, double weight) const {
  LOCKSTEP_REQUIRE(weight >= 0 && std::isfinite(static_cast<float>(weight)),
                   "a loss's weight counts what it is the mean of, such as rows, but it is {}",
                   weight);
  if (weight == 0) return;
  LOCKSTEP_REQUIRE(mean_loss.defined(), "the loss is undefined, but its weight is {}, not 0",
                   weight);
  LOCKSTEP_REQUIRE(
      mean_loss.numel() == 1 && mean_loss.dtype() == DType::f32 && mean_loss.device() == device_,
      "a loss must be one f32 on {}, but it is {} on {}", to_string(device_),
      raw::describe(mean_loss), to_string(mean_loss.device()));
}

}  // namespace lockstep::dist::detail
