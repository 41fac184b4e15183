// Sums gradients so that the bits do not depend on the number of ranks.
//
// The global batch is cut into micro-batches of a fixed size, the leaves of a SumTree, and each
// rank takes a run of them. It computes every leaf into a buffer of its own, since a kernel that
// accumulates rounds differently, and adds up the whole subtrees within its run. Rank r then gets
// slice r of every rank's subtrees, finishes the tree for that slice, and hands the result round.
// The back end only moves bytes.
#include "lockstep/dist/trainer/gradient_sum.h"
#include "lockstep/dist/trainer/sum_tree.h"
#include "lockstep/kernels/detail/activity.h"

namespace lockstep::dist::detail {
namespace {

int64_t micro_batches_in(int64_t rows, int64_t micro_batch) {
  return (rows + micro_batch - 1) / micro_batch;
}

void add_into(const Tensor& sum, const Tensor& term) {
  raw::binary_in_place<kernels::op::Add>(sum, term);
}

class ExactSum final : public GradientSum {
 public:
  ExactSum(const Replicated& shared, const ProcessGroup& group, const nn::Shard& shard)
      : group_(group), shard_(shard), total_(shared, group) {}
  GradientBuffer& total() override { return total_; }
  void sum(std::span<const nn::Batch> share, const LossFunction& forward) override;

 private:
  const GradientBuffer& buffer(size_t i);
  Tensor summed_part(size_t i);
  void compute_leaf(const GradientBuffer& leaf, const Loss& loss);
  SumTree subtrees_of(int rank, int64_t global_rows) const;
  void finish_across_ranks(int64_t global_rows);

