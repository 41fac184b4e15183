#pragma once

#include <deque>

#include "lockstep/dist/process_group.h"
#include "lockstep/dist/trainer/sum_tree.h"
#include "lockstep/nn/data/loader.h"

namespace lockstep::dist::detail {

// Finishes one step's SumTree across the ranks, a bucket at a time. Rank r gets slice r of every
// rank's subtrees, adds them in the tree's order, and hands the result round. The back end only
// moves bytes, and no bit depends on where the buckets are cut.
class ExactExchange {
 public:
  ExactExchange(const ProcessGroup& group, nn::Shard shard, int64_t global_rows);
  // Waits for what is under way, since that still writes to the buckets.
  ~ExactExchange();

  // `subtrees` has one bucket of each of this rank's subtrees, of a length that the ranks divide.
  // The sum goes to the first, which a rank without any gives too.
  void begin(std::span<const Tensor> subtrees);
  void finish();

 private:
  struct Bucket {
    Tensor whole, own;
    std::vector<Tensor> terms;  // This rank's slice of every subtree, from left to right.
    Work work;
  };
  void add_up_next();

  const ProcessGroup& group_;
  const int64_t leaves_;
  std::vector<std::pair<int, SumTree::Subtree>> subtrees_;  // With the rank of each.
  std::deque<Bucket> buckets_;
  size_t added_ = 0;
};

}  // namespace lockstep::dist::detail
