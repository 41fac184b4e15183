// Sums gradients so that the bits do not depend on the number of ranks.
//
// The global batch is cut into micro-batches of a fixed size, the leaves of a SumTree, and each
// rank takes a run of them. It computes every leaf into a buffer of its own, since a kernel that
// accumulates rounds differently, and adds up the whole subtrees within its run. On the CPU it adds
// each bucket as soon as backward has filled it, while that is in the cache, and from the last leaf
// sends it on to the ExactExchange.
#include <algorithm>
#include <optional>

#include "lockstep/dist/ddp/buckets.h"
#include "lockstep/dist/trainer/exact_exchange.h"
#include "lockstep/dist/trainer/gradient_sum.h"
#include "lockstep/kernels/detail/activity.h"

namespace lockstep::dist::detail {
namespace {

class ExactSum final : public GradientSum, private lockstep::detail::PassListener {
 public:
  ExactSum(const Replicated& shared, const ProcessGroup& group, const nn::Shard& shard)
      : group_(group), shard_(shard), total_(shared, group) {}
  GradientBuffer& total() override { return total_; }
  void sum(std::span<const nn::Batch> share, const LossFunction& forward) override;

 private:
  const GradientBuffer& buffer(size_t i);
  void require_own_rows(std::span<const nn::Batch> share) const;
  void compute_leaf(const Loss& loss);
  void listen(PassListener* listener);
  void pass_on(int64_t end);

  float pass_began(std::span<Node* const> leaves) override;
  void leaf_ready(Node& leaf) override;
  void between_ops() override {
    if (exchange_) group_.progress();
  }
  void pass_ended() override {}
  void pass_abandoned() noexcept override {}

  const ProcessGroup group_;
  const int ranks_ = group_.world_size();
  const nn::Shard& shard_;
  const int64_t micro_batch_ = shard_.micro_batch;
  GradientBuffer total_;
  std::vector<std::unique_ptr<GradientBuffer>> spares_;

