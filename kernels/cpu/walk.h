#pragma once

#include "lockstep/kernels/cpu/threads.h"
#include "lockstep/kernels/detail/table.h"

namespace lockstep::kernels::cpu {

// A stretch along a walk's innermost dimension.
template <int N>
struct Run {
  int64_t length;
  int64_t start[N], stride[N];
  LOCKSTEP_INLINE int64_t at(int operand, int64_t i) const {
    return start[operand] + i * stride[operand];
  }
};

// Calls body(run) until the walk is covered, in parallel.
template <int N, class Body>
void for_each_run(const Walk<N>& walk, const Body& body) {
  const int last = walk.dims - 1;
  parallel_for(walk.count, 1, [&](int64_t begin, int64_t end) {
    Run<N> run{};
    int64_t index[kMaxDims];
    int64_t rest = begin;
    for (int dim = last; dim >= 0; --dim) {
      index[dim] = rest == 0 ? 0 : rest % walk.size[dim];
      if (rest != 0) rest /= walk.size[dim];
    }
    for (; begin < end; begin += run.length) {
      const int64_t left_in_row = walk.size[last] - index[last];
      run.length = left_in_row < end - begin ? left_in_row : end - begin;
      for (int i = 0; i < N; ++i) {
        run.stride[i] = walk.stride[i][last];
        run.start[i] = 0;
        for (int dim = 0; dim <= last; ++dim) run.start[i] += index[dim] * walk.stride[i][dim];
      }
      body(run);
      index[last] = 0;
      for (int dim = last - 1; dim >= 0 && ++index[dim] == walk.size[dim]; --dim) index[dim] = 0;
    }
  });
}

}  // namespace lockstep::kernels::cpu
