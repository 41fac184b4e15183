#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace lockstep::dist::detail {

// The order in which exact mode adds up `leaves` gradients: a binary tree whose nodes cover the
// leaves [k * 2^n, (k + 1) * 2^n), cut off at the last leaf. A node with one child is that child.
//
// Subtrees are pushed from left to right, and siblings are merged as soon as both are there. What
// remains is the fewest subtrees that cover the pushed leaves: at most 2 log2 of their number.
class SumTree {
 public:
  struct Subtree {
    int64_t begin, end;
  };

  static int64_t leaves_in(int64_t rows, int64_t micro_batch) {
    return (rows + micro_batch - 1) / micro_batch;
  }

  explicit SumTree(int64_t leaves) : leaves_(leaves) {}
  const std::vector<Subtree>& subtrees() const { return stack_; }

  // Calls merge(i) for each time that subtree i + 1 is to be added into subtree i.
  template <class Merge>
  void push(Subtree subtree, Merge merge) {
    while (!stack_.empty() && are_siblings(stack_.back(), subtree)) {
      subtree.begin = stack_.back().begin;
      stack_.pop_back();
      merge(stack_.size());
    }
    stack_.push_back(subtree);
  }

 private:
  bool are_siblings(Subtree left, Subtree right) const {
    const int64_t parent_size = 2 * (left.end - left.begin);
    return left.begin % parent_size == 0 &&
           right.end == std::min(left.begin + parent_size, leaves_);
  }

  int64_t leaves_;
  std::vector<Subtree> stack_;
};

}  // namespace lockstep::dist::detail
