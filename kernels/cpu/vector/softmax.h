#pragma once

#include "lockstep/kernels/cpu/vector/simd.h"

namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {

// It may miss a NaN, which then shows in the sum of exponentials.
LOCKSTEP_INLINE float row_max(const float* x, int64_t count) {
  Vec best(-kInfinity);
  each_vector(count, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
    best = fast_max(best, lanes.pad(lanes.get(x + i), -kInfinity));
  });
  return lane_max(best);
}

// The sum of exp(x - shift). The terms go to `out`, unless it is null.
LOCKSTEP_INLINE float sum_of_exps(const float* x, int64_t count, float shift, float* out) {
  return sum_over(count, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
    const Vec term = exp_of(lanes.get(x + i) - Vec(shift));
    if (out != nullptr) lanes.set(out + i, term);
    return term;
  });
}

LOCKSTEP_INLINE void scale_row(float* x, int64_t count, float factor) {
  each_vector(count, [&](int64_t i, auto lanes)
                         LOCKSTEP_LOOP { lanes.set(x + i, lanes.get(x + i) * Vec(factor)); });
}

LOCKSTEP_INLINE float dot(const float* a, const float* b, int64_t count) {
  return sum_over(count, [&](int64_t i, auto lanes)
                             LOCKSTEP_LOOP { return lanes.get(a + i) * lanes.get(b + i); });
}

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
