// Reductions. The order of every sum follows from the shape alone.
#include "lockstep/kernels/cpu/vector/column_sums.h"

namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {
namespace {

template <bool kSquares>
float long_sum(const float* x, int64_t count) {
  return sum_over(count, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
    const Vec value = lanes.get(x + i);
    return kSquares ? value * value : value;
  });
}

template <class Op>
float reduce_row(const float* x, int64_t count) {
  if (count == 1) return *x;
  if constexpr (std::is_same_v<Op, op::Add>) return long_sum<false>(x, count);
  Vec best(x[0]);
  each_vector(count, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
    best = Op::value(best, lanes.pad(lanes.get(x + i), x[0]));
  });
  float values[kLanes], result = x[0];
  store(values, best);
  for (float value : values) result = Op::value(result, value);
  // Of zeros with both signs the first wins, whichever lanes they were in.
  for (int64_t i = 0; result == 0 && i < count; ++i) {
    if (x[i] == 0) return x[i];
  }
  return result;
}

// A few rows at a time, which reads memory nearly in order and keeps the rounding small.
template <class Op>
void reduce_columns(const float* x, int64_t rows, int64_t stride, int64_t columns, Output out) {
  constexpr int64_t kRowsAtOnce = 8;
  for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
    const int64_t end = lesser(first + kRowsAtOnce, rows);
    each_vector(columns, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
      Vec result = lanes.get(x + first * stride + i);
      for (int64_t row = first + 1; row < end; ++row)
        result = Op::value(result, lanes.get(x + row * stride + i));
      lanes.set(out.data + i,
                first > 0 || out.accumulate ? Op::value(lanes.get(out.data + i), result) : result);
    });
  }
}

template <class Op>
void reduce_floats(Extent extent, const float* x, Output out) {
  const int64_t length = extent.length, inner = extent.inner;
  if (inner == 1) {
    return each_row(extent.outer, length, [&](int64_t row) {
      const float result = reduce_row<Op>(x + row * length, length);
      out.data[row] = out.accumulate ? out.data[row] + result : result;
    });
  }
  each_row(extent.outer, length * inner, [&](int64_t block) {
    each_stretch(inner, length, [&](int64_t begin, int64_t columns) {
      const auto reduce_part = [&](Block part, ColumnSums sums) {
        reduce_columns<Op>(x + (block * length + part.row) * inner + part.column, part.rows, inner,
                           part.columns, sums.first);
      };
      const Block whole{0, length, begin, columns};
      const ColumnSums results{{out.data + block * inner + begin, out.accumulate}};
      if constexpr (std::is_same_v<Op, op::Add>) {
        sum_by_halves(whole, results, reduce_part);
      } else {
        reduce_part(whole, results);
      }
    });
  });
}

void reduce(const Context&, ReduceOps::Id id, Extent extent, DType dtype, const void* x, void* out,
            bool accumulate) {
  if (extent.length == 0) {
    if (!accumulate) memset(out, 0, extent.outer * extent.inner * (dtype == DType::i64 ? 8 : 4));
  } else if (dtype == DType::i64) {
    integer_reduce(id, extent, static_cast<const int64_t*>(x), static_cast<int64_t*>(out),
                   accumulate);
  } else {
    ReduceOps::visit(id, [&]<class Op>(Op) {
      reduce_floats<Op>(extent, static_cast<const float*>(x),
                        {static_cast<float*>(out), accumulate});
    });
  }
}

void sum_squares(const Context&, int64_t count, const float* x, Output sum) {
  const float before = sum.accumulate ? *sum.data : 0;
  if (count <= kGrain) return void(*sum.data = before + long_sum<true>(x, count));
  const int64_t chunks = divide_up(count, kGrain);
  float* partial = scratch(Scratch::shared, chunks);
  each_row(chunks, kGrain / 2, [&](int64_t chunk) {
    partial[chunk] = long_sum<true>(x + chunk * kGrain, lesser(kGrain, count - chunk * kGrain));
  });
  *sum.data = before + long_sum<false>(partial, chunks);
}

}  // namespace

void add_reduce_kernels(Table& table) {
  table.reduce = reduce;
  table.sum_squares = sum_squares;
}

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
