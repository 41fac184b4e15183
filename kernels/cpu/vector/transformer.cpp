// Rotary positions and the gated activation. Each is one pass, where the ops would take five.
#include "lockstep/kernels/cpu/vector/simd.h"

namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {
namespace {

void rotary(const Context&, const Rotary& shape, const float* x, Output y) {
  const int64_t half = shape.pairs;
  each_row(shape.batch * shape.positions, 2 * shape.heads * half, [&](int64_t row) {
    const int64_t angles = row % shape.positions * half;
    for (int64_t head = 0; head < shape.heads; ++head) {
      const int64_t start = (row * shape.heads + head) * 2 * half;
      each_vector(half, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
        const Vec cosine = lanes.get(shape.cos + angles + i);
        const Vec sine = lanes.get(shape.sin + angles + i) * Vec(shape.direction);
        const Vec first = lanes.get(x + start + i), second = lanes.get(x + start + half + i);
        put(y, start + i, lanes, first * cosine - second * sine);
        put(y, start + half + i, lanes, second * cosine + first * sine);
      });
    }
  });
}

void swiglu(const Context&, int64_t count, const float* gate, const float* up, float* y) {
  each_stretch(count, 4, [&](int64_t begin, int64_t length) {
    each_vector(length, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
      const Vec x = lanes.get(gate + begin + i);
      lanes.set(y + begin + i, x * op::Sigmoid::value(x, 0) * lanes.get(up + begin + i));
    });
  });
}

void swiglu_backward(const Context&, int64_t count, const float* gate, const float* up,
                     const float* dy, Output dgate, Output dup) {
  each_stretch(count, 4, [&](int64_t begin, int64_t length) {
    each_vector(length, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
      const Vec x = lanes.get(gate + begin + i), s = op::Sigmoid::value(x, 0);
      const Vec gradient = lanes.get(dy + begin + i), factor = lanes.get(up + begin + i);
      if (dgate.data != nullptr)
        put(dgate, begin + i, lanes, gradient * factor * (s + x * s * (Vec(1.f) - s)));
      if (dup.data != nullptr) put(dup, begin + i, lanes, gradient * (x * s));
    });
  });
}

}  // namespace

void add_transformer_kernels(Table& table) {
  table.rotary = rotary;
  table.swiglu = swiglu;
  table.swiglu_backward = swiglu_backward;
}

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
