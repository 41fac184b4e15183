#pragma once

#include "lockstep/kernels/cuda/fast/tiles.cuh"
#include "lockstep/kernels/detail/fast_table.h"

// Which rows a block of attention owns, and how it walks over the other tensor's.
namespace lockstep::kernels::cuda::tensor_core {

LOCKSTEP_DEVICE int smaller(int a, int b) { return a < b ? a : b; }
LOCKSTEP_DEVICE int larger(int a, int b) { return a < b ? b : a; }

// ---- Which block does what. This decides the speed, never the bits.

// A block does one tile of one plane (a head of a batch item). Planes come in sections that fit the
// L2 cache, and within a section the longest jobs start first.
struct Schedule {
  int planes, tiles, planes_per_section;
};

struct Job {
  int plane, rank;  // Under a causal mask, rank 0 is the longest.
};

LOCKSTEP_DEVICE Job job_of_block(const Schedule& schedule) {
  const unsigned per_section = schedule.planes_per_section * schedule.tiles;
  const int first = blockIdx.x / per_section * schedule.planes_per_section;
  const unsigned n = blockIdx.x % per_section;
  const unsigned planes = smaller(schedule.planes_per_section, schedule.planes - first);
  return {first + static_cast<int>(n % planes), static_cast<int>(n / planes)};
}

LOCKSTEP_DEVICE BFloat16* row_zero(const HalfHeads& heads, int item, int head) {
  return heads.data + item * heads.batch_stride + head * heads.head_stride;
}

template <class S>
LOCKSTEP_DEVICE Cursor<S> cursor(const HalfAttention& a, const HalfHeads& heads, int item, int head,
                                 int rows, int first) {
  const auto stride = static_cast<int>(heads.position_stride);
  return {row_zero(heads, item, head), stride, rows, a.depth, first};
}

// ---- Walks. While a block works on one stage of shared memory, copies fill the others.

// Closes the group of copies to the own tiles, and starts those for the first steps.
template <class S, class Walk>
LOCKSTEP_DEVICE void start_walk(Walk& walk) {
  commit_copies();
  for (int step = 0; step < S::kStages - 1; ++step) walk.fetch(step);
}

// The one barrier of a step says both that its tiles have come, and that all are done with the
// last step's, whose stage is then filled again.
template <class S, class Walk>
LOCKSTEP_DEVICE auto& enter_step(Walk& walk, int step) {
  await_tiles<S::kStages - 2>();
  walk.fetch(step + S::kStages - 1);
  return walk.stage(step);
}

// The queries that a block owns, and its walk over the keys and values that they see.
template <class S>
struct KeyWalk {
  struct Stage {
    WalkedTile<S> k, v;
  };

  const HalfAttention& a;
  Stage* stages;
  Job job;
  int warp = warp_index(), item = job.plane / a.heads, head = job.plane % a.heads;
  int first_query = ((a.queries - 1) / S::kRows - job.rank) * S::kRows;
  int steps = (keys_seen(S::kRows - 1) + S::kStep - 1) / S::kStep;
  Cursor<S> k = cursor<S>(a, a.k, item, head / (a.heads / a.kv_heads), a.keys, 0);
  Cursor<S> v = cursor<S>(a, a.v, item, head / (a.heads / a.kv_heads), a.keys, 0);

  LOCKSTEP_DEVICE Cursor<S> own(const HalfHeads& heads) const {
    return cursor<S>(a, heads, item, head, a.queries, first_query);
  }
  LOCKSTEP_DEVICE int query(int r) const { return first_query + patch_row<S>(warp, r); }
  LOCKSTEP_DEVICE float& log_sum_exp(int r) const {
    return a.log_sum_exp[int64_t{job.plane} * a.queries + query(r)];
  }
  LOCKSTEP_DEVICE Stage& stage(unsigned step) const { return stages[step % S::kStages]; }

  // Commits a group even past the end, so that the count of groups to wait for stays the same.
  LOCKSTEP_DEVICE void fetch(int step) {
    if (step < steps) {
      k.start_copy_to(stage(step).k);
      v.start_copy_to(stage(step).v);
    }
    commit_copies();
  }

  // That row of the block sees the keys before this one.
  LOCKSTEP_DEVICE int keys_seen(int row) const {
    return a.causal ? smaller(a.keys, first_query + row + 1) : a.keys;
  }

