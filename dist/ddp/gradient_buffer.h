#pragma once

#include <memory>
#include <vector>

#include "lockstep/autograd/detail/node.h"
#include "lockstep/dist/ddp/replicated.h"
#include "lockstep/dist/ddp/statistics.h"
#include "lockstep/tensor/detail/raw.h"
#include "lockstep/tensor/named_tensors.h"

namespace lockstep::dist::detail {

using lockstep::detail::Node;

// One f32 in a device's memory. Its arithmetic is queued on that device, so the host never waits.
class Scalar {
 public:
  Scalar(float* data, Device device) : data_(data), device_(device) {}
  explicit Scalar(const Tensor& tensor) : Scalar(tensor.data<float>(), tensor.device()) {}
  float* data() const { return data_; }

  // Sets this number and the `count - 1` after it.
  void fill(float value, int64_t count = 1) const;
  // this = Op(a, b). `a` may be this.
  template <class Op>
  void set(Scalar a, Scalar b) const {
    kernels::run(device_, &kernels::Table::binary, kernels::BinaryOps::id<Op>,
                 {1, 1, {1}, {{1}, {1}, {1}}}, DType::f32, data_, a.data_, b.data_);
  }
  template <class Op>
  void apply(Scalar other) const {
    set<Op>(*this, other);
  }
  void add_squares(const float* values, int64_t count) const;

 private:
  float* data_;
  Device device_;
};

// A parameter that takes a gradient.
struct Trainable {
  std::string name;
  Tensor value;
  Node* node;
};

// All of a model's gradients in one piece of memory, which the backward kernels write straight
// into, and after them the few numbers that must be summed over the ranks as well:
//
//   gradients, last first | used flags | BatchNorm's sums | padding | weight, loss | votes, checks
//
// Exact mode sums all but the last part; the padding lets it cut that into a slice for each rank.
class GradientBuffer {
 public:
  // Positions in summary(). The checks come last.
  enum Field { kWeight, kLoss, kVotes, kChecks };

  // Holds those of the parameters that are not frozen, until it goes.
  GradientBuffer(const Replicated& shared, const ProcessGroup& group);
  ~GradientBuffer() { release(); }
  // The same layout, in memory of its own.
  std::unique_ptr<GradientBuffer> spare() const;
  GradientBuffer& operator=(const GradientBuffer&) = delete;

  const std::vector<Trainable>& parameters() const { return parameters_; }
  bool is_all_frozen() const;
  // Takes in what was added to the model.
  void follow(const Replicated& shared);
  // Lays itself out afresh, and returns true, if parameters were added, frozen or thawed since.
  bool follow_frozen_parameters();

  // Elements [begin, end) of the buffer.
  Tensor slice(int64_t begin, int64_t end) const { return raw::slice(whole_, 0, begin, end); }
  int64_t size() const { return whole_.numel(); }
  // Where this parameter's gradient ends, with its padding.
  int64_t end_of(size_t parameter) const { return ends_[parameter]; }
  int64_t position_of(Field field) const { return summary_begin_ + field; }

  const Tensor& gradients() const { return gradients_; }
  const Tensor& summary() const { return summary_; }
  Scalar operator[](int field) const { return {summary_.data<float>() + field, device_}; }
  // Not finite if this rank's own loss or gradients were not.
  Scalar own_check() const { return (*this)[kChecks + rank_]; }

  // Makes the parameters' gradients live here.
  void attach() const;
  // Zeroes the summary, for a new sum.
  void clear_summary() const { (*this)[0].fill(0, summary_.numel()); }
  // Throws unless the weight is 0, or is positive and the loss is one f32 on the device.
  void check_loss(const Tensor& mean_loss, double weight) const;
  // Adds weight * mean_loss to the loss.
  void add_loss(const Tensor& mean_loss, double weight) const;
  // What add_vote adds to the votes from now on.
  void set_vote(float vote);
  void add_vote() const { (*this)[kVotes].apply<kernels::op::Add>(Scalar(vote_)); }
  // After its last use: a parameter without a gradient gets zeros.
  void seal(size_t parameter) const;
  // After all are sealed: writes which of them have a gradient, BatchNorm's sums and the weight.
  void finish(double weight) const;
  // After the sum over ranks: gives a gradient to each parameter that any rank used.
  void publish() const;
  // These two are Statistics' drop_strays and apply.
  void drop_stray_statistics() const { statistics_->drop_strays(); }
  void apply_statistics(const Tensor& scale = {}) const { statistics_->apply(sums_, scale); }

 private:
  GradientBuffer(const GradientBuffer&) = default;
  void lay_out();
  void release() const;

  NamedTensors all_parameters_;
  const std::shared_ptr<Statistics> statistics_ = std::make_shared<Statistics>();
  const int rank_, ranks_;
  const Device device_;
  const Tensor scratch_, vote_;  // The vote is on the device, where a recorded step sees it change.
  float host_vote_ = 0;

  std::vector<Trainable> parameters_;
  Tensor whole_, gradients_, sums_, summary_;
  std::vector<Tensor> slices_, used_;
  std::vector<int64_t> ends_;
  int64_t summary_begin_ = 0;
};

}  // namespace lockstep::dist::detail
