// Rotary positions and the gated activation.
#include "lockstep/kernels/cuda/launch.cuh"

namespace lockstep::kernels::cuda {
namespace {

// A job is one pair of one head.
LOCKSTEP_KERNEL rotary_kernel(Rotary shape, int64_t count, const float* x, Output y) {
  for (const int64_t n : jobs(count)) {
    const int64_t head = n / shape.pairs, pair = n % shape.pairs;
    const int64_t angle = head / shape.heads % shape.positions * shape.pairs + pair;
    const int64_t at = head * 2 * shape.pairs + pair;
    const float cosine = shape.cos[angle], sine = shape.sin[angle] * shape.direction;
    const float first = x[at], second = x[at + shape.pairs];
    store_one(y, at, first * cosine - second * sine);
    store_one(y, at + shape.pairs, second * cosine + first * sine);
  }
}

void rotary(const Context& context, const Rotary& shape, const float* x, Output y) {
  const int64_t count = shape.batch * shape.positions * shape.heads * shape.pairs;
  launch(context, count, rotary_kernel, shape, count, x, y);
}

LOCKSTEP_KERNEL swiglu_kernel(int64_t count, const float* gate, const float* up, float* y) {
  for (const int64_t n : jobs(count)) y[n] = gate[n] * op::Sigmoid::value(gate[n], 0) * up[n];
}

void swiglu(const Context& context, int64_t count, const float* gate, const float* up, float* y) {
  launch(context, count, swiglu_kernel, count, gate, up, y);
}

LOCKSTEP_KERNEL swiglu_backward_kernel(int64_t count, const float* gate, const float* up,
                                       const float* dy, Output dgate, Output dup) {
  for (const int64_t n : jobs(count)) {
    const float x = gate[n], s = op::Sigmoid::value(x, 0), gradient = dy[n];
    if (dgate.data != nullptr) store_one(dgate, n, gradient * up[n] * (s + x * s * (1 - s)));
    if (dup.data != nullptr) store_one(dup, n, gradient * (x * s));
  }
}

void swiglu_backward(const Context& context, int64_t count, const float* gate, const float* up,
                     const float* dy, Output dgate, Output dup) {
  launch(context, count, swiglu_backward_kernel, count, gate, up, dy, dgate, dup);
}

}  // namespace

void add_transformer(Table& table) {
  table.rotary = rotary;
  table.swiglu = swiglu;
  table.swiglu_backward = swiglu_backward;
}

}  // namespace lockstep::kernels::cuda
