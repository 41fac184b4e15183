#include "lockstep/dist/trainer/exact_sum.h"

#include "lockstep/kernels/detail/activity.h"

namespace lockstep::dist::detail {
namespace {

int64_t micro_batches_in(int64_t rows, int64_t micro_batch) {
  return (rows + micro_batch - 1) / micro_batch;
}

void add_into(const Tensor& sum, const Tensor& term) {
  raw::binary_in_place<kernels::op::Add>(sum, term);
}

}  // namespace

ExactSum::ExactSum(const nn::Module& model, const ProcessGroup& group, int64_t micro_batch)
    : GradientSum(model, group), micro_batch_(micro_batch) {
  follow_frozen_parameters();
}

const GradientBuffer& ExactSum::buffer(size_t i) {
  while (spares_.size() < i) spares_.emplace_back(parameters_, ranks_, device_);
  return i == 0 ? total() : spares_[i - 1];
}

Tensor ExactSum::summed_part(size_t i) {
  return buffer(i).slice(0, total().position_of(GradientBuffer::kVotes));
}

void ExactSum::sum(std::span<const nn::Batch> share, const LossFunction& forward) {
  if (follow_frozen_parameters()) spares_.clear();
  const int64_t global_rows = share.front().global_rows;
  SumTree tree(micro_batches_in(global_rows, micro_batch_));
  total().clear_summary();
  for (const nn::Batch& batch : share) {
    if (batch.rows == 0) continue;
    LOCKSTEP_REQUIRE(
        batch.first_row % micro_batch_ == 0 &&
            batch.rows == std::min(micro_batch_, global_rows - batch.first_row),
        "exact mode needs micro-batches of {} rows, but got {} from row {} of {}. Take "
        "them from the Trainer's loader, and leave its shard as it is.",
        micro_batch_, batch.rows, batch.first_row, global_rows);
    const GradientBuffer& target = buffer(tree.subtrees().size());
    target.attach(parameters_);  // A backward pass within `forward` must not reach earlier leaves.
    const Loss loss = forward(batch);
    const activity::PhaseScope phase(activity::Phase::backward);  // The tree's sums belong to it.
    compute_leaf(target, loss);
    const int64_t leaf = batch.first_row / micro_batch_;
    tree.push({leaf, leaf + 1}, [&](size_t i) { add_into(summed_part(i), summed_part(i + 1)); });
  }

  add_vote();
  if (ranks_ > 1) {
    const activity::PhaseScope phase(activity::Phase::backward);
    for (size_t i = 0; i < tree.subtrees().size(); ++i) {
      own_check().add_squares(buffer(i).gradients().data<float>(), total().gradients().numel());
      own_check().apply<kernels::op::Add>(buffer(i)[GradientBuffer::kLoss]);
    }
    finish_across_ranks(global_rows);
  }
  total().attach(parameters_);
  total().publish(parameters_);
}

// A skipped micro-batch is a leaf of zeros, on whichever rank it falls.
void ExactSum::compute_leaf(const GradientBuffer& leaf, const Loss& loss) {
  check(loss.mean, loss.weight);
  leaf.attach(parameters_);
  leaf.clear_summary();
  if (loss.weight > 0) {
    leaf.add_loss(loss.mean, loss.weight);
    if (loss.mean.requires_grad()) {
      loss.mean.backward(full(loss.mean.shape(), loss.weight, DType::f32, device_));
    }
  }
  for (size_t i = 0; i < parameters_.size(); ++i) leaf.seal(i, *parameters_[i].node);
  leaf.finish(parameters_, loss.weight);
}

SumTree ExactSum::subtrees_of(int rank, int64_t global_rows) const {
  const auto [first, rows] = nn::Shard{rank, ranks_, micro_batch_, true}.share_of(global_rows);
  SumTree tree(micro_batches_in(global_rows, micro_batch_));
  for (int64_t row = first; row < first + rows; row += micro_batch_) {
    tree.push({row / micro_batch_, row / micro_batch_ + 1}, [](size_t) {});
  }
  return tree;
}

void ExactSum::finish_across_ranks(int64_t global_rows) {
  const int64_t length = total().position_of(GradientBuffer::kVotes) / ranks_;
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
                         is_own ? slice(i, rank_) : empty({length}, DType::f32, device_));
      if (!is_own) receives.push_back({rank, terms.back().second});
      for (int owner = 0; is_own && owner < ranks_; ++owner) {
        if (owner != rank_) sends.push_back({owner, slice(i, owner)});
      }
    }
  }

  const activity::PhaseScope phase(activity::Phase::waiting);
  // Votes and checks belong to ranks, not to leaves, and a rank with no leaf has them too.
  group_.all_reduce(total().slice(length * ranks_, total().size()));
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

}  // namespace lockstep::dist::detail
