#pragma once

#include <deque>

#include "lockstep/dist/ddp/gradient_sum.h"
#include "lockstep/dist/trainer/sum_tree.h"

namespace lockstep::dist::detail {

// Sums gradients so that the bits do not depend on the number of ranks.
//
// The global batch is cut into micro-batches of a fixed size, the leaves of a SumTree, and each
// rank takes a run of them. It computes every leaf into a buffer of its own, since a kernel that
// accumulates rounds differently, and adds up the whole subtrees within its run. Rank r then gets
// slice r of every rank's subtrees, finishes the tree for that slice, and hands the result round.
// The back end only moves bytes.
class ExactSum final : public GradientSum {
 public:
  ExactSum(const nn::Module& model, const ProcessGroup& group, int64_t micro_batch);
  void sum(std::span<const nn::Batch> share, const LossFunction& forward) override;

 private:
  // The buffer of this rank's i-th subtree. The first is total().
  const GradientBuffer& buffer(size_t i);
  Tensor summed_part(size_t i);
  void compute_leaf(const GradientBuffer& leaf, const Loss& loss);
  SumTree subtrees_of(int rank, int64_t global_rows) const;
  void finish_across_ranks(int64_t global_rows);

  int64_t micro_batch_;
  std::deque<GradientBuffer> spares_;
};

}  // namespace lockstep::dist::detail
