#include "lockstep/kernels/cpu/vector/tiles.h"

#include "lockstep/kernels/cpu/vector/transpose.h"

namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {
namespace {

// The last vector of each row has only the lanes of `last`.
template <int kRows, int kVectors, class Lanes>
LOCKSTEP_INLINE void write_tile(Vec (&sum)[kRows][kVectors], const Destination& c, int64_t column,
                                Lanes last) {
  const auto each_sum = [&](const auto& visit) LOCKSTEP_LOOP {
    LOCKSTEP_UNROLL for (int row = 0; row < kRows; ++row) {
      float* out = c.data + row * c.row_step;
      LOCKSTEP_UNROLL for (int v = 0; v + 1 < kVectors; ++v)
          visit(sum[row][v], out, column + v * kLanes, Whole{});
      visit(sum[row][kVectors - 1], out, column + (kVectors - 1) * kLanes, last);
    }
  };
  if (c.accumulate)
    each_sum([](Vec& x, float* out, int64_t j, auto lanes)
                 LOCKSTEP_LOOP { x = lanes.get(out + j) + x; });
  if (c.bias != nullptr)
    each_sum([&](Vec& x, float*, int64_t j, auto lanes)
                 LOCKSTEP_LOOP { x = x + lanes.get(c.bias + j); });
  if (c.relu)
    each_sum([](Vec& x, float*, int64_t, auto) LOCKSTEP_LOOP { x = op::Relu::value(x, 0); });
  each_sum([](Vec& x, float* out, int64_t j, auto lanes) LOCKSTEP_LOOP { lanes.set(out + j, x); });
}

template <int kRows, int kVectors>
void multiply_tile(int64_t column, int64_t columns, int64_t depth, const Strided& a,
                   const Panels& b, const Destination& c) {
  Vec sum[kRows][kVectors];
  LOCKSTEP_UNROLL for (int row = 0; row < kRows; ++row) {
    LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) {
      sum[row][v] = Vec(0.f);
      if (v * kLanes % 16 == 0)
        LOCKSTEP_PREFETCH(c.data + row * c.row_step + column + v * kLanes, 1);
    }
  }
  const float *left = a.data, *panel = b.data + column / kPanel * b.panel_step;
  for (; depth > 0; --depth, left += a.column_step, panel += b.row_step) {
    Vec right[kVectors];
    LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) right[v] = load(panel + v * kLanes);
    LOCKSTEP_UNROLL for (int row = 0; row < kRows; ++row) {
      const Vec factor(left[row * a.row_step]);
      LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) sum[row][v] =
          multiply_add(factor, right[v], sum[row][v]);
    }
  }
  const int64_t in_last = columns - column - (kVectors - 1) * kLanes;
  if (in_last >= kLanes) return write_tile(sum, c, column, Whole{});
  write_tile(sum, c, column, Tail{in_last});
}

// The tile that is left over on the right has fewer vectors.
template <int kRows, int kVectors = kTileVectors>
void multiply_strip(int64_t column, int64_t columns, int64_t depth, const Strided& a,
                    const Panels& b, const Destination& c) {
  for (; columns - column > (kVectors - 1) * kLanes; column += kPanel)
    multiply_tile<kRows, kVectors>(column, columns, depth, a, b, c);
  if constexpr (kVectors > 1) {
    if (column < columns) multiply_strip<kRows, kVectors - 1>(column, columns, depth, a, b, c);
  }
}

// The strips that are left over at the bottom have 4, 2 and 1 rows.
template <int kRows>
LOCKSTEP_INLINE void multiply_strips(int64_t rows, int64_t columns, int64_t depth, Strided a,
                                     const Panels& b, Destination c) {
  for (; rows >= kRows; rows -= kRows, a = a.from(kRows, 0), c = c.from(kRows, 0))
    multiply_strip<kRows>(0, columns, depth, a, b, c);
  if constexpr (kRows > 1)
    multiply_strips<kRows == 2 ? 1 : kRows - 2>(rows, columns, depth, a, b, c);
}

}  // namespace

Panels pack(const Strided& b, int64_t depth, int64_t columns, float* memory) {
  const int64_t row_step = lesser(round_up(columns, kLanes), kPanel), panel_step = depth * row_step;
  if (b.column_step == 1) {
    for (int64_t k = 0; k < depth; ++k) {
      const float* from = b.from(k, 0).data;
      float* to = memory + k * row_step;
      each_vector(columns, [&](uint64_t j, auto lanes) LOCKSTEP_LOOP {
        LOCKSTEP_PREFETCH(from + 4 * b.row_step + j);  // Rows may lie pages apart.
        store(to + j / kPanel * panel_step + j % kPanel, lanes.get(from + j));
      });
    }
  } else {
    for (int64_t j = 0; j < columns; j += kPanel) {
      transpose_padded(b.from(0, j).data, b.column_step, lesser(kPanel, columns - j), depth,
                       memory + j / kPanel * panel_step, row_step);
    }
  }
  return {memory, row_step, panel_step};
}

void multiply(int64_t rows, int64_t columns, int64_t depth, const Strided& a, const Panels& b,
              const Destination& c) {
  multiply_strips<kTileRows>(rows, columns, depth, a, b, c);
}

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
