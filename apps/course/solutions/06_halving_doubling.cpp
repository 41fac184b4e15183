// 6. Halving and doubling. The task is in 06_halving_doubling.md.

#include "checks/exercises.h"

namespace course {

// All-reduces `piece` among the ranks that differ from this one only in the bit `distance` and the
// bits below it. `distance` is a power of two, or 0 if there is no such rank left.
void halve_then_double(Ranks& ranks, const Tensor& piece, int distance) {
  // BEGIN SOLUTION
  if (distance == 0) return;
  const int partner = ranks.rank() ^ distance;
  const int64_t middle = piece.numel() / 2;
  Tensor kept = piece.slice(0, 0, middle), given = piece.slice(0, middle);
  if (ranks.rank() > partner) std::swap(kept, given);

  const Tensor arrived = empty_like(kept);
  ranks.exchange(given, partner, arrived, partner);
  kept.add_(arrived);
  halve_then_double(ranks, kept, distance / 2);
  ranks.exchange(kept, partner, given, partner);
  // END SOLUTION
}

// Afterwards, every rank's `data` holds the sum of all ranks'.
void halving_doubling_all_reduce(Ranks& ranks, const Tensor& data) {
  // BEGIN SOLUTION
  const int rank = ranks.rank();
  const auto core = static_cast<int>(std::bit_floor(static_cast<unsigned>(ranks.size())));
  if (rank >= core) {
    ranks.send(data, rank - core);
    ranks.recv(data, rank - core);
    return;
  }
  const bool has_extra = rank + core < ranks.size();
  if (has_extra) {
    const Tensor arrived = empty_like(data);
    ranks.recv(arrived, rank + core);
    data.add_(arrived);
  }
  halve_then_double(ranks, data, core / 2);
  if (has_extra) ranks.send(data, rank + core);
  // END SOLUTION
}

}  // namespace course
