// 5. The ring. The task is in 05_ring.md.

#include "checks/exercises.h"

namespace course {

// Afterwards, every rank's `data` holds the sum of all ranks'.
void ring_all_reduce(Ranks& ranks, const Tensor& data) {
  // BEGIN SOLUTION
  const int size = ranks.size();
  const auto behind = [&](int distance) { return (ranks.rank() + 2 * size - distance) % size; };
  const auto chunk = [&](int index) {
    const auto [begin, end] = share_of(data.numel(), index, size);
    return data.slice(0, begin, end);
  };
  for (int hop = 0; hop < 2 * (size - 1); ++hop) {
    const Tensor outgoing = chunk(behind(hop)), own = chunk(behind(hop + 1));
    const Tensor arrived = empty_like(own);
    ranks.exchange(outgoing, behind(-1), arrived, behind(1));
    hop < size - 1 ? own.add_(arrived) : own.copy_(arrived);
  }
  // END SOLUTION
}

}  // namespace course
