#pragma once

#include <math.h>

#include "lockstep/kernels/detail/philox.h"
#include "lockstep/kernels/detail/table.h"
#include "lockstep/kernels/portable.h"

// Distributions, written once for both back ends.
namespace lockstep::kernels {

// Box and Muller's transform, of four uniform values. In double, so that math libraries agree once
// it is rounded.
LOCKSTEP_INLINE void make_normal(float* values) {
  for (int j = 0; j < 4; j += 2) {
    const double radius = ::sqrt(-2 * ::log(1.0 - values[j]));
    const double angle = 2 * 3.141592653589793 * values[j + 1];
    double x = radius * ::cos(angle), y = radius * ::sin(angle);
#ifndef __CUDA_ARCH__
    // MinGW's library knows too few digits of pi for a sine or cosine that is nearly zero.
    const bool is_near_axis = ::fabs(x * y) < 1e-5 * radius * radius;
    if (is_near_axis || !rounds_alike(x) || !rounds_alike(y)) {
      const double portable_radius = ::sqrt(-2 * portable::log(1.0 - values[j]));
      x = portable_radius * portable::cos(angle);
      y = portable_radius * portable::sin(angle);
    }
#endif
    values[j] = static_cast<float>(x);
    values[j + 1] = static_cast<float>(y);
  }
}

// Writes up to four elements of a row, from a column that is a multiple of four. `key` is
// derive_key(*noise.key, noise.site).
LOCKSTEP_INLINE void draw_noise(const Noise& noise, uint64_t key, int64_t row, int64_t column,
                                void* out) {
  const int64_t start = row * noise.rows.width + column, left = noise.rows.width - column;
  if (noise.kind == Noise::integer) {
    const auto low = static_cast<uint64_t>(noise.low);
    for (int i = 0; i < 4 && i < left; ++i) {
      const RandomBlock block = philox(key, noise.first_row + row, column + i);
      const uint64_t bits = uint64_t{block.word[0]} << 32 | block.word[1];
      static_cast<int64_t*>(out)[start + i] =
          static_cast<int64_t>(low + bits % (static_cast<uint64_t>(noise.high) - low));
    }
    return;
  }
  const RandomBlock block = philox(key, noise.first_row + row, column / 4);
  float values[4];
  for (int i = 0; i < 4; ++i) values[i] = unit_float(block.word[i]);
  if (noise.kind == Noise::normal) make_normal(values);
  for (int i = 0; i < 4 && i < left; ++i) static_cast<float*>(out)[start + i] = values[i];
}

}  // namespace lockstep::kernels
