// Tiled attention, after FlashAttention (Dao and others): scores live in registers only, softmax is
// carried along as a running maximum and sum, and backward computes the scores again. Tiles that a
// causal mask hides are skipped. Backward has one kernel for queries and one for keys, so that each
// gradient has a single writer and needs no atomics.
#include "lockstep/kernels/cuda/tile.cuh"

namespace lockstep::kernels::cuda {
namespace {

// A block's output: 64 positions by 64 of the depth, in one head of one batch item (a plane).
struct AttentionJob {
  int64_t plane, first, first_column;
};

LOCKSTEP_INLINE int64_t attention_jobs(const Attention& a, int64_t planes, int64_t positions) {
  return planes * ceil_div(positions, kTile) * ceil_div(a.depth, kTile);
}

LOCKSTEP_DEVICE AttentionJob attention_job(const Attention& a, int64_t planes, int64_t n) {
  const int64_t strips = ceil_div(a.depth, kTile), rest = n / strips;
  return {rest % planes, rest / planes * kTile, n % strips * kTile};
}

LOCKSTEP_DEVICE Panel panel_of(const Attention& a, const Heads& heads, int64_t plane,
                               int64_t positions) {
  return {heads.data + plane / a.heads * heads.batch_stride + plane % a.heads * heads.head_stride,
          heads.position_stride, positions, a.depth};
}

// Turns a plane's dot products into scores.
struct Scorer {
  const Attention& a;
  const float* mask;

  LOCKSTEP_DEVICE Scorer(const Attention& attention, int64_t plane)
      : a(attention), mask(a.mask.data != nullptr ? panel_of(a, a.mask, plane, 0).data : nullptr) {}

