#pragma once

#include "lockstep/kernels/cpu/vector/simd.h"

// The core of every matrix product. A tile of the output stays in registers while the depth is
// walked: the left matrix gives one number per row, and the right one, cut into panels as wide as
// the tile, gives a few vectors. Each output is one chain of multiply-adds in the order of the
// depth, wherever its tile lies and whichever thread has it.
namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {

constexpr int kTileRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTileVectors = 4;  // 24 of 32 registers.
#else
constexpr int kTileVectors = 2;  // 12 of 16.
#endif
constexpr int kPanel = kTileVectors * kLanes;

// A matrix of which one step is 1.
struct Strided {
  const float* data;
  int64_t row_step, column_step;

  LOCKSTEP_INLINE Strided from(int64_t row, int64_t column) const {
    return {data + row * row_step + column * column_step, row_step, column_step};
  }
  LOCKSTEP_INLINE Strided transposed() const { return {data, column_step, row_step}; }
};

// A right-hand matrix whose rows can be read in whole vectors. A padded row-major one is such as it
// is. `pack` makes one of any other, with each panel in one piece.
struct Panels {
  const float* data;
  int64_t row_step;
  int64_t panel_step = kPanel;
};

// Gets relu(old value + product + bias), or as much of that as is asked for.
struct Destination {
  float* data;
  int64_t row_step;
  bool accumulate = false;
  bool relu = false;
  const float* bias = nullptr;  // Per column.

  LOCKSTEP_INLINE Destination from(int64_t row, int64_t column) const {
    return {data + row * row_step + column, row_step, accumulate, relu,
            bias != nullptr ? bias + column : nullptr};
  }
};

LOCKSTEP_INLINE int64_t packed_size(int64_t depth, int64_t columns) {
  return depth * round_up(columns, kPanel);
}
// Needs packed_size floats of memory.
Panels pack(const Strided& b, int64_t depth, int64_t columns, float* memory);

// c = a b, on this thread, for a `b` that fits the cache. It may use fewer rows and columns of `b`
// than were packed.
void multiply(int64_t rows, int64_t columns, int64_t depth, const Strided& a, const Panels& b,
              const Destination& c);

// c = a b, on this thread, for any size. If `gelu` is not null it gets gelu_tanh(c), with the same
// row step, while c is still in the cache. It may be c.
void multiply_in_blocks(int64_t rows, int64_t columns, int64_t depth, const Strided& a,
                        const Strided& b, const Destination& c, float* gelu = nullptr);

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
