#pragma once

#include "lockstep/kernels/cuda/launch.cuh"

// Reduction along the middle of [outer, length, inner], for any source of values:
//   source(outer, position, inner) gives a value, Op::value combines two, and
//   sink(outer * extent.inner + inner, value) takes the result.
// Where there are too few outputs to fill the card, the length is cut into pieces, whose results go
// to the workspace for a second launch. That takes the place of atomics, and keeps the order fixed.
namespace lockstep::kernels::cuda {

template <class T>
struct ReadArray {
  const T* data;
  Extent extent;

  LOCKSTEP_DEVICE T operator()(int64_t outer, int64_t position, int64_t inner) const {
    return data[(outer * extent.length + position) * extent.inner + inner];
  }
};

template <class T>
struct WriteArray {
  T* data;

  LOCKSTEP_DEVICE void operator()(int64_t index, T value) const { data[index] = value; }
};

struct WriteOutput {
  Output out;

  LOCKSTEP_DEVICE void operator()(int64_t index, float sum) const { store_one(out, index, sum); }
};

// The positions of one piece that a thread takes, as the `member`-th of `members`.
LOCKSTEP_DEVICE Steps piece_positions(int64_t length, int64_t pieces, int64_t piece, int member,
                                      int members) {
  const int64_t size = ceil_div(length, pieces);
  return {piece * size + member, smaller(length, (piece + 1) * size), members};
}

// For inner == 1: a team reads along its row.
template <class Op, class T, class Source, class Sink>
LOCKSTEP_KERNEL reduce_rows_kernel(Extent extent, int64_t pieces, Team team, T identity,
                                   Source source, Sink sink) {
  for (const int64_t job : jobs(extent.outer * pieces, team.size)) {
    const int64_t outer = job / pieces;
    Running<Op, T> own{identity};
#pragma unroll 4
    for (const int64_t position :
         piece_positions(extent.length, pieces, job % pieces, team.member(), team.size)) {
      own.take(source(outer, position, 0));
    }
    const T total = team.reduce<Op>(own.value);
    if (team.member() == 0) sink(job, total);
  }
}

// Otherwise a block takes 32 neighbouring columns, and each of its warps every eighth row.
template <class Op, class T, class Source, class Sink>
LOCKSTEP_KERNEL reduce_columns_kernel(Extent extent, int64_t pieces, T identity, Source source,
                                      Sink sink) {
  constexpr int kWarps = kThreads / kWarp;
  __shared__ T of_warp[kWarps][kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int64_t strips = ceil_div(extent.inner, kWarp);
  for (const int64_t job : jobs(extent.outer * pieces * strips, kThreads)) {
    const int64_t row = job / strips, outer = row / pieces, inner = job % strips * kWarp + lane;
    Running<Op, T> own{identity};
    if (inner < extent.inner) {
#pragma unroll 4
      for (const int64_t position :
           piece_positions(extent.length, pieces, row % pieces, warp, kWarps)) {
        own.take(source(outer, position, inner));
      }
    }
    T total = of_warp[warp][lane] = own.value;
    __syncthreads();
    if (warp == 0 && inner < extent.inner) {
      for (int other = 1; other < kWarps; ++other) total = Op::value(total, of_warp[other][lane]);
      sink(row * extent.inner + inner, total);
    }
    __syncthreads();
  }
}

template <class Op, class T, class Source, class Sink>
void reduce_pieces(const Context& context, Extent extent, int64_t pieces, T identity, Source source,
                   Sink sink) {
  const int64_t rows = extent.outer * pieces;
  if (extent.inner == 1) {
    const Team team = Team::for_length(ceil_div(extent.length, pieces));
    launch(context, rows * team.size, reduce_rows_kernel<Op, T, Source, Sink>, extent, pieces, team,
           identity, source, sink);
  } else {
    launch(context, rows * ceil_div(extent.inner, kWarp) * kThreads,
           reduce_columns_kernel<Op, T, Source, Sink>, extent, pieces, identity, source, sink);
  }
}

template <class Op, class T, class Source, class Sink>
void reduce_along(const Context& context, Extent extent, T identity, Source source, Sink sink) {
  constexpr int64_t kEnoughBlocks = 1024;  // Their results fit the smallest workspace.
  const int64_t blocks = extent.outer * ceil_div(extent.inner, kWarp);
  if (blocks == 0) return;
  const int64_t shortest_piece = extent.inner == 1 ? 4096 : 128;
  const int64_t pieces = smaller(kEnoughBlocks / blocks, extent.length / shortest_piece);
  if (pieces <= 1) return reduce_pieces<Op>(context, extent, 1, identity, source, sink);

  const auto lock = lock_workspace();
  T* partial = static_cast<T*>(context.workspace);
  reduce_pieces<Op>(context, extent, pieces, identity, source, WriteArray<T>{partial});
  const Extent rest{extent.outer, pieces, extent.inner};
  reduce_pieces<Op>(context, rest, 1, identity, ReadArray<T>{partial, rest}, sink);
}

}  // namespace lockstep::kernels::cuda
