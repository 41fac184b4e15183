#pragma once

#include <cmath>

#include "lockstep/kernels/detail/check.h"
#include "lockstep/tensor/random.h"

// What the constructors of layers share: checks of their sizes, and PyTorch's starting values.
namespace lockstep::nn::detail {

inline int64_t positive(const char* layer, const char* what, int64_t value) {
  LOCKSTEP_REQUIRE(value > 0, "{}: {} must be positive, but is {}", layer, what, value);
  return value;
}

inline int64_t divided(const char* layer, const char* what, int64_t value, const char* parts,
                       int64_t count) {
  LOCKSTEP_REQUIRE(positive(layer, what, value) % positive(layer, parts, count) == 0,
                   "{}: {} ({}) must be a multiple of {} ({})", layer, what, value, parts, count);
  return value / count;
}

inline Tensor uniform_within(double bound, const Shape& shape) {
  return rand(shape).sub_(full({}, 0.5)).mul_(2 * bound);
}

inline Tensor uniform_for_fan_in(int64_t fan_in, const Shape& shape) {
  return uniform_within(1 / std::sqrt(static_cast<double>(fan_in)), shape);
}

// All of a weight but its first dimension is the fan-in.
inline Tensor starting_weight(const Shape& shape) {
  return uniform_for_fan_in(shape.numel() / shape[0], shape);
}

inline Tensor starting_bias(const Tensor& weight, int64_t outputs) {
  return uniform_for_fan_in(weight.numel() / weight.size(0), {outputs});
}

}  // namespace lockstep::nn::detail
