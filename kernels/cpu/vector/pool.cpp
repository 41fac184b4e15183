// Max and average pooling.
#include "lockstep/kernels/cpu/vector/transpose.h"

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

// A vector of planes at a time, turned so that each lane has one. A winner's position rides in the
// bits of a float, which are only ever moved.
void pool_planes(const Pool& shape, int64_t planes, const float* x, float* y, int32_t* winners) {
  const int64_t area = shape.y.in * shape.x.in, outputs = shape.y.out * shape.x.out;
  float* pixels = scratch(Scratch::task, (area + 2 * outputs) * kLanes);
  float *results = pixels + area * kLanes, *positions = results + outputs * kLanes;
  transpose_padded(x, area, planes, area, pixels, kLanes);
  const Vec window_size(static_cast<float>(shape.y.kernel * shape.x.kernel));
  for (int64_t row = 0, i = 0; row < shape.y.out; ++row) {
    for (int64_t column = 0; column < shape.x.out; ++column, i += kLanes) {
      Vec result(0.f), winner(0.f);
      bool is_first = true;
      each_in_window(shape, row, column, [&](int64_t position) LOCKSTEP_LOOP {
        const Vec value = load(pixels + position * kLanes);
        if (shape.average) return void(result = result + value);
        const Vec here(__builtin_bit_cast(float, static_cast<int32_t>(position)));
        const Vec larger = is_first ? value : op::Max::value(result, value);
        // Once there is a NaN, only another takes over.
        const Vec kept = select(is_number(value), winner, here);
        winner = is_first ? here : select(result < value, here, kept);
        result = larger;
        is_first = false;
      });
      store(results + i, shape.average ? result / window_size : result);
      store(positions + i, winner);
    }
  }
  transpose_unpadded(results, kLanes, outputs, planes, {y}, outputs);
  if (!shape.average)
    transpose_unpadded(positions, kLanes, outputs, planes, {reinterpret_cast<float*>(winners)},
                       outputs);
}

void pool(const Context&, const Pool& shape, const float* x, float* y, int32_t* winners) {
  const int64_t area = shape.y.in * shape.x.in, outputs = shape.y.out * shape.x.out;
  each_row(divide_up(shape.planes, kLanes), kLanes * area, [&](int64_t group) {
    const int64_t first = group * kLanes;
    pool_planes(shape, lesser(kLanes, shape.planes - first), x + first * area, y + first * outputs,
                shape.average ? nullptr : winners + first * outputs);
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
