// Matrix products of any size: cut among threads, and into blocks that fit the cache.
#include "lockstep/kernels/cpu/vector/tiles.h"

namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {
namespace {

// A block of the right matrix takes about 256 KiB, for L2. A strip of the left one stays in L1.
constexpr int64_t kBlockDepth = 272, kBlockColumns = 256, kBlockRows = 8 * kTileRows;

template <class Op>
LOCKSTEP_INLINE void finish_row(float* row, int64_t columns, const float* bias, float* before) {
  each_vector(columns, [&](int64_t j, auto lanes) LOCKSTEP_LOOP {
    Vec value = lanes.get(row + j);
    if (bias != nullptr) value = value + lanes.get(bias + j);
    if (before != nullptr) lanes.set(before + j, value);
    if constexpr (!std::is_void_v<Op>) value = Op::value(value, 0);
    lanes.set(row + j, value);
  });
}

Epilogue shifted(Epilogue epilogue, int64_t row, int64_t column, int64_t row_step) {
  if (epilogue.bias != nullptr) epilogue.bias += column;
  if (epilogue.before_activation != nullptr) epilogue.before_activation += row * row_step + column;
  return epilogue;
}

void finish(int64_t rows, int64_t columns, Destination c, Epilogue epilogue) {
  if (epilogue.bias == nullptr && epilogue.activation == Activation::none) return;
  for (int64_t i = 0; i < rows; ++i) {
    float* row = c.from(i, 0).data;
    float* before = shifted(epilogue, i, 0, c.row_step).before_activation;
    switch (epilogue.activation) {
      case Activation::none:
        finish_row<void>(row, columns, epilogue.bias, before);
        break;
      case Activation::relu:
        finish_row<op::Relu>(row, columns, epilogue.bias, before);
        break;
      case Activation::gelu_tanh:
        finish_row<op::GeluTanh>(row, columns, epilogue.bias, before);
        break;
    }
  }
}

// Read in place, a transposed left matrix would take a cache line per step of the depth. This
// gathers its strips as [strip][depth][kTileRows].
void gather_strips(Strided a, int64_t rows, int64_t depth, float* strips) {
  for (int64_t k = 0; k < depth; ++k) {
    const float* from = a.from(0, k).data;
    float* to = strips + k * kTileRows;
    int64_t row = 0;
    for (; row + kTileRows <= rows; row += kTileRows)
      memcpy(to + row * depth, from + row, sizeof(float[kTileRows]));
    for (int64_t i = row; i < rows; ++i) to[row * depth + i - row] = from[i];
  }
}

void multiply_block(int64_t rows, int64_t columns, int64_t depth, Strided a, Panels b,
                    Destination c, Epilogue epilogue, float* strips) {
  const bool gathers = a.column_step > kPanel && columns > kPanel;
  for (int64_t row = 0; row < rows; row += kTileRows) {
    const int64_t in_block = row % kBlockRows, height = lesser(kTileRows, rows - row);
    if (gathers && in_block == 0)
      gather_strips(a.from(row, 0), lesser(kBlockRows, rows - row), depth, strips);
    const Strided strip =
        gathers ? Strided{strips + in_block * depth, 1, kTileRows} : a.from(row, 0);
    multiply(height, columns, depth, strip, b, c.from(row, 0));
    finish(height, columns, c.from(row, 0), shifted(epilogue, row, 0, c.row_step));
  }
}

// One product of the batch. bf16 is widened into `wide`, which has room for rows * columns.
Strided operand(const Matrix& matrix, DType dtype, int64_t index, int64_t rows, int64_t columns,
                float* wide) {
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

void multiply_one(const Gemm& product, int64_t index) {
  const int64_t m = product.m, n = product.n, k = product.k;
  const bool widens = product.operands == DType::bf16;
  float* wide = widens ? scratch(Scratch::shared, (m + n) * k) : nullptr;
  const Strided a = operand(product.a, product.operands, index, m, k, wide);
  const Strided b =
      operand(product.b, product.operands, index, k, n, widens ? wide + m * k : nullptr);
  const Destination c{product.c.data + index * m * n, n, product.c.accumulate};
  const Epilogue epilogue =
      shifted({product.bias, product.activation, product.before_activation}, index * m, 0, n);
  constexpr int64_t kMultiplyAddsPerElement = 8;
  if (m > n) {
    parallel_for(divide_up(m, kTileRows), kTileRows * n * k / kMultiplyAddsPerElement,
                 [&](int64_t begin, int64_t end) {
                   const int64_t row = begin * kTileRows;
                   multiply_in_blocks(lesser(end * kTileRows, m) - row, n, k, a.from(row, 0), b,
                                      c.from(row, 0), shifted(epilogue, row, 0, n));
                 });
  } else {
    each_stretch(n, m * k / kMultiplyAddsPerElement + k, [&](int64_t column, int64_t columns) {
      multiply_in_blocks(m, columns, k, a, b.from(0, column), c.from(0, column),
                         shifted(epilogue, 0, column, n));
    });
  }
}

void gemm(const Context&, const Gemm& product) {
  each_row(product.batch, product.m * product.n * product.k / 8,
           [&](int64_t index) { multiply_one(product, index); });
}

}  // namespace

void multiply_in_blocks(int64_t rows, int64_t columns, int64_t depth, Strided a, Strided b,
                        Destination c, Epilogue epilogue) {
  float* packed = scratch(Scratch::gemm, kBlockDepth * (kBlockColumns + kBlockRows));
  float* strips = packed + kBlockDepth * kBlockColumns;
  // Even blocks, chosen from the depth alone: they decide the rounding.
  const int64_t blocks = greater(divide_up(depth, kBlockDepth), 1);
  const int64_t block_depth = blocks == 1 ? depth : round_up(divide_up(depth, blocks), 8);
  for (int64_t column = 0; column < columns; column += kBlockColumns) {
    const int64_t width = lesser(kBlockColumns, columns - column);
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t k = block * block_depth, length = lesser(block_depth, depth - k);
      multiply_block(
          rows, width, length, a.from(0, k), pack(b.from(k, column), length, width, packed),
          {c.data + column, c.row_step, c.accumulate || block > 0},
          block + 1 == blocks ? shifted(epilogue, 0, column, c.row_step) : Epilogue{}, strips);
    }
  }
}

void add_gemm_kernel(Table& table) { table.gemm = gemm; }

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
