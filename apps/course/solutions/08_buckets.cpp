// 8. Buckets that overlap. The task is in 08_buckets.md.

#include "checks/exercises.h"

namespace course {

// Each of `count` calls to next_gradient runs backward a little further, and returns one gradient.
// Afterwards, each of those tensors holds its sum over all ranks.
void sum_in_buckets(Ranks& ranks, int count, const std::function<Tensor()>& next_gradient,
                    int64_t capacity) {
  // BEGIN SOLUTION
  struct Bucket {
    std::vector<Tensor> gradients;  // Flat views.
    Tensor packed;
    Pending pending;
  };
  std::vector<Bucket> sent;
  std::vector<Tensor> filling;
  int64_t filled = 0;
  for (int i = 0; i < count; ++i) {
    filling.push_back(next_gradient().flatten());
    filled += filling.back().numel();
    if (filled < capacity && i + 1 < count) continue;
    const Tensor packed = cat(filling);
    sent.push_back({filling, packed, ranks.all_reduce_async(packed)});
    filling.clear();
    filled = 0;
  }
  for (const Bucket& bucket : sent) {
    bucket.pending.wait();
    int64_t offset = 0;
    for (const Tensor& gradient : bucket.gradients) {
      gradient.copy_(bucket.packed.slice(0, offset, offset + gradient.numel()));
      offset += gradient.numel();
    }
  }
  // END SOLUTION
}

}  // namespace course
