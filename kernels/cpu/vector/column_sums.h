#pragma once

#include "lockstep/kernels/cpu/vector/simd.h"

namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {

// A part of a matrix.
struct Block {
  int64_t row, rows, column, columns;
};

// Up to two sums for each column of a block, from its first. Null data: not wanted.
struct ColumnSums {
  Output first, second = {};

  LOCKSTEP_INLINE ColumnSums from(int64_t column) const {
    return {{first.data != nullptr ? first.data + column : nullptr, first.accumulate},
            {second.data != nullptr ? second.data + column : nullptr, second.accumulate}};
  }
};

// Sums down the rows by halves, so that the error grows with the logarithm of their number.
// add(block, sums) does a block that is short enough to be summed in order.
template <class Add>
void sum_by_halves(Block block, ColumnSums sums, const Add& add) {
  constexpr int64_t kShortRows = 256, kColumnsAtOnce = 1024;
  if (block.rows <= kShortRows) return add(block, sums);
  const int64_t upper_rows = round_up(block.rows / 2, 8);
  float lower[2][kColumnsAtOnce];
  for (int64_t done = 0; done < block.columns; done += kColumnsAtOnce) {
    const int64_t column = block.column + done,
                  columns = lesser(kColumnsAtOnce, block.columns - done);
    const ColumnSums own = sums.from(done);
    sum_by_halves({block.row, upper_rows, column, columns}, own, add);
    sum_by_halves({block.row + upper_rows, block.rows - upper_rows, column, columns},
                  {{lower[0]}, {lower[1]}}, add);
    each_vector(columns, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
      if (own.first.data != nullptr) put({own.first.data, true}, i, lanes, lanes.get(lower[0] + i));
      if (own.second.data != nullptr)
        put({own.second.data, true}, i, lanes, lanes.get(lower[1] + i));
    });
  }
}

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
