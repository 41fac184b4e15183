#pragma once

#include "lockstep/kernels/cuda/fast/vectors.cuh"

// Tiles of bf16 in shared memory, and the two products that attention makes of them.
namespace lockstep::kernels::cuda::tensor_core {

constexpr int kBlockWarps = 4, kBlockThreads = kBlockWarps * kWarp;

// How a kernel divides its work. A block owns kRows rows of one tensor, and walks over another one
// kStep rows at a time.
template <int kPaddedDepth, int kWarpSlices, int kStepRows, int kStageCount, bool kKeepsOwnRows>
struct Tiling {
  static constexpr int kDepth = kPaddedDepth;
  // Of 16 owned rows, per warp. More of them share each load of a walked tile.
  static constexpr int kSlices = kWarpSlices;
  static constexpr int kStep = kStepRows;
  static constexpr int kStages = kStageCount;  // Walked tiles in shared memory at once.
  static constexpr bool kOwnInRegisters = kKeepsOwnRows;
  static constexpr int kLaneRows = 2 * kSlices, kWarpRows = 16 * kSlices;
  static constexpr int kRows = kBlockWarps * kWarpRows;
  static_assert(kStep % 16 == 0 && kStages >= 2);
};

LOCKSTEP_DEVICE unsigned lane() { return threadIdx.x % kWarp; }
// The shuffle tells the compiler that all lanes agree, so it keeps one copy for the warp.
LOCKSTEP_DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0); }

// ---- Registers

// A warp's rows of a matrix of f32. A lane has kLaneRows of them, and a quarter of their columns.
template <class S, int kWidth>
struct Patch {
  MmaSums sums[S::kSlices][kWidth / 8];

  LOCKSTEP_DEVICE float& operator()(int r, int c) {
    return sums[r / 2][c / 2].value[r % 2 * 2 + c % 2];
  }

  // Calls body(r, c) for all that this lane has.
  template <class Body>
  static LOCKSTEP_DEVICE void each(Body body) {
    LOCKSTEP_UNROLL
    for (int c = 0; c < kWidth / 4; ++c) {
      LOCKSTEP_UNROLL
      for (int r = 0; r < S::kLaneRows; ++r) body(r, c);
    }
  }
};

// Where a lane's row r lies in the block. Its column c is first_column() + column_offset(c).
template <class S>
LOCKSTEP_DEVICE int patch_row(int warp, int r) {
  return warp * S::kWarpRows + r * 8 + lane() / 4;
}
LOCKSTEP_DEVICE int first_column() { return lane() % 4 * 2; }
LOCKSTEP_DEVICE int column_offset(int c) { return c / 2 * 8 + c % 2; }

// The four lanes that share a row combine their values, and each gets the result.
struct Larger {
  static LOCKSTEP_DEVICE float value(float a, float b) { return fmaxf(a, b); }
};
LOCKSTEP_DEVICE float row_sum(float value) { return warp_reduce<op::Add>(value, 4); }
LOCKSTEP_DEVICE float row_max(float value) { return warp_reduce<Larger>(value, 4); }

// A warp's rows of a matrix of bf16, as the left side of a product.
template <class S, int kWidth>
struct Operands {
  MmaOperand piece[S::kSlices][kWidth / 16];
};

// Sums and operands have the same layout, so a result feeds the next product without leaving its
// lane.
template <class S, int kWidth>
LOCKSTEP_DEVICE Operands<S, kWidth> rounded(Patch<S, kWidth>& patch) {
  Operands<S, kWidth> operands;
  patch.each([&](int r, int c) {
    if (c % 2 != 0) return;
    operands.piece[r / 2][c / 4].word[c % 4 + r % 2] = pack(patch(r, c), patch(r, c + 1));
  });
  return operands;
}

// ---- Shared memory

// Panels of 64 columns. Within a row, the 16-byte chunk c lies at place c ^ (row % 8), so that the
// eight rows of a square fall into different banks.
template <int kRows, int kDepth>
struct alignas(128) Tile {
  static constexpr int kPanel = 64;
  BFloat16 data[kRows * kDepth];

  // The element in row first_row + row. A multiple of 8 does not change the swizzle, so a constant
  // first_row costs no instruction.
  LOCKSTEP_DEVICE BFloat16* at(unsigned first_row, unsigned row, unsigned column) {
    column ^= row % 8 * 8;
    return data + first_row * kPanel + (column / kPanel * kRows + row) * kPanel + column % kPanel;
  }

  // What this lane must name to load the 16 by 16 elements from that corner on.
  LOCKSTEP_DEVICE const BFloat16* squares(int row, int column) {
    return at(row, lane() % 16, column + lane() / 16 * 8);
  }
};

template <class S>
using OwnTile = Tile<S::kRows, S::kDepth>;
template <class S>
using WalkedTile = Tile<S::kStep, S::kDepth>;

// A thread's place in the rows of one head in global memory. Threads move tiles in chunks of 16
// bytes, and each always takes the same columns.
template <class S>
class Cursor {
 public:
  LOCKSTEP_DEVICE Cursor(BFloat16* row_zero, int stride, int rows, int depth, int first)
      : at_(row_zero + int64_t{first + row()} * stride + column()),
        stride_(stride),
        left_(column() < depth ? rows - first - row() : 0) {}

