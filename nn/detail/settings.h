#pragma once

#include <cmath>

#include "lockstep/kernels/detail/check.h"

namespace lockstep::nn::detail {

// An optimizer's setting, as the f32 that its arithmetic uses.
inline float not_negative(const char* name, double value) {
  if (!(value >= 0) || !std::isfinite(static_cast<float>(value))) {
    fail<InputError>("optimizer: {} must be a finite number, 0 or more, but is {}", name, value);
  }
  return static_cast<float>(value);
}

}  // namespace lockstep::nn::detail