  LOCKSTEP_DEVICE float operator()(float dot, int64_t query, int64_t key) const {
    if (query >= a.queries || key >= a.keys || (a.causal && key > query)) return -INFINITY;
    const float score = dot * a.scale;
    return mask != nullptr ? score + mask[query * a.mask.position_stride + key] : score;
  }
};

LOCKSTEP_DEVICE int64_t keys_seen(const Attention& a, int64_t first_query) {
  return a.causal ? smaller(a.keys, first_query + kTile) : a.keys;
}

__global__ __launch_bounds__(kThreads, 2) void attention_kernel(Attention a) {
  __shared__ TilePair tiles;
  const int64_t planes = a.batch * a.heads, count = attention_jobs(a, planes, a.queries);
  for (const int64_t n : jobs(count, kThreads)) {
    const AttentionJob job = attention_job(a, planes, count - 1 - n);  // The longest first.
    const Panel q = panel_of(a, a.q, job.plane, a.queries).from_row(job.first);
    const Panel k = panel_of(a, a.k, job.plane, a.keys), v = panel_of(a, a.v, job.plane, a.keys);
    const Scorer score(a, job.plane);
    Patch out{};
    float top[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY}, sum[4] = {};
    for (int64_t key = 0; key < keys_seen(a, job.first); key += kTile) {
      Patch weights = dot_rows(tiles, q, k.from_row(key));
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        Quad<float>& row = weights.row[r];
        float new_top = top[r];
        for (int c = 0; c < 4; ++c) {
          row[c] = score(row[c], job.first + patch_row(r), key + dot_column(c));
          new_top = fmaxf(new_top, row[c]);
        }
        new_top = warp_reduce<op::Max>(new_top, kTileLanes);
        const float base = new_top == -INFINITY ? 0 : new_top, shrink = expf(top[r] - base);
        top[r] = new_top;
        sum[r] *= shrink;
        for (int c = 0; c < 4; ++c) {
          row[c] = expf(row[c] - base);
          sum[r] += row[c];
          out.row[r][c] *= shrink;
        }
      }
      add_weighted_rows(tiles, weights, v.from_row(key), job.first_column, out);
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const float total = warp_reduce<op::Add>(sum[r], kTileLanes);
      const float share = total == 0 ? 0 : 1 / total;
      for (int c = 0; c < 4; ++c) out.row[r][c] *= share;
      const int64_t query = job.first + patch_row(r);
      if (query < a.queries && job.first_column == 0 && tile_lane() == 0) {
        const int64_t at = job.plane * a.queries + query;
        a.log_sum_exp[at] = top[r];
        a.log_sum_exp[planes * a.queries + at] = logf(total);
      }
    }
    panel_of(a, a.out, job.plane, a.queries).from_row(job.first).write(out, job.first_column);
  }
}

void attention(const Context& context, const Attention& a) {
  launch(context, attention_jobs(a, a.batch * a.heads, a.queries) * kThreads, attention_kernel, a);
}

// Backward for the planes whose `expected` fit the workspace.
struct AttentionGradients {
  int64_t first_plane, planes;
  Heads dout, dq, dk, dv;
  float* expected;  // Per query: dout . out, the weighted mean of its weights' gradients.
};

LOCKSTEP_KERNEL expected_gradient_kernel(Attention a, AttentionGradients g) {
  const Team team{kWarp};
  for (const int64_t n : jobs(g.planes * a.queries, kWarp)) {
    const int64_t plane = g.first_plane + n / a.queries, query = n % a.queries;
    const float* out = panel_of(a, a.out, plane, 0).from_row(query).data;
    const float* dout = panel_of(a, g.dout, plane, 0).from_row(query).data;
    float sum = 0;
    for (const int64_t d : Steps{team.member(), a.depth, kWarp}) sum += out[d] * dout[d];
    sum = warp_reduce<op::Add>(sum);
    if (team.member() == 0) g.expected[n] = sum;
  }
}

// A block owns 64 queries and walks over the keys, or the other way round.
template <bool kOwnsKeys>
__global__ __launch_bounds__(kThreads, 2) void attention_backward_kernel(Attention a,
                                                                         AttentionGradients g) {
  __shared__ TilePair tiles;
  const int64_t owned = kOwnsKeys ? a.keys : a.queries, walked = kOwnsKeys ? a.queries : a.keys;
  const int64_t count = attention_jobs(a, g.planes, owned);
  for (const int64_t n : jobs(count, kThreads)) {
    const AttentionJob job = attention_job(a, g.planes, kOwnsKeys ? n : count - 1 - n);
    const int64_t plane = g.first_plane + job.plane;
    const Panel own = panel_of(a, kOwnsKeys ? a.k : a.q, plane, owned).from_row(job.first);
    const Panel own_value = panel_of(a, kOwnsKeys ? a.v : g.dout, plane, owned).from_row(job.first);
    const Panel other = panel_of(a, kOwnsKeys ? a.q : a.k, plane, walked);
    const Panel other_value = panel_of(a, kOwnsKeys ? g.dout : a.v, plane, walked);
    const float* tops = a.log_sum_exp + plane * a.queries;
    const float* log_totals = tops + a.batch * a.heads * a.queries;
    const float* expected = g.expected + job.plane * a.queries;
    const Scorer score(a, plane);
    Patch gradient{}, value_gradient{};
    const int64_t end = kOwnsKeys ? a.queries : keys_seen(a, job.first);
    for (int64_t at = kOwnsKeys && a.causal ? job.first : 0; at < end; at += kTile) {
      Patch weights = dot_rows(tiles, own, other.from_row(at));
      Patch dscores = dot_rows(tiles, own_value, other_value.from_row(at));
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int64_t row = job.first + patch_row(i / 4), column = at + dot_column(i % 4);
        const int64_t query = kOwnsKeys ? column : row, key = kOwnsKeys ? row : column;
        float &weight = weights.row[i / 4][i % 4], &dscore = dscores.row[i / 4][i % 4];
        const float scored = score(weight, query, key);
        const bool hidden = scored == -INFINITY;
        weight = hidden ? 0 : expf(scored - tops[query] - log_totals[query]);
        dscore = hidden ? 0 : weight * (dscore - expected[query]) * a.scale;
      }
      if constexpr (kOwnsKeys) {
        add_weighted_rows(tiles, weights, other_value.from_row(at), job.first_column,
                          value_gradient);
      }
      add_weighted_rows(tiles, dscores, other.from_row(at), job.first_column, gradient);
    }
    panel_of(a, kOwnsKeys ? g.dk : g.dq, plane, owned)
        .from_row(job.first)
        .write(gradient, job.first_column);
    if constexpr (kOwnsKeys) {
      panel_of(a, g.dv, plane, owned).from_row(job.first).write(value_gradient, job.first_column);
    }
  }
}

void attention_backward(const Context& context, const Attention& a, Heads dout, Heads dq, Heads dk,
                        Heads dv) {
  const auto room = static_cast<int64_t>(context.workspace_bytes / sizeof(float));
  require_at_most(room, a.queries, "attention: the number of queries");
  const int64_t planes = a.batch * a.heads, at_once = room / larger(a.queries, 1);
  const auto lock = lock_workspace();
  for (int64_t first = 0; first < planes; first += at_once) {
    const AttentionGradients g{first, smaller(at_once, planes - first),      dout, dq, dk,
                               dv,    static_cast<float*>(context.workspace)};
    launch(context, g.planes * a.queries * kWarp, expected_gradient_kernel, a, g);
    launch(context, attention_jobs(a, g.planes, a.queries) * kThreads,
           attention_backward_kernel<false>, a, g);
    launch(context, attention_jobs(a, g.planes, a.keys) * kThreads, attention_backward_kernel<true>,
           a, g);
  }
}

}  // namespace

void add_attention(Table& table) {
  table.attention = attention;
  table.attention_backward = attention_backward;
}

}  // namespace lockstep::kernels::cuda
