// Attention on tensor cores, after FlashAttention (Dao and others): scores live in registers only,
// softmax is carried along as a running maximum and sum, and backward computes the scores again.
// Backward has one kernel for queries and one for keys. That takes seven products where five would
// do, but each gradient has a single writer, so there are no atomics and the bits repeat. The
// card's exponential is to base 2, so scores are scaled by log2(e) as well.
#include "lockstep/kernels/cuda/fast/kernels.h"
#include "lockstep/kernels/cuda/fast/walks.cuh"

// Two blocks fit a multiprocessor, even with all the registers that a thread can have.
#define LOCKSTEP_ATTENTION_KERNEL __global__ __launch_bounds__(kBlockThreads, 2) void

namespace lockstep::kernels::cuda {
namespace tensor_core {
namespace {

// ---- Forward

// The softmax of a lane's rows, over the keys so far.
template <class S>
struct RunningSoftmax {
  float top[S::kLaneRows];       // The greatest score.
  float sum[S::kLaneRows] = {};  // Of exp2(score - top), over this lane's columns only.

  // Finite, or a row that has seen nothing would compute infinity - infinity.
  LOCKSTEP_DEVICE RunningSoftmax() {
    for (float& value : top) value = -FLT_MAX;
  }

  // Turns dot products into weights, and shrinks the older sums to match a new top.
  LOCKSTEP_DEVICE void add(Patch<S, S::kStep>& dots, float scale, Patch<S, S::kDepth>& out) {
    float best[S::kLaneRows], shrink[S::kLaneRows];
    for (float& value : best) value = -INFINITY;
    dots.each([&](int r, int c) { best[r] = fmaxf(best[r], dots(r, c)); });
    LOCKSTEP_UNROLL
    for (int r = 0; r < S::kLaneRows; ++r) {
      const float new_top = fmaxf(top[r], row_max(best[r]) * scale);
      shrink[r] = fast_exp2(top[r] - new_top);
      top[r] = new_top;
      sum[r] *= shrink[r];
    }
    out.each([&](int r, int c) { out(r, c) *= shrink[r]; });
    dots.each([&](int r, int c) {
      dots(r, c) = fast_exp2(__fmaf_rn(dots(r, c), scale, -top[r]));
      sum[r] += dots(r, c);
    });
  }
};

template <class S>
struct ForwardShared {
  OwnTile<S> q;
  typename KeyWalk<S>::Stage stages[S::kStages];
};

template <class S>
LOCKSTEP_ATTENTION_KERNEL fast_attention_kernel(HalfAttention a, Schedule schedule) {
  auto& shared = *static_cast<ForwardShared<S>*>(dynamic_shared_memory());
  KeyWalk<S> walk{a, shared.stages, job_of_block(schedule)};
  walk.own(a.q).start_copy_to(shared.q);
  start_walk<S>(walk);
  await_tiles<S::kStages - 1>();
  const OwnRows<S> q(shared.q, walk.warp);

  RunningSoftmax<S> softmax;
  Patch<S, S::kDepth> out{};
  for (int step = 0; step < walk.steps; ++step) {
    auto& stage = enter_step<S>(walk, step);
    if (!walk.warp_has_work(step)) continue;
    Patch<S, S::kStep> weights = q.dots(stage.k);
    walk.hide_unseen(weights, step);
    softmax.add(weights, a.scale * kLog2E, out);
    add_weighted_rows(out, rounded(weights), stage.v);
  }

  float share[S::kLaneRows];
  LOCKSTEP_UNROLL
  for (int r = 0; r < S::kLaneRows; ++r) {
    const float total = row_sum(softmax.sum[r]);
    share[r] = total == 0 ? 0 : 1 / total;
    if (walk.query(r) < a.queries && first_column() == 0) {
      // Infinity makes every weight of a query that sees nothing zero in backward.
      walk.log_sum_exp(r) = total == 0 ? INFINITY : (softmax.top[r] + log2f(total)) * kLn2;
    }
  }
  out.each([&](int r, int c) { out(r, c) *= share[r]; });
  write_result(walk.own(a.out), out, shared.q, walk.warp);
}

// ---- Backward
//
// With weights = exp(scores - log_sum_exp), and expected = dout . out for each query:
//   dscores = weights * (dout v' - expected)
//   dq = scale dscores k        dk = scale dscores' q        dv = weights' dout

// A lane's quarter of the dot product of two rows in global memory.
template <int kDepth>
LOCKSTEP_DEVICE float part_of_dot(const BFloat16* x, const BFloat16* y, int depth) {
  float sum = 0;
  LOCKSTEP_UNROLL
  for (int d = 0; d < kDepth; d += 32) {
    const int column = d + lane() % 4 * 8;
    const Halves<8> u = read_vector<8>(x, column, column < depth);
    const Halves<8> w = read_vector<8>(y, column, column < depth);
    LOCKSTEP_UNROLL
    for (int i = 0; i < 8; ++i) sum = __fmaf_rn(u[i], w[i], sum);
  }
  return sum;
}

// Finds the notes of a lane's queries, and leaves them in the workspace too.
template <class S>
LOCKSTEP_DEVICE void take_notes(const KeyWalk<S>& walk, const HalfAttentionGradients& g,
                                float* log_sum, float* expected) {
  const HalfAttention& a = walk.a;
  LOCKSTEP_UNROLL
  for (int r = 0; r < S::kLaneRows; ++r) {  // All loads first, so that they travel together.
    const auto row_of = [&](const HalfHeads& heads) {
      return row_zero(heads, walk.item, walk.head) + walk.query(r) * heads.position_stride;
    };
    const bool exists = walk.query(r) < a.queries;
    log_sum[r] = exists ? walk.log_sum_exp(r) : 0;
    expected[r] = part_of_dot<S::kDepth>(row_of(g.dout), row_of(a.out), exists ? a.depth : 0);
  }
  LOCKSTEP_UNROLL
  for (int r = 0; r < S::kLaneRows; ++r) {
    log_sum[r] *= kLog2E;
    expected[r] = row_sum(expected[r]);
    if (const int query = walk.query(r); query / 2 * 2 < a.queries && first_column() == 0) {
      Notes& notes = notes_of(a, g, walk.job.plane)[query / 2];
      notes.log_sum[query % 2] = log_sum[r];
      notes.expected[query % 2] = expected[r];
    }
  }
}

template <class S>
struct QueryGradientShared {
  OwnTile<S> q, dout;
  typename KeyWalk<S>::Stage stages[S::kStages];
};

template <class S>
LOCKSTEP_ATTENTION_KERNEL query_gradient_kernel(HalfAttention a, HalfAttentionGradients g,
                                                Schedule schedule) {
  auto& shared = *static_cast<QueryGradientShared<S>*>(dynamic_shared_memory());
  KeyWalk<S> walk{a, shared.stages, job_of_block(schedule)};
  walk.own(a.q).start_copy_to(shared.q);
  walk.own(g.dout).start_copy_to(shared.dout);
  start_walk<S>(walk);
  float log_sum[S::kLaneRows], expected[S::kLaneRows];
  take_notes(walk, g, log_sum, expected);
  await_tiles<S::kStages - 1>();
  const OwnRows<S> q(shared.q, walk.warp), dout(shared.dout, walk.warp);

  const float scale = a.scale * kLog2E;
  Patch<S, S::kDepth> dq{};
  for (int step = 0; step < walk.steps; ++step) {
    auto& stage = enter_step<S>(walk, step);
    if (!walk.warp_has_work(step)) continue;
    Patch<S, S::kStep> weights = q.dots(stage.k);
    Patch<S, S::kStep> dscores = dout.dots(stage.v);
    walk.hide_unseen(weights, step);
    weights.each([&](int r, int c) {
      weights(r, c) = fast_exp2(__fmaf_rn(weights(r, c), scale, -log_sum[r]));
    });
    dscores.each(
        [&](int r, int c) { dscores(r, c) = weights(r, c) * (dscores(r, c) - expected[r]); });
    add_weighted_rows(dq, rounded(dscores), stage.k);
  }

  dq.each([&](int r, int c) { dq(r, c) *= a.scale; });
  write_result(walk.own(g.dq), dq, shared.q, walk.warp);
}

template <class S>
struct KeyGradientShared {
  OwnTile<S> k, v;
  typename QueryWalk<S>::Stage stages[S::kStages];
  Notes notes[S::kStages][S::kStep / 2];
};

// Its patches are the transposes of the other kernels': a row is a key, and a column a query.
template <class S>
LOCKSTEP_ATTENTION_KERNEL key_gradient_kernel(HalfAttention a, HalfAttentionGradients g,
                                              Schedule schedule) {
  auto& shared = *static_cast<KeyGradientShared<S>*>(dynamic_shared_memory());
  QueryWalk<S> walk{a, g, shared.stages, shared.notes, job_of_block(schedule)};
  walk.own(a.k).start_copy_to(shared.k);
  walk.own(a.v).start_copy_to(shared.v);
  start_walk<S>(walk);
  await_tiles<S::kStages - 1>();
  const OwnRows<S> k(shared.k, walk.warp), v(shared.v, walk.warp);

  const float scale = a.scale * kLog2E;
  Patch<S, S::kDepth> dk{}, dv{};
  for (int step = 0, query = walk.first_query; step < walk.steps;
       ++step, query = walk.after(query)) {
    auto& stage = enter_step<S>(walk, step);
    if (!walk.warp_has_work(query)) continue;
    const Notes* notes = walk.notes(step) + first_column() / 2;
    Patch<S, S::kStep> weights = k.dots(stage.q);
    Patch<S, S::kStep> dscores = v.dots(stage.dout);
    walk.hide_unseen(weights, query);
    weights.each([&](int r, int c) {
      const float log_sum = notes[column_offset(c) / 2].log_sum[c % 2];
      weights(r, c) = fast_exp2(__fmaf_rn(weights(r, c), scale, -log_sum));
    });
    dscores.each([&](int r, int c) {
      const float expected = notes[column_offset(c) / 2].expected[c % 2];
      dscores(r, c) = weights(r, c) * (dscores(r, c) - expected);
    });
    add_weighted_rows(dv, rounded(weights), stage.dout);
    add_weighted_rows(dk, rounded(dscores), stage.q);
  }

  dk.each([&](int r, int c) { dk(r, c) *= a.scale; });
  write_result(walk.own(g.dk), dk, shared.k, walk.warp);
  write_result(walk.own(g.dv), dv, shared.v, walk.warp);
}

// ---- Launches

// They decide the order of sums, so they follow from the depth alone.
template <int kDepth>
struct Tilings;
template <>
struct Tilings<64> {
  using Forward = Tiling<64, 2, 64, 2, true>;
  using QueryGradient = Tiling<64, 2, 32, 3, true>;
  using KeyGradient = Tiling<64, 1, 64, 2, true>;
};
template <>
struct Tilings<kDeepestFastAttention> {
  using Forward = Tiling<128, 2, 32, 3, false>;
  using QueryGradient = Tiling<128, 1, 64, 2, true>;
  using KeyGradient = Tiling<128, 1, 32, 3, false>;
};

// Blocks own `owned` rows of each of `heads` heads, and walk over `walked` rows in all.
template <class S>
Schedule schedule_for(const HalfAttention& a, int heads, int owned, int64_t walked) {
  constexpr int64_t kSectionBytes = 32 << 20;  // What may stay in the L2 cache.
  const int64_t bytes = walked * a.batch * a.depth * 2 * int64_t{sizeof(BFloat16)};
  const int planes = a.batch * heads;
  return {planes, static_cast<int>(ceil_div(owned, S::kRows)),
          static_cast<int>(ceil_div(planes, ceil_div(bytes, kSectionBytes)))};
}

template <class S>
Schedule query_schedule(const HalfAttention& a) {
  return schedule_for<S>(a, a.heads, a.queries, int64_t{a.kv_heads} * a.keys);
}

template <class Shared, class Kernel, class... Arguments>
void start(const Context& context, Schedule schedule, Kernel kernel, Arguments... arguments) {
  static_assert(sizeof(Shared) <= 99 << 10, "too much for compute capability 8.6");
  LOCKSTEP_CUDA(cudaFuncSetAttribute, kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                static_cast<int>(sizeof(Shared)));
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(schedule.planes * schedule.tiles));
  config.blockDim = dim3(kBlockThreads);
  config.dynamicSmemBytes = sizeof(Shared);
  config.stream = static_cast<cudaStream_t>(context.stream);
  LOCKSTEP_CUDA(cudaLaunchKernelEx, &config, kernel, arguments..., schedule);
}

template <int kDepth>
void forward(const Context& context, const HalfAttention& a) {
  using S = typename Tilings<kDepth>::Forward;
  start<ForwardShared<S>>(context, query_schedule<S>(a), fast_attention_kernel<S>, a);
}

// In this order: the first fills the workspace for the second.
template <int kDepth>
void backward(const Context& context, const HalfAttention& a, const HalfAttentionGradients& g) {
  using Q = typename Tilings<kDepth>::QueryGradient;
  using K = typename Tilings<kDepth>::KeyGradient;
  start<QueryGradientShared<Q>>(context, query_schedule<Q>(a), query_gradient_kernel<Q>, a, g);
  start<KeyGradientShared<K>>(context,
                              schedule_for<K>(a, a.kv_heads, a.keys, int64_t{a.heads} * a.queries),
                              key_gradient_kernel<K>, a, g);
}

}  // namespace
}  // namespace tensor_core

void add_fast_attention(FastTable& table) {
  using tensor_core::backward, tensor_core::forward;
  table.attention = [](const Context& context, const HalfAttention& a) {
    (a.depth <= 64 ? forward<64> : forward<128>)(context, a);
  };
  table.attention_backward = [](const Context& context, const HalfAttention& a,
                                const HalfAttentionGradients& g) {
    (a.depth <= 64 ? backward<64> : backward<128>)(context, a, g);
  };
}

}  // namespace lockstep::kernels::cuda
