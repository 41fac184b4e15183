#include "lockstep/dist/ddp/gradient_buffer.h"

#include <bit>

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

GradientBuffer::GradientBuffer(const std::vector<Trainable>& parameters, int ranks, Device device)
    : scratch_(empty({}, DType::f32, device)), ends_(parameters.size()) {
  int64_t flags_begin = 0;
  for (size_t i = parameters.size(); i-- > 0;) {
    flags_begin += padded_to(parameters[i].value.numel(), kFloatsPerCacheLine);
    ends_[i] = flags_begin;
  }
  const int64_t flags_end = flags_begin + static_cast<int64_t>(parameters.size());
  summary_begin_ = padded_to(flags_end + kVotes, ranks * kFloatsPerCacheLine) - kVotes;

  whole_ = zeros({position_of(kChecks) + ranks}, DType::f32, device);
  gradients_ = slice(0, flags_begin);
  summary_ = slice(summary_begin_, size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Shape& shape = parameters[i].value.shape();
    const int64_t begin = i + 1 < parameters.size() ? ends_[i + 1] : 0;
    slices_.push_back(raw::view(whole_, shape, raw::contiguous_strides(shape), begin));
    used_.push_back(raw::view(whole_, {}, {}, flags_begin + static_cast<int64_t>(i)));
  }
}

void GradientBuffer::attach(const std::vector<Trainable>& parameters) const {
  for (size_t i = 0; i < parameters.size(); ++i) {
    Node& node = *parameters[i].node;
    node.grad = slices_[i];
    node.used = used_[i];
    node.has_grad = false;
  }
}

void GradientBuffer::clear_summary() const { (*this)[0].fill(0, summary_.numel()); }

void GradientBuffer::add_loss(const Tensor& mean_loss, double weight) const {
  const Scalar product(scratch_);
  product.fill(static_cast<float>(weight));
  product.apply<kernels::op::Mul>(Scalar(mean_loss));
  (*this)[kLoss].apply<kernels::op::Add>(product);
}

void GradientBuffer::seal(size_t parameter, const Node& node) const {
  if (!node.has_grad) raw::fill(slices_[parameter], 0);
}

void GradientBuffer::finish(const std::vector<Trainable>& parameters, double weight) const {
  Scalar(used_.front()).fill(1, static_cast<int64_t>(parameters.size()));
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (!parameters[i].node->has_grad) Scalar(used_[i]).fill(0);
  }
  (*this)[kWeight].fill(static_cast<float>(weight));
}

// On a GPU the host does not wait to see the flags: the optimizer reads them there.
void GradientBuffer::publish(const std::vector<Trainable>& parameters) const {
  const bool flags_in_reach = whole_.device() == Device::cpu;
  for (size_t i = 0; i < parameters.size(); ++i) {
    parameters[i].node->has_grad = !flags_in_reach || *used_[i].data<float>() != 0;
  }
}

}  // namespace lockstep::dist::detail