  // What lies beyond the rows or the depth becomes zero.
  template <int kRows>
  LOCKSTEP_DEVICE void start_copy_to(Tile<kRows, S::kDepth>& tile) {
    advance(tile, [](BFloat16* shared, const BFloat16* global, bool exists) {
      start_copy(shared, global, exists);
    });
  }

  LOCKSTEP_DEVICE void write_from(OwnTile<S>& tile) {
    advance(tile, [](const BFloat16* shared, BFloat16* global, bool exists) {
      const uint4 chunk = *reinterpret_cast<const uint4*>(shared);
      if (exists) __stwb(reinterpret_cast<uint4*>(global), chunk);
    });
  }

 private:
  static constexpr int kPerRow = S::kDepth / 8, kRowsAtOnce = kBlockThreads / kPerRow;
  static LOCKSTEP_DEVICE int row() { return threadIdx.x / kPerRow; }
  static LOCKSTEP_DEVICE int column() { return threadIdx.x % kPerRow * 8; }

  // Calls move(shared, global, exists) for this thread's chunks of the next kRows rows.
  template <int kRows, class Move>
  LOCKSTEP_DEVICE void advance(Tile<kRows, S::kDepth>& tile, Move move) {
    static_assert(kRowsAtOnce % 8 == 0 && kRows % kRowsAtOnce == 0);
    LOCKSTEP_UNROLL
    for (int pass = 0; pass < kRows; pass += kRowsAtOnce) {
      move(tile.at(pass, row(), column()), at_, pass < left_);
      at_ += int64_t{kRowsAtOnce} * stride_;
    }
    left_ -= kRows;
  }

  BFloat16* at_;
  int stride_, left_;
};

// After this, all but the newest kLeft groups of all threads' copies may be used.
template <int kLeft>
LOCKSTEP_DEVICE void await_tiles() {
  wait_for_copies<kLeft>();
  __syncthreads();
}

// Results leave by way of an own tile, so that global memory is written in whole rows.
template <class S>
LOCKSTEP_DEVICE void write_result(Cursor<S> rows, Patch<S, S::kDepth>& patch, OwnTile<S>& tile,
                                  int warp) {
  __syncthreads();  // No product reads the tile any more.
  patch.each([&](int r, int c) {
    if (c % 2 != 0) return;
    BFloat16* to =
        tile.at(warp * S::kWarpRows + r * 8, lane() / 4, first_column() + column_offset(c));
    *reinterpret_cast<uint32_t*>(to) = pack(patch(r, c), patch(r, c + 1));
  });
  __syncthreads();
  rows.write_from(tile);
}

// ---- Products

// The rows that a warp owns: in registers if there is room, else read from their tile each time.
template <class S>
class OwnRows {
 public:
  LOCKSTEP_DEVICE OwnRows(OwnTile<S>& tile, int warp) : tile_(tile), warp_(warp) {
    if constexpr (S::kOwnInRegisters) {
      LOCKSTEP_UNROLL
      for (int s = 0; s < S::kSlices; ++s) {
        LOCKSTEP_UNROLL
        for (int d = 0; d < S::kDepth; d += 16) kept_.piece[s][d / 16] = load(s, d);
      }
    }
  }

  // The dot product of each own row with each walked row.
  LOCKSTEP_DEVICE Patch<S, S::kStep> dots(WalkedTile<S>& walked) const {
    Patch<S, S::kStep> result{};
    LOCKSTEP_UNROLL
    for (int d = 0; d < S::kDepth; d += 16) {
      MmaOperand a[S::kSlices];
      LOCKSTEP_UNROLL
      for (int s = 0; s < S::kSlices; ++s)
        a[s] = S::kOwnInRegisters ? kept_.piece[s][d / 16] : load(s, d);
      LOCKSTEP_UNROLL
      for (int row = 0; row < S::kStep; row += 16) {
        const MmaOperand b = load_squares(walked.squares(row, d));
        LOCKSTEP_UNROLL
        for (int s = 0; s < S::kSlices; ++s) {
          mma(result.sums[s][row / 8], a[s], b.word[0], b.word[2]);
          mma(result.sums[s][row / 8 + 1], a[s], b.word[1], b.word[3]);
        }
      }
    }
    return result;
  }

 private:
  LOCKSTEP_DEVICE MmaOperand load(int slice, int d) const {
    return load_squares(tile_.squares(warp_ * S::kWarpRows + 16 * slice, d));
  }

  OwnTile<S>& tile_;
  int warp_;
  Operands<S, S::kDepth> kept_{};
};

// total += weights walked: for each own row, a weighted sum of the walked rows.
template <class S>
LOCKSTEP_DEVICE void add_weighted_rows(Patch<S, S::kDepth>& total, Operands<S, S::kStep> weights,
                                       WalkedTile<S>& walked) {
  LOCKSTEP_UNROLL
  for (int row = 0; row < S::kStep; row += 16) {
    LOCKSTEP_UNROLL
    for (int d = 0; d < S::kDepth; d += 16) {
      const MmaOperand b = load_squares_transposed(walked.squares(row, d));
      LOCKSTEP_UNROLL
      for (int s = 0; s < S::kSlices; ++s) {
        mma(total.sums[s][d / 8], weights.piece[s][row / 16], b.word[0], b.word[1]);
        mma(total.sums[s][d / 8 + 1], weights.piece[s][row / 16], b.word[2], b.word[3]);
      }
    }
  }
}

}  // namespace lockstep::kernels::cuda::tensor_core
