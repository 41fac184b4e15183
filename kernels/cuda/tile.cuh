#pragma once

#include "lockstep/kernels/cuda/launch.cuh"

// Products of 64 x 64 tiles, by a block of 16 x 16 threads. Operands go through shared memory, and
// each thread keeps a 4 x 4 patch of the result in registers, so it does 64 multiply-adds for every
// 8 vector loads.
namespace lockstep::kernels::cuda {

constexpr int kTile = 64;
constexpr int kTileLanes = 16;  // The threads that share a row are neighbours in one warp.
static_assert(kTileLanes * kTileLanes == kThreads && kTileLanes * 4 == kTile);

// One quad of padding puts neighbouring rows on different banks.
struct Tile {
  Quad<float> quad[kTile][kTileLanes + 1];
};

// Two tiles take 34 KiB, within the 48 KiB that every card gives a block.
struct TilePair {
  Tile left, right;
};

struct Patch {
  Quad<float> row[4];
};

LOCKSTEP_DEVICE int tile_lane() { return threadIdx.x % kTileLanes; }
// A patch has four neighbouring rows. Its columns are neighbours too, except in the result of
// dot_rows, where they are these.
LOCKSTEP_DEVICE int patch_row(int r) { return threadIdx.x / kTileLanes * 4 + r; }
LOCKSTEP_DEVICE int dot_column(int c) { return tile_lane() + c * kTileLanes; }

// A matrix in global memory, from some row on. Beyond its edges it reads as zeros.
struct Panel {
  float* data;
  int64_t stride, rows, columns;

  LOCKSTEP_DEVICE Panel from_row(int64_t row) const {
    return {data + row * stride, stride, rows - row, columns};
  }

  LOCKSTEP_DEVICE void read(Tile& tile, int64_t first_column) const {
    const int64_t column = first_column + 4 * tile_lane();
    for (int r = 0; r < 4; ++r) {
      const int row = patch_row(r);
      tile.quad[row][tile_lane()] =
          load(data + row * stride + column, row < rows ? columns - column : 0);
    }
  }

  LOCKSTEP_DEVICE void write(const Patch& patch, int64_t first_column) const {
    const int64_t column = first_column + 4 * tile_lane();
    for (int r = 0; r < 4; ++r) {
      const int row = patch_row(r);
      if (row < rows) store(data + row * stride + column, columns - column, patch.row[r]);
    }
  }
};

// a b', for the first 64 rows of each.
LOCKSTEP_DEVICE Patch dot_rows(TilePair& tiles, const Panel& a, const Panel& b) {
  Patch sum{};
  for (int64_t first = 0; first < a.columns; first += kTile) {
    __syncthreads();
    a.read(tiles.left, first);
    b.read(tiles.right, first);
    __syncthreads();
    const int quads = static_cast<int>(smaller(kTileLanes, ceil_div(a.columns - first, 4)));
#pragma unroll 2
    for (int q = 0; q < quads; ++q) {
      Quad<float> left[4];
      for (int r = 0; r < 4; ++r) left[r] = tiles.left.quad[patch_row(r)][q];
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const Quad<float> right = tiles.right.quad[dot_column(c)][q];
        for (int r = 0; r < 4; ++r) {
          for (int i = 0; i < 4; ++i)
            sum.row[r][c] = __fmaf_rn(left[r][i], right[i], sum.row[r][c]);
        }
      }
    }
  }
  return sum;
}

// sum += weights b, for 64 rows and 64 columns of b. `weights` is laid out as dot_rows gives it.
LOCKSTEP_DEVICE void add_weighted_rows(TilePair& tiles, const Patch& weights, const Panel& b,
                                       int64_t first_column, Patch& sum) {
  __syncthreads();
  for (int r = 0; r < 4; ++r) {
    for (int c = 0; c < 4; ++c) {
      tiles.left.quad[patch_row(r)][dot_column(c) / 4][dot_column(c) % 4] = weights.row[r][c];
    }
  }
  b.read(tiles.right, first_column);
  __syncthreads();
  const int quads = static_cast<int>(smaller(kTileLanes, ceil_div(b.rows, 4)));
#pragma unroll 2
  for (int q = 0; q < quads; ++q) {
    Quad<float> left[4];
    for (int r = 0; r < 4; ++r) left[r] = tiles.left.quad[patch_row(r)][q];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Quad<float> right = tiles.right.quad[4 * q + i][tile_lane()];
      for (int r = 0; r < 4; ++r) {
        for (int c = 0; c < 4; ++c) sum.row[r][c] = __fmaf_rn(left[r][i], right[c], sum.row[r][c]);
      }
    }
  }
}

}  // namespace lockstep::kernels::cuda
