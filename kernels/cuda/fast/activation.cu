// What follows a bf16 product, whose epilogue has added the bias. cuBLASLt could apply ReLU too,
// but would hide a NaN. Backward sums the bias's gradient on its way.
#include "lockstep/kernels/cuda/fast/kernels.h"
#include "lockstep/kernels/cuda/fast/vectors.cuh"
#include "lockstep/kernels/cuda/reduce.cuh"

namespace lockstep::kernels::cuda {
namespace {

// As op::GeluTanh, with the card's approximate exponential and division: bf16 shows no difference.
struct FastGelu {
  static constexpr float kLinear = op::GeluTanh::kLinear, kCubic = op::GeluTanh::kCubic;

  static LOCKSTEP_DEVICE float gate(float x) {
    return __fdividef(1, 1 + fast_exp(-x * __fmaf_rn(kCubic, x * x, kLinear)));
  }
  static LOCKSTEP_DEVICE float value(float x, float) { return x * gate(x); }
  static LOCKSTEP_DEVICE float gradient(float dy, float x, float) {
    const float s = gate(x);
    return dy * __fmaf_rn(x * s * (1 - s), __fmaf_rn(3 * kCubic, x * x, kLinear), s);
  }
};

struct NoActivation {
  static LOCKSTEP_DEVICE float gradient(float dy, float, float) { return dy; }
};

template <class Op>
LOCKSTEP_KERNEL activation_kernel(int64_t count, const BFloat16* x, BFloat16* y) {
  for (const int64_t n : jobs(count / 8)) {
    const Halves<8> input = read_vector<8>(x, 8 * n);
    Floats<8> output;
    LOCKSTEP_UNROLL
    for (int i = 0; i < 8; ++i) output[i] = Op::value(input[i], 0);
    write_vector(y, 8 * n, to_halves(output));
  }
}

void activate_halves(const Context& context, Activation activation, int64_t count,
                     const BFloat16* x, BFloat16* y) {
  launch(context, count / 8,
         activation == Activation::relu ? activation_kernel<op::Relu> : activation_kernel<FastGelu>,
         count, x, y);
}

constexpr int kStripColumns = 8 * kWarp, kStripWarps = kThreads / kWarp;

// A thread's 8 columns, in every `stride`-th row from `first` on. Returns their sums.
template <class Op, class T>
LOCKSTEP_DEVICE Floats<8> gradient_of_columns(const ProductGradient& g, int64_t column,
                                              int64_t first, int64_t stride) {
  // Loaded ahead by hand: as dz may be dy, the compiler cannot move a load above a store.
  constexpr int kAhead = 4;
  const int64_t leading = padded_width(g.rows.width);
  Floats<8> sums{};
  for (const int64_t start : Steps{first, g.rows.count, kAhead * stride}) {
    Vector<T, 8> dy[kAhead];
    Halves<8> kept[kAhead];
    LOCKSTEP_UNROLL
    for (int n = 0; n < kAhead; ++n) {
      const int64_t row = start + n * stride, at = row * leading + column;
      dy[n] = read_vector<8>(static_cast<const T*>(g.dy), at, row < g.rows.count);
      kept[n] = read_vector<8>(g.kept, at, row < g.rows.count && g.kept != nullptr);
    }
    LOCKSTEP_UNROLL
    for (int n = 0; n < kAhead; ++n) {
      const int64_t row = start + n * stride;
      Floats<8> dz;
      LOCKSTEP_UNROLL
      for (int i = 0; i < 8; ++i) dz[i] = Op::gradient(dy[n][i], kept[n][i], 0);
      sums = sums + dz;
      if (g.dz != nullptr && row < g.rows.count)
        write_vector(g.dz, row * leading + column, to_halves(dz));
    }
  }
  return sums;
}

// A block takes a strip of columns in one piece of the rows, and leaves its sums in `partial`.
template <class Op, class T>
LOCKSTEP_KERNEL product_gradient_kernel(ProductGradient g, int64_t pieces, float* partial) {
  __shared__ Floats<8> of_warp[kStripWarps][kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int64_t leading = padded_width(g.rows.width), strips = ceil_div(leading, kStripColumns);
  for (const int64_t job : jobs(pieces * strips, kThreads)) {
    const int64_t piece = job / strips, first_column = job % strips * kStripColumns;
    Floats<8> sums{};
    if (const int64_t column = first_column + 8 * lane; column < leading) {
      sums =
          gradient_of_columns<Op, T>(g, column, piece * kStripWarps + warp, pieces * kStripWarps);
    }
    if (partial == nullptr) continue;
    of_warp[warp][lane] = sums;
    __syncthreads();
    if (const int64_t column = first_column + threadIdx.x; column < g.rows.width) {
      float total = 0;
      for (const auto& lanes : of_warp) total += lanes[threadIdx.x / 8][threadIdx.x % 8];
      partial[piece * g.rows.width + column] = total;
    }
    __syncthreads();
  }
}

template <class T>
auto product_gradient_kernel_for(Activation activation) {
  if (activation == Activation::none) return product_gradient_kernel<NoActivation, T>;
  if (activation == Activation::relu) return product_gradient_kernel<op::Relu, T>;
  return product_gradient_kernel<FastGelu, T>;
}

void product_gradient(const Context& context, const ProductGradient& g) {
  constexpr int64_t kRowsPerPiece = 64, kMostPieces = 256;
  int64_t pieces = smaller(ceil_div(g.rows.count, kRowsPerPiece), kMostPieces);
  float* partial = nullptr;
  if (g.dbias.data != nullptr) {
    const auto room = static_cast<int64_t>(context.workspace_bytes / sizeof(float));
    require_at_most(room, g.rows.width, "linear: the size of the bias");
    pieces = smaller(pieces, room / g.rows.width);
    partial = static_cast<float*>(context.workspace);
  }
  const auto lock = lock_workspace();
  launch(context, pieces * ceil_div(padded_width(g.rows.width), kStripColumns) * kThreads,
         g.dy_dtype == DType::f32 ? product_gradient_kernel_for<float>(g.activation)
                                  : product_gradient_kernel_for<BFloat16>(g.activation),
         g, pieces, partial);
  if (partial == nullptr) return;
  const Extent sums{1, pieces, g.rows.width};
  reduce_pieces<op::Add>(context, sums, 1, 0.f, ReadArray<float>{partial, sums},
                         WriteOutput{g.dbias});
}

}  // namespace

void add_fast_activation(FastTable& table) {
  table.activate = activate_halves;
  table.product_gradient = product_gradient;
  // Not the card's capability: a new card may be running code that was built for an old one.
  cudaFuncAttributes code{};
  LOCKSTEP_CUDA(cudaFuncGetAttributes, &code, activation_kernel<FastGelu>);
  table.has_bf16 = code.ptxVersion >= 80;
}

}  // namespace lockstep::kernels::cuda
