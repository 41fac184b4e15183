// 9. A sum whose bits do not depend on the ranks. The task is in 09_exact_sum.md.

#include "checks/exercises.h"

namespace course {

// Every rank calls this with the same `begin` and `end`. On rank owners[begin] it returns the sum
// of the parts from `begin` up to `end`, in the tree's order. On the others, the result is not
// used.
Tensor sum_subtree(Ranks& ranks, const std::vector<Tensor>& parts, const std::vector<int>& owners,
                   size_t begin, size_t end) {
  // BEGIN SOLUTION
  if (end - begin == 1) return parts[begin];
  const size_t middle = begin + std::bit_floor(end - begin - 1);
  const Tensor left = sum_subtree(ranks, parts, owners, begin, middle);
  Tensor right = sum_subtree(ranks, parts, owners, middle, end);
  const int adder = owners[begin], sender = owners[middle];
  if (ranks.rank() != adder) {
    if (ranks.rank() == sender) ranks.send(right, adder);
    return {};
  }
  if (sender != adder) {
    right = empty_like(left);
    ranks.recv(right, sender);
  }
  return left + right;
  // END SOLUTION
}

// parts[i] is defined only on rank owners[i]. Afterwards, every rank's `total` holds their sum.
void exact_sum(Ranks& ranks, const std::vector<Tensor>& parts, const std::vector<int>& owners,
               const Tensor& total) {
  // BEGIN SOLUTION
  const Tensor whole = sum_subtree(ranks, parts, owners, 0, parts.size());
  if (ranks.rank() == owners[0]) total.copy_(whole);
  ranks.broadcast(total, owners[0]);
  // END SOLUTION
}

}  // namespace course
