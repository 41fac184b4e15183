// Max and average pooling, one plane at a time.
#include "lockstep/kernels/cpu/vector/simd.h"

namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {
namespace {

// Calls visit(position in the plane) for each pixel that a window covers.
template <class Visit>
LOCKSTEP_INLINE void each_in_window(const Pool& pool, int64_t row, int64_t column,
                                    const Visit& visit) {
  const int64_t top = row * pool.y.stride - pool.y.padding,
                left = column * pool.x.stride - pool.x.padding;
  for (int64_t y = greater(top, 0); y < lesser(top + pool.y.kernel, pool.y.in); ++y) {
    for (int64_t x = greater(left, 0); x < lesser(left + pool.x.kernel, pool.x.in); ++x)
      visit(y * pool.x.in + x);
  }
}

// Calls visit(offset of the plane, index of the output, row, column) for each window.
template <class Visit>
void each_window(const Pool& pool, const Visit& visit) {
  const int64_t area = pool.y.in * pool.x.in;
  each_row(pool.planes, 4 * area, [&](int64_t plane) {
    int64_t index = plane * pool.y.out * pool.x.out;
    for (int64_t row = 0; row < pool.y.out; ++row) {
      for (int64_t column = 0; column < pool.x.out; ++column)
        visit(plane * area, index++, row, column);
    }
  });
}

void pool(const Context&, const Pool& shape, const float* x, float* y, int32_t* winners) {
  const auto window_size = static_cast<float>(shape.y.kernel * shape.x.kernel);
  each_window(shape, [&](int64_t plane, int64_t index, int64_t row, int64_t column) {
    float result = 0;
    int64_t winner = -1;
    each_in_window(shape, row, column, [&](int64_t position) LOCKSTEP_LOOP {
      const float value = x[plane + position];
      if (shape.average) {
        result += value;
      } else if (winner < 0 || value > result || value != value) {
        result = value;
        winner = position;
      }
    });
    y[index] = shape.average ? result / window_size : result;
    if (!shape.average) winners[index] = static_cast<int32_t>(winner);
  });
}

void pool_backward(const Context&, const Pool& shape, const int32_t* winners, const float* dy,
                   Output dx) {
  const int64_t area = shape.y.in * shape.x.in, outputs = shape.y.out * shape.x.out;
  const auto window_size = static_cast<float>(shape.y.kernel * shape.x.kernel);
  each_row(shape.planes, area, [&](int64_t plane) {
    float* image = dx.data + plane * area;
    const float* gradient = dy + plane * outputs;
    if (!dx.accumulate) memset(image, 0, area * sizeof(float));
    if (!shape.average) {
      for (int64_t i = 0; i < outputs; ++i) image[winners[plane * outputs + i]] += gradient[i];
      return;
    }
    for (int64_t i = 0; i < outputs; ++i) {
      const float share = gradient[i] / window_size;
      each_in_window(shape, i / shape.x.out, i % shape.x.out,
                     [&](int64_t position) LOCKSTEP_LOOP { image[position] += share; });
    }
  });
}

}  // namespace

void add_pool_kernels(Table& table) {
  table.pool = pool;
  table.pool_backward = pool_backward;
}

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
