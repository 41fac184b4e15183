// LayerNorm from an f32 residual stream to bf16, with the addition of a bf16 branch before it. A
// block holds a few whole rows in registers, so memory is read once. A thread keeps the same
// columns in every row, so the parameters' gradients add up in its registers too. Values count from
// their row's first, so that a large mean costs no accuracy.
#include "lockstep/kernels/cuda/fast/kernels.h"
#include "lockstep/kernels/cuda/fast/vectors.cuh"
#include "lockstep/kernels/cuda/reduce.cuh"

namespace lockstep::kernels::cuda {
namespace {

// A thread's four quads of its block's rows: kQuads in each of kRows.
template <int kQuads>
struct RowGroup {
  static constexpr int kRows = 4 / kQuads;

  Rows rows;
  int64_t first_row;

  static LOCKSTEP_DEVICE int column(int quad) {
    return 4 * (quad % kQuads * kThreads + threadIdx.x);
  }
  LOCKSTEP_DEVICE bool has_row(int r) const { return first_row + r < rows.count; }
  LOCKSTEP_DEVICE bool has(int quad) const {
    return has_row(quad / kQuads) && column(quad) < rows.width;
  }
  LOCKSTEP_DEVICE int64_t offset(int quad) const {
    return (first_row + quad / kQuads) * rows.width + column(quad);
  }

  // Null reads as zeros.
  template <class T>
  LOCKSTEP_DEVICE Vector<T, 4> read(const T* data, int quad) const {
    return read_vector<4>(data, offset(quad), data != nullptr && has(quad));
  }
  template <class T>
  LOCKSTEP_DEVICE float first_of_row(const T* data, int r) const {
    return data != nullptr && has_row(r) ? convert<float>(data[(first_row + r) * rows.width]) : 0;
  }
  LOCKSTEP_DEVICE Floats<4> weights(const float* weight, int quad) const {
    if (weight == nullptr) return {{1, 1, 1, 1}};
    return read_vector<4>(weight, column(quad), column(quad) < rows.width);
  }

  // Calls body(r, quad, i) for all 16 elements.
  template <class Body>
  static LOCKSTEP_DEVICE void each(Body body) {
    LOCKSTEP_UNROLL
    for (int n = 0; n < 16; ++n) body(n / 4 / kQuads, n / 4, n % 4);
  }
};

template <int kQuads>
LOCKSTEP_KERNEL fast_layer_norm_kernel(LayerNorm norm, const float* stream, const BFloat16* branch,
                                       float* sum, BFloat16* y) {
  constexpr int kRows = RowGroup<kQuads>::kRows;
  const Team block{kThreads};
  const float share = 1 / static_cast<float>(norm.rows.width);
  for (const int64_t job : jobs(ceil_div(norm.rows.count, kRows), kThreads)) {
    const RowGroup<kQuads> group{norm.rows, job * kRows};
    Floats<4> x[4];
    Halves<4> added[4];
    float origin[kRows];
    LOCKSTEP_UNROLL
    for (int quad = 0; quad < 4; ++quad) {
      x[quad] = group.read(stream, quad);
      added[quad] = group.read(branch, quad);
    }
    LOCKSTEP_UNROLL
    for (int r = 0; r < kRows; ++r)
      origin[r] = group.first_of_row(stream, r) + group.first_of_row(branch, r);
    group.each([&](int, int quad, int i) {
      x[quad][i] += added[quad][i];
      if (i == 3 && sum != nullptr && group.has(quad))
        write_vector(sum, group.offset(quad), x[quad]);
    });

    Floats<kRows> totals{}, squares{};
    group.each([&](int r, int quad, int i) {
      x[quad][i] = group.has(quad) ? x[quad][i] - origin[r] : 0;
      totals[r] += x[quad][i];
    });
    totals = block.reduce<op::Add>(totals);
    group.each([&](int r, int quad, int i) {
      x[quad][i] = group.has(quad) ? x[quad][i] - totals[r] * share : 0;
      squares[r] = __fmaf_rn(x[quad][i], x[quad][i], squares[r]);
    });
    squares = block.reduce<op::Add>(squares);

    LOCKSTEP_UNROLL
    for (int quad = 0; quad < 4; ++quad) {
      if (!group.has(quad)) continue;
      const int r = quad / kQuads;
      const float inverse_std = rsqrtf(__fmaf_rn(squares[r], share, norm.eps));
      if (group.column(quad) == 0) {
        norm.mean[group.first_row + r] = totals[r] * share;
        norm.inverse_std[group.first_row + r] = inverse_std;
      }
      const Floats<4> weight = group.weights(norm.weight, quad);
      Floats<4> out = read_vector<4>(norm.bias, group.column(quad), norm.bias != nullptr);
      LOCKSTEP_UNROLL
      for (int i = 0; i < 4; ++i) out[i] = __fmaf_rn(x[quad][i] * inverse_std, weight[i], out[i]);
      write_vector(y, group.offset(quad), to_halves(out));
    }
  }
}

// The rows go to `pieces` blocks in turn. Each leaves its sums of dweight, and then of dbias.
template <int kQuads>
LOCKSTEP_KERNEL fast_layer_norm_backward_kernel(LayerNorm norm, const float* sum,
                                                const BFloat16* dy, Output dx, float* partial) {
  constexpr int kRows = RowGroup<kQuads>::kRows;
  const int64_t width = norm.rows.width;
  const float share = 1 / static_cast<float>(width);
  RowGroup<kQuads> group{norm.rows, int64_t{blockIdx.x} * kRows};
  Floats<4> weight[kQuads], dweight[kQuads]{}, dbias[kQuads]{};
  LOCKSTEP_UNROLL
  for (int quad = 0; quad < kQuads; ++quad) weight[quad] = group.weights(norm.weight, quad);

  for (; group.has_row(0); group.first_row += int64_t{gridDim.x} * kRows) {
    Floats<4> x[4], gradient[4];
    Halves<4> seed[4];
    float origin[kRows], mean[kRows], inverse_std[kRows];
    LOCKSTEP_UNROLL
    for (int quad = 0; quad < 4; ++quad) {
      x[quad] = group.read(sum, quad);
      seed[quad] = group.read(dy, quad);
      gradient[quad] = group.read(dx.accumulate ? dx.data : nullptr, quad);
    }
    LOCKSTEP_UNROLL
    for (int r = 0; r < kRows; ++r) {
      origin[r] = group.first_of_row(sum, r);
      mean[r] = group.has_row(r) ? norm.mean[group.first_row + r] : 0;
      inverse_std[r] = group.has_row(r) ? norm.inverse_std[group.first_row + r] : 0;
    }

    // Per row: the sum of the normalized input's gradient, and of its product with that input.
    Floats<2 * kRows> moments{};
    group.each([&](int r, int quad, int i) {
      const int q = quad % kQuads;
      x[quad][i] = group.has(quad) ? (x[quad][i] - origin[r] - mean[r]) * inverse_std[r] : 0;
      const float scaled = seed[quad][i] * weight[q][i];
      moments[2 * r] += scaled;
      moments[2 * r + 1] = __fmaf_rn(scaled, x[quad][i], moments[2 * r + 1]);
      dweight[q][i] = __fmaf_rn(seed[quad][i], x[quad][i], dweight[q][i]);
      dbias[q][i] += seed[quad][i];
    });
    if (dx.data == nullptr) continue;
    moments = Team{kThreads}.reduce<op::Add>(moments);
    group.each([&](int r, int quad, int i) {
      const float centered = seed[quad][i] * weight[quad % kQuads][i] - moments[2 * r] * share;
      const float own = __fmaf_rn(-moments[2 * r + 1] * share, x[quad][i], centered);
      gradient[quad][i] = __fmaf_rn(own, inverse_std[r], gradient[quad][i]);
      if (i == 3 && group.has(quad)) write_vector(dx.data, group.offset(quad), gradient[quad]);
    });
  }

  LOCKSTEP_UNROLL
  for (int quad = 0; quad < kQuads; ++quad) {
    if (group.column(quad) >= width) continue;
    write_vector(partial, blockIdx.x * 2 * width + group.column(quad), dweight[quad]);
    write_vector(partial, (blockIdx.x * 2 + 1) * width + group.column(quad), dbias[quad]);
  }
}

struct WriteWeightThenBias {
  int64_t width;
  Output dweight, dbias;

