// 4. Broadcast. The task is in 04_broadcast.md.

#include "checks/exercises.h"

namespace course {

// Afterwards, every rank's `data` holds what the root's did.
void tree_broadcast(Ranks& ranks, const Tensor& data, int root) {
  // BEGIN SOLUTION
  const int size = ranks.size(), place = (ranks.rank() - root + size) % size;
  const auto rank_at = [&](int other) { return (other + root) % size; };
  for (int have = 1; have < size; have *= 2) {
    if (place < have && place + have < size) ranks.send(data, rank_at(place + have));
    if (place >= have && place < 2 * have) ranks.recv(data, rank_at(place - have));
  }
  // END SOLUTION
}

}  // namespace course
