#pragma once

#include "lockstep/autograd/detail/op.h"

// What elementwise losses share.
namespace lockstep::detail {

// Broadcasting here would turn [n, 1] against [n] into a silently wrong loss.
inline void require_pair(const char* name, const Tensor& input, const Tensor& target) {
  LOCKSTEP_REQUIRE(input.shape() == target.shape(),
                   "{}: the input has the shape {} but the target {}. Reshape one to match", name,
                   to_string(input.shape()), to_string(target.shape()));
  require_floats(name, "input", input);
  require_floats(name, "target", target);
  raw::require_same_device(name, input, target);
}

inline Tensor reduced(const Tensor& losses, Reduction reduction) {
  if (reduction == Reduction::none) return losses;
  return reduction == Reduction::sum ? sum(losses) : mean(losses);
}

}  // namespace lockstep::detail