  LOCKSTEP_DEVICE void operator()(int64_t index, float sum) const {
    const Output out = index < width ? dweight : dbias;
    if (out.data != nullptr) store_one(out, index < width ? index : index - width, sum);
  }
};

// Calls `body` with the quads that a thread needs of each row, as a constant.
template <class Body>
void with_quads_for(int64_t width, const Body& body) {
  static_assert(kWidestFastNorm == 16 * kThreads);
  if (width <= 4 * kThreads) return body(std::integral_constant<int, 1>{});
  if (width <= 8 * kThreads) return body(std::integral_constant<int, 2>{});
  body(std::integral_constant<int, 4>{});
}

void fast_layer_norm(const Context& context, const LayerNorm& norm, const float* stream,
                     const BFloat16* branch, float* sum, BFloat16* y) {
  with_quads_for(norm.rows.width, [&](auto quads) {
    constexpr int kQuads = decltype(quads)::value;
    launch(context, ceil_div(norm.rows.count, RowGroup<kQuads>::kRows) * kThreads,
           fast_layer_norm_kernel<kQuads>, norm, stream, branch, sum, y);
  });
}

void fast_layer_norm_backward(const Context& context, const LayerNorm& norm, const float* sum,
                              const BFloat16* dy, Output dx, Output dweight, Output dbias) {
  // It sets the order of the column sums, so it must not follow the number of processors.
  constexpr int64_t kMostPieces = 512;
  const int64_t width = norm.rows.width;
  const auto room = static_cast<int64_t>(context.workspace_bytes / sizeof(float)) / (2 * width);
  float* partial = static_cast<float*>(context.workspace);
  Extent sums{1, 0, 2 * width};
  const auto lock = lock_workspace();
  with_quads_for(width, [&](auto quads) {
    constexpr int kQuads = decltype(quads)::value;
    const int64_t groups = ceil_div(norm.rows.count, RowGroup<kQuads>::kRows);
    sums.length = smaller(groups, smaller(kMostPieces, room));
    launch_grid(context, dim3(static_cast<unsigned>(sums.length)),
                fast_layer_norm_backward_kernel<kQuads>, norm, sum, dy, dx, partial);
  });
  if (dweight.data == nullptr && dbias.data == nullptr) return;
  reduce_pieces<op::Add>(context, sums, 1, 0.f, ReadArray<float>{partial, sums},
                         WriteWeightThenBias{width, dweight, dbias});
}

}  // namespace

void add_fast_layer_norm(FastTable& table) {
  table.layer_norm = fast_layer_norm;
  table.layer_norm_backward = fast_layer_norm_backward;
}

}  // namespace lockstep::kernels::cuda