  // Of the leaf under way: its buffer, and how many subtrees remain once it has been added.
  size_t leaf_ = 0, subtrees_ = 0;
  std::vector<char> is_ready_;  // By parameter.
  size_t unsealed_ = 0;         // The parameters from here on, first in the buffer, are sealed.
  int64_t passed_on_ = 0;
  std::optional<ExactExchange> exchange_;  // During the last leaf.
};

// The buffer of this rank's i-th subtree. The first is the total.
const GradientBuffer& ExactSum::buffer(size_t i) {
  while (spares_.size() < i) spares_.push_back(total_.spare());
  return i == 0 ? total_ : *spares_[i - 1];
}

void ExactSum::require_own_rows(std::span<const nn::Batch> share) const {
  const int64_t global_rows = share.front().global_rows;
  for (const nn::Batch& batch : share) {
    LOCKSTEP_REQUIRE(
        batch.rows == 0 || (batch.first_row % micro_batch_ == 0 &&
                            batch.rows == std::min(micro_batch_, global_rows - batch.first_row)),
        "exact mode needs micro-batches of {} rows, but got {} from row {} of {}. Take "
        "them from the Trainer's loader, and leave its shard as it is.",
        micro_batch_, batch.rows, batch.first_row, global_rows);
  }
  if (ranks_ == 1) return;
  const auto [first, rows] = shard_.share_of(global_rows);
  LOCKSTEP_REQUIRE(
      share.front().first_row == first &&
          share.back().first_row + share.back().rows == first + rows,
      "exact mode needs this rank's {} rows from row {}, but got rows {} to {}. Take them from "
      "the Trainer's loader, and keep none across a call to train.",
      rows, first, share.front().first_row, share.back().first_row + share.back().rows);
}

void ExactSum::sum(std::span<const nn::Batch> share, const LossFunction& forward) try {
  if (total_.follow_frozen_parameters()) spares_.clear();
  require_own_rows(share);
  const int64_t global_rows = share.front().global_rows;
  SumTree tree(SumTree::leaves_in(global_rows, micro_batch_));
  total_.clear_summary();
  for (const nn::Batch& batch : share) {
    leaf_ = batch.rows > 0 ? tree.subtrees().size() : 0;  // Nothing is added without rows.
    buffer(leaf_).attach();  // A backward pass within `forward` must not reach earlier leaves.
    const Loss loss = batch.rows > 0 ? forward(batch) : Loss{};
    const activity::PhaseScope phase(activity::Phase::backward);  // The tree's sums belong to it.
    const int64_t number = batch.first_row / micro_batch_;
    if (batch.rows > 0) tree.push({number, number + 1}, [](size_t) {});
    subtrees_ = tree.subtrees().size();
    passed_on_ = 0;
    if (ranks_ > 1 && &batch == &share.back()) exchange_.emplace(group_, shard_, global_rows);
    if (batch.rows > 0) compute_leaf(loss);
    pass_on(total_.size());
  }
  total_.add_vote();
  if (exchange_) {
    const activity::PhaseScope phase(activity::Phase::waiting);
    // Votes and checks belong to ranks, not to leaves, and a rank with no leaf has them too.
    group_.all_reduce(total_.slice(total_.position_of(GradientBuffer::kVotes), total_.size()));
    exchange_->finish();
    exchange_.reset();
  }
  total_.attach();
  total_.publish();
} catch (...) {
  listen(nullptr);
  exchange_.reset();
  throw;
}

// A skipped micro-batch is a leaf of zeros, on whichever rank it falls.
void ExactSum::compute_leaf(const Loss& loss) {
  const GradientBuffer& leaf = buffer(leaf_);
  leaf.check_loss(loss.mean, loss.weight);
  leaf.attach();
  leaf.clear_summary();
  unsealed_ = leaf.parameters().size();
  if (loss.weight > 0) {
    leaf.add_loss(loss.mean, loss.weight);
    if (group_.device() == Device::cpu) listen(this);
    if (loss.mean.requires_grad())
      loss.mean.backward(full(loss.mean.shape(), loss.weight, DType::f32, group_.device()));
    listen(nullptr);
  }
  while (unsealed_ > 0) leaf.seal(--unsealed_);
  leaf.finish(loss.weight);
}

void ExactSum::listen(PassListener* listener) {
  for (size_t i = 0; i < total_.parameters().size(); ++i) {
    total_.parameters()[i].node->listener = listener;
    total_.parameters()[i].node->listener_index = i;
  }
}

float ExactSum::pass_began(std::span<Node* const> leaves) {
  is_ready_.assign(unsealed_, true);  // Those that the pass does not reach.
  for (const Node* leaf : leaves) {
    if (leaf->listener == this) is_ready_[leaf->listener_index] = false;
  }
  return 1;
}

void ExactSum::leaf_ready(Node& leaf) {
  is_ready_[leaf.listener_index] = true;
  while (unsealed_ > 0 && is_ready_[unsealed_ - 1]) {
    buffer(leaf_).seal(--unsealed_);
    pass_on(total_.end_of(unsealed_));
  }
}

// Adds the leaf's whole buckets before `end` into the tree. All ranks cut them alike.
void ExactSum::pass_on(int64_t end) {
  const int64_t size = total_.position_of(GradientBuffer::kVotes),
                gradients = total_.gradients().numel();
  const int64_t unit = int64_t{16} * ranks_;
  const double floats =
      std::min(bucket_bytes(group_, total_) / sizeof(float), static_cast<double>(size));
  const int64_t bucket =
      group_.device() == Device::cpu ? (static_cast<int64_t>(floats) / unit + 1) * unit : size;
  while (passed_on_ < size) {
    // The last bucket takes what is left over, with the loss and the weight.
    const int64_t begin = passed_on_, stop = begin + 2 * bucket > gradients ? size : begin + bucket;
    if (stop > end) return;
    passed_on_ = stop;
    for (size_t i = leaf_; i >= std::max<size_t>(subtrees_, 1); --i)
      raw::binary_in_place<kernels::op::Add>(buffer(i - 1).slice(begin, stop),
                                             buffer(i).slice(begin, stop));
    if (!exchange_) continue;
    std::vector<Tensor> parts{total_.slice(begin, stop)};
    for (size_t i = 0; i < subtrees_; ++i) {
      if (i > 0) parts.push_back(buffer(i).slice(begin, stop));
      total_.own_check().add_squares(parts[i].data<float>(), std::min(stop, gradients) - begin);
      if (stop == size)
        total_.own_check().apply<kernels::op::Add>(buffer(i)[GradientBuffer::kLoss]);
    }
    exchange_->begin(parts);
  }
}

}  // namespace

std::unique_ptr<GradientSum> make_exact_sum(const Replicated& shared, const ProcessGroup& group,
                                            const nn::Shard& shard) {
  return std::make_unique<ExactSum>(shared, group, shard);
}

}  // namespace lockstep::dist::detail
