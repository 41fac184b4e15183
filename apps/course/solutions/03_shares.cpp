// 3. Sharing out a batch. The task is in 03_shares.md.

#include "checks/exercises.h"

namespace course {

// The rows of a batch that fall to `rank`, which is one of `size` ranks.
Share share_of(int64_t rows, int rank, int size) {
  // BEGIN SOLUTION
  const int64_t each = rows / size, extra = rows % size;
  const int64_t begin = rank * each + std::min<int64_t>(rank, extra);
  return {begin, begin + each + (rank < extra ? 1 : 0)};
  // END SOLUTION
}

}  // namespace course
