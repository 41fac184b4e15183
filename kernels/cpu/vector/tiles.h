#pragma once

#include "lockstep/kernels/cpu/vector/simd.h"

// The core of every matrix product. A tile of the output, 6 rows by 2 vectors, stays in registers
// while the depth is walked: the left matrix gives one number per row, and the right one, packed
// into panels as wide as the tile, gives two vectors. Each output is one chain of multiply-adds in
// the order of the depth, wherever its tile lies and whichever thread has it.
namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {

constexpr int kTileRows = 6;
constexpr int kPanel = 2 * kLanes;

// A matrix of which one step is 1.
struct Strided {
  const float* data;
  int64_t row_step, column_step;

  LOCKSTEP_INLINE Strided from(int64_t row, int64_t column) const {
    return {data + row * row_step + column * column_step, row_step, column_step};
  }
  LOCKSTEP_INLINE Strided transposed() const { return {data, column_step, row_step}; }
};

// A right-hand matrix as [panel][depth][kPanel], padded with zeros.
struct Panels {
  const float* data;
  int64_t panel_step;
};

struct Destination {
  float* data;
  int64_t row_step;
  bool accumulate;

  LOCKSTEP_INLINE Destination from(int64_t row, int64_t column) const {
    return {data + row * row_step + column, row_step, accumulate};
  }
};

LOCKSTEP_INLINE int64_t packed_size(int64_t depth, int64_t columns) {
  return depth * round_up(columns, kPanel);
}
// Needs packed_size floats of memory.
Panels pack(Strided b, int64_t depth, int64_t columns, float* memory);

// c = a b, on this thread, for a `b` that fits the cache. It may use fewer rows and columns of `b`
// than were packed.
void multiply(int64_t rows, int64_t columns, int64_t depth, Strided a, Panels b, Destination c);

// What is done to the output while it is still in the cache.
struct Epilogue {
  const float* bias = nullptr;
  Activation activation = Activation::none;
  float* before_activation = nullptr;  // With the output's row step.
};

// c = a b, on this thread, for any size.
void multiply_in_blocks(int64_t rows, int64_t columns, int64_t depth, Strided a, Strided b,
                        Destination c, Epilogue epilogue = {});

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