  LOCKSTEP_DEVICE bool warp_has_work(int step) const {
    return step * S::kStep < keys_seen(warp * S::kWarpRows + S::kWarpRows - 1);
  }

  // Only tiles on the diagonal or at the end pay for the mask.
  LOCKSTEP_DEVICE void hide_unseen(Patch<S, S::kStep>& dots, int step) const {
    if ((step + 1) * S::kStep <= keys_seen(warp * S::kWarpRows)) return;
    dots.each([&](int r, int c) {
      const int limit = keys_seen(patch_row<S>(warp, r)) - step * S::kStep - first_column();
      if (column_offset(c) >= limit) dots(r, c) = -INFINITY;
    });
  }
};

// What the first backward kernel leaves for the second, about two neighbouring queries.
struct alignas(16) Notes {
  float log_sum[2];  // log_sum_exp to base 2.
  float expected[2];
};

LOCKSTEP_DEVICE Notes* notes_of(const HalfAttention& a, const HalfAttentionGradients& g,
                                int plane) {
  return reinterpret_cast<Notes*>(g.workspace) + int64_t{plane} * ((a.queries + 1) / 2);
}

// The keys that a block owns, and its walk over the queries that see them: through each head that
// uses these keys, in order. Queries past the end need no mask: their q, dout and notes are zero.
template <class S>
struct QueryWalk {
  struct Stage {
    WalkedTile<S> q, dout;
  };

  const HalfAttention& a;
  const HalfAttentionGradients& g;
  Stage* stages;
  Notes (*staged_notes)[S::kStep / 2];  // Apart from the stages, or each would be padded.
  Job job;
  int warp = warp_index(), item = job.plane / a.kv_heads, kv_head = job.plane % a.kv_heads;
  int first_key = job.rank * S::kRows, first_query = first_to_see(0) / S::kStep * S::kStep;
  int group = a.heads / a.kv_heads;
  int steps = group * ((larger(0, a.queries - first_query) + S::kStep - 1) / S::kStep);

  // Where the copies have got to.
  struct Source {
    int head, query;
    Cursor<S> q, dout;
    const Notes* notes;
  } next = start_of(kv_head * group);

  LOCKSTEP_DEVICE Source start_of(int head) const {
    return {head, first_query, cursor<S>(a, a.q, item, head, a.queries, first_query),
            cursor<S>(a, g.dout, item, head, a.queries, first_query),
            notes_of(a, g, item * a.heads + head) + first_query / 2 + threadIdx.x};
  }

  LOCKSTEP_DEVICE Cursor<S> own(const HalfHeads& heads) const {
    return cursor<S>(a, heads, item, kv_head, a.keys, first_key);
  }
  LOCKSTEP_DEVICE Stage& stage(unsigned step) const { return stages[step % S::kStages]; }
  LOCKSTEP_DEVICE Notes* notes(unsigned step) const { return staged_notes[step % S::kStages]; }

  // The first query of the step after that which began with `query`.
  LOCKSTEP_DEVICE int after(int query) const {
    return query + S::kStep < a.queries ? query + S::kStep : first_query;
  }

  LOCKSTEP_DEVICE void fetch(int step) {
    if (step < steps) {
      if (next.query >= a.queries) next = start_of(next.head + 1);
      next.q.start_copy_to(stage(step).q);
      next.dout.start_copy_to(stage(step).dout);
      if (const int pair = threadIdx.x; pair < S::kStep / 2) {
        start_copy(notes(step) + pair, next.notes, next.query + 2 * pair < a.queries);
      }
      next.notes += S::kStep / 2;
      next.query += S::kStep;
    }
    commit_copies();
  }

  // That row of the block is seen from this query on.
  LOCKSTEP_DEVICE int first_to_see(int row) const { return a.causal ? first_key + row : 0; }

  LOCKSTEP_DEVICE bool warp_has_work(int query) const {
    return query + S::kStep > first_to_see(warp * S::kWarpRows);
  }

  LOCKSTEP_DEVICE void hide_unseen(Patch<S, S::kStep>& dots, int query) const {
    if (query >= first_to_see(warp * S::kWarpRows + S::kWarpRows - 1)) return;
    dots.each([&](int r, int c) {
      const int limit = first_to_see(patch_row<S>(warp, r)) - query - first_column();
      if (column_offset(c) < limit) dots(r, c) = -INFINITY;
    });
  }
};

}  // namespace lockstep::kernels::cuda::tensor_core
