#pragma once

#include "lockstep/kernels/dtype.h"

namespace lockstep::detail {

// All that Autocast sets on this thread, in one value, so that `recompute` can restore it.
struct AutocastState {
  DType operands = DType::f32, activations = DType::f32;
};
inline thread_local AutocastState autocast;

}  // namespace lockstep::detail
