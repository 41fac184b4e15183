#pragma once

#include "lockstep/kernels/cpu/vector/simd.h"

namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {

// to[j][i] = from[i][j], for `rows` rows of `columns`. The rows of `to` are written in whole
// vectors, padded with zeros.
void transpose_padded(const float* from, int64_t from_step, int64_t rows, int64_t columns,
                      float* to, int64_t to_step);

// The way back: the rows of `from` are read in whole vectors, and `to` gets no padding.
void transpose_unpadded(const float* from, int64_t from_step, int64_t rows, int64_t columns,
                        Output to, int64_t to_step);

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