  const ProcessGroup group_;
  const int rank_ = group_.rank(), ranks_ = group_.world_size();
  const nn::Shard& shard_;
  const int64_t micro_batch_ = shard_.micro_batch;
  GradientBuffer total_;
  std::vector<std::unique_ptr<GradientBuffer>> spares_;
};

// The buffer of this rank's i-th subtree. The first is the total.
const GradientBuffer& ExactSum::buffer(size_t i) {
  while (spares_.size() < i) spares_.push_back(total_.spare());
  return i == 0 ? total_ : *spares_[i - 1];
}

Tensor ExactSum::summed_part(size_t i) {
  return buffer(i).slice(0, total_.position_of(GradientBuffer::kVotes));
}

void ExactSum::sum(std::span<const nn::Batch> share, const LossFunction& forward) {
  if (total_.follow_frozen_parameters()) spares_.clear();
  const int64_t global_rows = share.front().global_rows;
  SumTree tree(micro_batches_in(global_rows, micro_batch_));
  total_.clear_summary();
  for (const nn::Batch& batch : share) {
    if (batch.rows == 0) continue;
    LOCKSTEP_REQUIRE(
        batch.first_row % micro_batch_ == 0 &&
            batch.rows == std::min(micro_batch_, global_rows - batch.first_row),
        "exact mode needs micro-batches of {} rows, but got {} from row {} of {}. Take "
        "them from the Trainer's loader, and leave its shard as it is.",
        micro_batch_, batch.rows, batch.first_row, global_rows);
    const GradientBuffer& target = buffer(tree.subtrees().size());
    target.attach();  // A backward pass within `forward` must not reach earlier leaves.
    const Loss loss = forward(batch);
    const activity::PhaseScope phase(activity::Phase::backward);  // The tree's sums belong to it.
    compute_leaf(target, loss);
    const int64_t leaf = batch.first_row / micro_batch_;
    tree.push({leaf, leaf + 1}, [&](size_t i) { add_into(summed_part(i), summed_part(i + 1)); });
  }

  total_.add_vote();
  if (ranks_ > 1) {
    const auto [first, rows] = shard_.share_of(global_rows);
    LOCKSTEP_REQUIRE(
        share.front().first_row == first &&
            share.back().first_row + share.back().rows == first + rows,
        "exact mode needs this rank's {} rows from row {}, but got rows {} to {}. Take them from "
        "the Trainer's loader, and keep none across a call to train.",
        rows, first, share.front().first_row, share.back().first_row + share.back().rows);
    const activity::PhaseScope phase(activity::Phase::backward);
    for (size_t i = 0; i < tree.subtrees().size(); ++i) {
      total_.own_check().add_squares(buffer(i).gradients().data<float>(),
                                     total_.gradients().numel());
      total_.own_check().apply<kernels::op::Add>(buffer(i)[GradientBuffer::kLoss]);
    }
    finish_across_ranks(global_rows);
  }
  total_.attach();
  total_.publish();
}

// A skipped micro-batch is a leaf of zeros, on whichever rank it falls.
void ExactSum::compute_leaf(const GradientBuffer& leaf, const Loss& loss) {
  leaf.check_loss(loss.mean, loss.weight);
  leaf.attach();
  leaf.clear_summary();
  if (loss.weight > 0) {
    leaf.add_loss(loss.mean, loss.weight);
    if (loss.mean.requires_grad()) {
      loss.mean.backward(full(loss.mean.shape(), loss.weight, DType::f32, group_.device()));
    }
  }
  for (size_t i = 0; i < leaf.parameters().size(); ++i) leaf.seal(i);
  leaf.finish(loss.weight);
}

SumTree ExactSum::subtrees_of(int rank, int64_t global_rows) const {
  nn::Shard theirs = shard_;
  theirs.index = rank;
  const auto [first, rows] = theirs.share_of(global_rows);
  SumTree tree(micro_batches_in(global_rows, micro_batch_));
  for (int64_t row = first; row < first + rows; row += micro_batch_) {
    tree.push({row / micro_batch_, row / micro_batch_ + 1}, [](size_t) {});
  }
  return tree;
}

void ExactSum::finish_across_ranks(int64_t global_rows) {
  const int64_t length = total_.position_of(GradientBuffer::kVotes) / ranks_;
  const auto slice = [&](size_t i, int owner) {
    return buffer(i).slice(owner * length, (owner + 1) * length);
  };

  // This rank's slice of every subtree, from left to right.
  std::vector<std::pair<SumTree::Subtree, Tensor>> terms;
  std::vector<Message> sends, receives;
  for (int rank = 0; rank < ranks_; ++rank) {
    const SumTree theirs = subtrees_of(rank, global_rows);
    for (size_t i = 0; i < theirs.subtrees().size(); ++i) {
      const bool is_own = rank == rank_;
      terms.emplace_back(theirs.subtrees()[i],
                         is_own ? slice(i, rank_) : empty({length}, DType::f32, group_.device()));
      if (!is_own) receives.push_back({rank, terms.back().second});
      for (int owner = 0; is_own && owner < ranks_; ++owner) {
        if (owner != rank_) sends.push_back({owner, slice(i, owner)});
      }
    }
  }

  const activity::PhaseScope phase(activity::Phase::waiting);
  // Votes and checks belong to ranks, not to leaves, and a rank with no leaf has them too.
  group_.all_reduce(total_.slice(length * ranks_, total_.size()));
  group_.exchange(sends, receives);

  SumTree tree(micro_batches_in(global_rows, micro_batch_));
  std::vector<Tensor> sums;
  for (const auto& [subtree, values] : terms) {
    sums.push_back(values);
    tree.push(subtree, [&](size_t i) {
      const activity::Span span(
          {.kind = activity::Event::Kind::combine, .name = "add", .additions = length});
      add_into(sums[i], sums[i + 1]);
      sums.pop_back();
    });
  }
  const Tensor own = slice(0, rank_);
  if (sums.front().raw_data() != own.raw_data()) raw::copy(own, sums.front());
  group_.all_gather(summed_part(0), own);
}

}  // namespace

std::unique_ptr<GradientSum> make_exact_sum(const Replicated& shared, const ProcessGroup& group,
                                            const nn::Shard& shard) {
  return std::make_unique<ExactSum>(shared, group, shard);
}

}  // namespace lockstep::dist::detail
