#include "lockstep/kernels/cpu/vector/tiles.h"

namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {
namespace {

template <int kRows, int kVectors>
LOCKSTEP_INLINE void multiply_tile(int64_t columns, int64_t depth, Strided a, const float* panel,
                                   Destination c) {
  Vec sum[kRows][kVectors];
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
    for (int v = 0; v < kVectors; ++v) sum[row][v] = Vec(0.f);
    __builtin_prefetch(c.data + row * c.row_step + kPanel - 1, 1);
  }
#pragma GCC unroll 2
  for (const float* end = panel + depth * kPanel; panel != end; panel += kPanel) {
    Vec right[kVectors];
    for (int v = 0; v < kVectors; ++v) right[v] = load(panel + v * kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const Vec left(a.data[row * a.row_step]);
      for (int v = 0; v < kVectors; ++v) sum[row][v] = multiply_add(left, right[v], sum[row][v]);
    }
    a.data += a.column_step;
  }
  constexpr int kLast = kVectors - 1;
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
    const Output out{c.data + row * c.row_step, c.accumulate};
    if (kVectors == 2) put(out, 0, Whole{}, sum[row][0]);
    if (columns >= kVectors * kLanes) {
      put(out, kLast * kLanes, Whole{}, sum[row][kLast]);
    } else {
      put(out, kLast * kLanes, Tail{columns - kLast * kLanes}, sum[row][kLast]);
    }
  }
}

template <int kRows>
void multiply_strip(int64_t columns, int64_t depth, Strided a, Panels b, Destination c) {
  for (; columns > kLanes; columns -= kPanel, b.data += b.panel_step, c.data += kPanel) {
    multiply_tile<kRows, 2>(columns, depth, a, b.data, c);
  }
  if (columns > 0) multiply_tile<kRows, 1>(columns, depth, a, b.data, c);
}

// Rows of `b` lie in memory: copy them.
void pack_rows(Strided b, int64_t depth, int64_t columns, float* out) {
  const int64_t whole = columns / kPanel * kPanel;
  for (int64_t k = 0; k < depth; ++k) {
    const float* row = b.data + k * b.row_step;
    float* to = out + k * kPanel;
    for (int64_t j = 0; j < whole; j += kPanel, to += depth * kPanel) {
      store(to, load(row + j));
      store(to + kLanes, load(row + j + kLanes));
    }
    for (int64_t j = whole; j < round_up(columns, kPanel); j += kLanes, to += kLanes) {
      const int64_t left = columns - j;
      store(to, left >= kLanes ? load(row + j) : left > 0 ? Tail{left}.get(row + j) : Vec(0.f));
    }
  }
}

// Columns of `b` lie in memory: turn them a square at a time.
void pack_columns(Strided b, int64_t depth, int64_t columns, float* out) {
  for (int64_t j = 0; j < round_up(columns, kLanes); j += kLanes) {
    const float* from = b.data + j * b.column_step;
    float* to = out + j / kPanel * depth * kPanel + j % kPanel;
    each_vector(depth, [&](int64_t k, auto lanes) LOCKSTEP_LOOP {
      Square square;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        square.packet[i] =
            (j + i < columns ? lanes.get(from + i * b.column_step + k) : Vec(0.f)).lanes;
      }
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (std::is_same_v<decltype(lanes), Whole> || k + i < depth)
          store(to + (k + i) * kPanel, square.packet[i]);
      }
    });
  }
}

}  // namespace

Panels pack(Strided b, int64_t depth, int64_t columns, float* memory) {
  (b.column_step == 1 ? pack_rows : pack_columns)(b, depth, columns, memory);
  return {memory, depth * kPanel};
}

void multiply(int64_t rows, int64_t columns, int64_t depth, Strided a, Panels b, Destination c) {
  constexpr decltype(&multiply_strip<1>) kStrips[kTileRows] = {
      multiply_strip<1>, multiply_strip<2>, multiply_strip<3>,
      multiply_strip<4>, multiply_strip<5>, multiply_strip<6>};
  for (int64_t row = 0; row < rows; row += kTileRows) {
    kStrips[lesser(kTileRows, rows - row) - 1](columns, depth, a.from(row, 0), b, c.from(row, 0));
  }
}

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
