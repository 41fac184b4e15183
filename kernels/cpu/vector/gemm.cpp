// Matrix products of any size: cut among threads, and into blocks that fit the cache.
#include "lockstep/kernels/cpu/vector/tiles.h"

namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {
namespace {

// A block of the right matrix takes about 256 KiB, for L2. A strip of the left one stays in L1.
constexpr int64_t kBlockDepth = 272, kBlockColumns = 256, kBlockRows = 8 * kTileRows;
constexpr int64_t kMultiplyAddsPerElement = 8;  // To compare a product's cost with kGrain.

float* advanced(float* pointer, int64_t offset) {
  return pointer != nullptr ? pointer + offset : nullptr;
}

void apply_gelu(int64_t rows, int64_t columns, const Destination& c, float* out) {
  const float* in = c.data;
  for (int64_t row = 0; row < rows; ++row, in += c.row_step, out += c.row_step) {
    each_vector(columns, [&](int64_t j, auto lanes) LOCKSTEP_LOOP {
      lanes.set(out + j, op::GeluTanh::value(lanes.get(in + j), 0));
    });
  }
}

// Read in place, a transposed left matrix would fall into a few sets of the cache. This copies some
// of its rows close together.
Strided gather_rows(const Strided& a, int64_t rows, int64_t depth, float* memory) {
  for (int64_t k = 0; k < depth; ++k) {
    const float* from = a.from(0, k).data;
    each_vector(rows, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
      LOCKSTEP_PREFETCH(from + kBlockRows + i, 0, 2);  // For the next call, into L2.
      store(memory + k * kBlockRows + i, lanes.get(from + i));
    });
  }
  return {memory, 1, kBlockRows};
}

void multiply_block(int64_t rows, int64_t columns, int64_t depth, const Strided& a, const Panels& b,
                    const Destination& c, float* gelu, float* memory) {
  const bool gathers = a.column_step > kBlockRows && columns > kPanel;
  for (int64_t row = 0; row < rows; row += kBlockRows) {
    const int64_t height = lesser(kBlockRows, rows - row);
    const Strided left = a.from(row, 0);
    multiply(height, columns, depth, gathers ? gather_rows(left, height, depth, memory) : left, b,
             c.from(row, 0));
    if (gelu != nullptr) apply_gelu(height, columns, c.from(row, 0), gelu + row * c.row_step);
  }
}

// One product of the batch. bf16 is widened into `wide`, which has room for rows * columns.
LOCKSTEP_INLINE Strided operand(const Matrix& matrix, DType dtype, int64_t index, int64_t rows,
                                int64_t columns, float* wide) {
  Strided stored{wide, matrix.leading, 1};
  if (dtype == DType::f32) {
    stored.data = static_cast<const float*>(matrix.data) + index * matrix.batch_stride;
  } else {
    const BFloat16* narrow =
        static_cast<const BFloat16*>(matrix.data) + index * matrix.batch_stride;
    const int64_t width = stored.row_step = matrix.transposed ? rows : columns;
    each_row(matrix.transposed ? columns : rows, width, [&](int64_t row) {
      for (int64_t j = 0; j < width; ++j)
        wide[row * width + j] = convert<float>(narrow[row * matrix.leading + j]);
    });
  }
  return matrix.transposed ? stored.transposed() : stored;
}

// The products of `row` with several others. Element k goes to partial sum k % 16 at any width.
template <int kCount>
LOCKSTEP_INLINE void dot_each(int64_t depth, const float* row, const float* (&others)[kCount],
                              float (&results)[kCount]) {
  constexpr int kChains = 16 / kLanes;
  Vec sums[kCount][kChains];
  LOCKSTEP_UNROLL for (int i = 0; i < kCount * kChains; ++i) sums[i / kChains][i % kChains] =
      Vec(0.f);
  const auto add = [&](int chain, int64_t k, auto lanes) LOCKSTEP_LOOP {
    LOCKSTEP_UNROLL for (int i = 0; i < kCount; ++i) sums[i][chain] =
        sums[i][chain] + lanes.get(row + k) * lanes.get(others[i] + k);
  };
  for (int64_t k = 0; k < depth;) {
    LOCKSTEP_UNROLL for (int chain = 0; chain < kChains; ++chain, k += kLanes) {
      if (k + kLanes <= depth) {
        add(chain, k, Whole{});
      } else if (k < depth) {
        add(chain, k, Tail{depth - k});
      }
    }
  }
  LOCKSTEP_UNROLL for (int i = 0; i < kCount; ++i) {
    LOCKSTEP_UNROLL for (int half = kChains / 2; half > 0; half /= 2) {
      LOCKSTEP_UNROLL for (int c = 0; c < half; ++c) sums[i][c] = sums[i][c] + sums[i][c + half];
    }
    results[i] = lane_sum(sums[i][0]);
  }
}

// One row by a linear layer's weights, as for each token of a generated text. Memory sets the pace,
// so the weights are not packed. They are read once, in a few streams, since a core fetches only so
// much ahead of each.
void multiply_row(int64_t columns, int64_t depth, const float* row, const Strided& b,
                  const Destination& c, float* gelu) {
  constexpr int kStreams = 4;
  each_stretch(columns, depth, [&](int64_t first, int64_t count) {
    const int64_t part = divide_up(count, kStreams), end = first + count;
    for (int64_t start = first; start < first + part; ++start) {
      const float* weights[kStreams];
      float sums[kStreams];
      LOCKSTEP_UNROLL for (int i = 0; i < kStreams; ++i) weights[i] =
          b.from(0, lesser(start + i * part, end - 1)).data;
      dot_each(depth, row, weights, sums);
      for (int64_t i = 0, j = start; j < end; ++i, j += part) {
        float sum = c.accumulate ? c.data[j] + sums[i] : sums[i];
        if (c.bias != nullptr) sum += c.bias[j];
        c.data[j] = c.relu ? op::Relu::value(sum, 0) : sum;
      }
    }
    if (gelu != nullptr) apply_gelu(1, count, c.from(0, first), gelu + first);
  });
}

void multiply_one(const Gemm& product, int64_t index) {
  const int64_t m = product.m, n = product.n, k = product.k;
  float* wide = product.operands == DType::bf16 ? scratch(Scratch::shared, (m + n) * k) : nullptr;
  const Strided a = operand(product.a, product.operands, index, m, k, wide);
  const Strided b = operand(product.b, product.operands, index, k, n, advanced(wide, m * k));
  float *out = product.c.data + index * m * n,
        *before = advanced(product.before_activation, index * m * n);
  float* gelu = product.activation == Activation::gelu_tanh ? out : nullptr;
  const Destination c{before != nullptr ? before : out, n, product.c.accumulate,
                      product.activation == Activation::relu, product.bias};
  if (m == 1 && a.column_step == 1 && b.row_step == 1) {
    multiply_row(n, k, a.data, b, c, gelu);
  } else if (m > n) {
    parallel_for(divide_up(m, kTileRows), kTileRows * n * k / kMultiplyAddsPerElement,
                 [&](int64_t begin, int64_t end) {
                   const int64_t row = begin * kTileRows;
                   multiply_in_blocks(lesser(end * kTileRows, m) - row, n, k, a.from(row, 0), b,
                                      c.from(row, 0), advanced(gelu, row * n));
                 });
  } else {
    each_stretch(n, m * k / kMultiplyAddsPerElement + k, [&](int64_t column, int64_t columns) {
      multiply_in_blocks(m, columns, k, a, b.from(0, column), c.from(0, column),
                         advanced(gelu, column));
    });
  }
}

void gemm(const Context&, const Gemm& product) {
  each_row(product.batch, product.m * product.n * product.k / kMultiplyAddsPerElement,
           [&](int64_t index) { multiply_one(product, index); });
}

}  // namespace

void multiply_in_blocks(int64_t rows, int64_t columns, int64_t depth, const Strided& a,
                        const Strided& b, const Destination& c, float* gelu) {
  float* packed = scratch(Scratch::gemm, kBlockDepth * (kBlockColumns + kBlockRows));
  // Even blocks, chosen from the depth alone: they decide the rounding.
  const int64_t blocks = greater(divide_up(depth, kBlockDepth), 1);
  const int64_t block_depth = blocks == 1 ? depth : round_up(divide_up(depth, blocks), 16);
  for (int64_t column = 0; column < columns; column += kBlockColumns) {
    const int64_t width = lesser(kBlockColumns, columns - column);
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t k = block * block_depth, length = lesser(block_depth, depth - k);
      const bool is_last = block + 1 == blocks;
      Destination part = is_last ? c.from(0, column) : Destination{c.data + column, c.row_step};
      part.accumulate = c.accumulate || block > 0;
      multiply_block(
          rows, width, length, a.from(0, k), pack(b.from(k, column), length, width, packed), part,
          is_last ? advanced(gelu, column) : nullptr, packed + kBlockDepth * kBlockColumns);
    }
  }
}

void add_gemm_kernel(Table& table) { table.gemm = gemm; }

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
