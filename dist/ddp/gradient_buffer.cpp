#include "lockstep/dist/ddp/gradient_buffer.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace lockstep::dist::detail {
namespace {

constexpr int64_t kFloatsPerCacheLine = 16;

int64_t padded_to(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

}  // namespace

void Scalar::fill(float value, int64_t count) const {
  if (count == 0) return;
  kernels::run(device_, &kernels::Table::fill, {1, count, {count}, {{1}}}, DType::f32, data_,
               std::bit_cast<uint32_t>(value));
}

void Scalar::add_squares(const float* values, int64_t count) const {
  kernels::run(device_, &kernels::Table::sum_squares, count, values, {data_, true});
}

GradientBuffer::GradientBuffer(const Replicated& shared, const ProcessGroup& group)
    : rank_(group.rank()),
      ranks_(group.world_size()),
      device_(group.device()),
      scratch_(empty({}, DType::f32, device_)),
      vote_(zeros({}, DType::f32, device_)) {
  follow(shared);
  follow_frozen_parameters();
}

void GradientBuffer::follow(const Replicated& shared) {
  all_parameters_ = shared.parameters();
  statistics_->hold(shared.model, shared.group);
}

std::unique_ptr<GradientBuffer> GradientBuffer::spare() const {
  std::unique_ptr<GradientBuffer> spare(new GradientBuffer(*this));
  spare->lay_out();
  return spare;
}

bool GradientBuffer::is_all_frozen() const {
  return std::none_of(all_parameters_.begin(), all_parameters_.end(),
                      [](const auto& entry) { return entry.second.requires_grad(); });
}

bool GradientBuffer::follow_frozen_parameters() {
  size_t matched = 0;
  bool same = sums_.defined() && sums_.numel() == statistics_->size();
  for (const auto& [name, value] : all_parameters_) {
    const Node* node = lockstep::detail::node_of(value);
    if (node == nullptr) continue;
    same = same && matched < parameters_.size() && parameters_[matched].node == node;
    ++matched;
  }
  LOCKSTEP_REQUIRE(matched > 0,
                   "there is nothing to train: none of the model's {} parameters requires a "
                   "gradient",
                   all_parameters_.size());
  if (same && matched == parameters_.size()) return false;

  release();
  for (const Trainable& parameter : parameters_) parameter.node->has_grad = false;
  parameters_.clear();
  for (const auto& [name, value] : all_parameters_) {
    if (Node* node = lockstep::detail::node_of(value)) parameters_.push_back({name, value, node});
  }
  lay_out();
  attach();
  return true;
}

void GradientBuffer::lay_out() {
  const size_t count = parameters_.size();
  ends_.resize(count);
  int64_t flags_begin = 0;
  for (size_t i = count; i-- > 0;) {
    flags_begin += padded_to(parameters_[i].value.numel(), kFloatsPerCacheLine);
    ends_[i] = flags_begin;
  }
  const int64_t flags_end = flags_begin + static_cast<int64_t>(count);
  const int64_t sums_end = flags_end + statistics_->size();
  summary_begin_ = padded_to(sums_end + kVotes, ranks_ * kFloatsPerCacheLine) - kVotes;

  whole_ = zeros({position_of(kChecks) + ranks_}, DType::f32, device_);
  gradients_ = slice(0, flags_begin);
  sums_ = slice(flags_end, sums_end);
  summary_ = slice(summary_begin_, size());
  slices_.resize(count);
  used_.resize(count);
  for (size_t i = 0; i < count; ++i) {
    const Shape& shape = parameters_[i].value.shape();
    const int64_t begin = i + 1 < count ? ends_[i + 1] : 0;
    slices_[i] = raw::view(whole_, shape, raw::contiguous_strides(shape), begin);
    used_[i] = raw::view(whole_, {}, {}, flags_begin + static_cast<int64_t>(i));
  }
}

void GradientBuffer::attach() const {
  for (size_t i = 0; i < parameters_.size(); ++i) {
    Node& node = *parameters_[i].node;
    node.grad = slices_[i];
    node.used = used_[i];
    node.has_grad = false;
  }
}

void GradientBuffer::release() const {
  for (const Trainable& parameter : parameters_) {
    parameter.node->listener = nullptr;
    parameter.node->used = {};
  }
}

void GradientBuffer::check_loss(const Tensor& mean_loss, double weight) const {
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

void GradientBuffer::add_loss(const Tensor& mean_loss, double weight) const {
  const Scalar product(scratch_);
  product.fill(static_cast<float>(weight));
  product.apply<kernels::op::Mul>(Scalar(mean_loss));
  (*this)[kLoss].apply<kernels::op::Add>(product);
}

void GradientBuffer::set_vote(float vote) {
  if (vote != host_vote_) Scalar(vote_).fill(vote);
  host_vote_ = vote;
}

void GradientBuffer::seal(size_t parameter) const {
  if (!parameters_[parameter].node->has_grad) raw::fill(slices_[parameter], 0);
}

void GradientBuffer::finish(double weight) const {
  Scalar(used_.front()).fill(1, std::ssize(parameters_));
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (!parameters_[i].node->has_grad) Scalar(used_[i]).fill(0);
  }
  statistics_->move_to(sums_);
  (*this)[kWeight].fill(static_cast<float>(weight));
}

// On a GPU the host does not wait to see the flags: the optimizer reads them there.
void GradientBuffer::publish() const {
  for (size_t i = 0; i < parameters_.size(); ++i) {
    parameters_[i].node->has_grad = device_ != Device::cpu || *used_[i].data<float>() != 0;
  }
}

}  // namespace lockstep::dist::detail
