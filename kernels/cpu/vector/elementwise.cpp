// Kernels that treat each element alone: the functors of detail/, dropout, and the optimizer.
#include "lockstep/kernels/cpu/vector/simd.h"
#include "lockstep/kernels/cpu/walk.h"
#include "lockstep/kernels/detail/philox.h"

namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {
namespace {

// Calls body(i, lanes) for each vector of [0, count), in parallel.
template <class Body>
void each_element(int64_t count, const Body& body) {
  each_stretch(count, 1, [&](int64_t begin, int64_t length) {
    const Body local = body;  // Stores cannot alias a local, so its captures stay in registers.
    each_vector(length, [&](int64_t i, auto lanes) LOCKSTEP_LOOP { local(begin + i, lanes); });
  });
}

void unary(const Context&, UnaryOps::Id id, float parameter, int64_t count, const float* x,
           float* y) {
  UnaryOps::visit(id, [&]<class Op>(Op) {
    each_element(count, [=](int64_t i, auto lanes) LOCKSTEP_LOOP {
      lanes.set(y + i, Op::value(lanes.get(x + i), parameter));
    });
  });
}

void unary_backward(const Context&, UnaryOps::Id id, float parameter, int64_t count,
                    const float* kept, const float* dy, Output dx) {
  UnaryOps::visit(id, [&]<class Op>(Op) {
    each_element(count, [=](int64_t i, auto lanes) LOCKSTEP_LOOP {
      put(dx, i, lanes, Op::gradient(lanes.get(dy + i), lanes.get(kept + i), parameter));
    });
  });
}

void binary(const Context&, BinaryOps::Id id, const Walk<3>& walk, DType dtype, void* out,
            const void* a, const void* b) {
  const int last = walk.dims - 1;
  if (dtype != DType::f32 || walk.stride[0][last] != 1 || walk.stride[1][last] > 1 ||
      walk.stride[2][last] > 1) {
    return strided_binary(id, walk, dtype, out, a, b);
  }
  BinaryOps::visit(id, [&]<class Op>(Op) {
    // Losses and scales are single numbers, and a load has to wait for a masked store.
    if (walk.count == 1) {
      *static_cast<float*>(out) =
          Op::value(*static_cast<const float*>(a), *static_cast<const float*>(b));
      return;
    }
    for_each_run(walk, [&](const Run<3>& run) {
      float* result = static_cast<float*>(out) + run.start[0];
      const float* left = static_cast<const float*>(a) + run.start[1];
      const float* right = static_cast<const float*>(b) + run.start[2];
      const bool left_moves = run.stride[1] == 1, right_moves = run.stride[2] == 1;
      const Vec left_value(*left), right_value(*right);
      each_vector(run.length, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
        lanes.set(result + i, Op::value(left_moves ? lanes.get(left + i) : left_value,
                                        right_moves ? lanes.get(right + i) : right_value));
      });
    });
  });
}

void dropout(const Context&, const Dropout& shape, const float* x, Output y) {
  const uint64_t key = derive_key(*shape.key, shape.site);
  const int64_t width = shape.rows.width;
  const Vec probability(shape.probability), survival(1 - shape.probability);
  each_row(shape.rows.count, 8 * width, [&](int64_t row) {
    each_vector(width, [&](int64_t j, auto lanes) LOCKSTEP_LOOP {
      float draws[kLanes];
      for (int lane = 0; lane < kLanes; lane += 4) {
        const RandomBlock block = philox(key, shape.first_row + row, (j + lane) / 4);
        for (int word = 0; word < 4; ++word) draws[lane + word] = unit_float(block.word[word]);
      }
      const int64_t i = row * width + j;
      const Vec value = lanes.get(x + i);
      put(y, i, lanes, select(load(draws) < probability, dropped(value), value / survival));
    });
  });
}

void update_with_sgd(Segment segment, SgdStep rule, Vec scale) {
  each_element(segment.count, [=](int64_t i, auto lanes) LOCKSTEP_LOOP {
    Vec value = lanes.get(segment.value + i);
    Vec velocity = rule.momentum != 0 ? lanes.get(segment.first + i) : Vec(0.f);
    rule.apply(value, lanes.get(segment.gradient + i) * scale, velocity);
    lanes.set(segment.value + i, value);
    if (rule.momentum != 0) lanes.set(segment.first + i, velocity);
  });
}

void update_with_adam(Segment segment, AdamStep rule, Vec scale) {
  each_element(segment.count, [=](int64_t i, auto lanes) LOCKSTEP_LOOP {
    Vec value = lanes.get(segment.value + i);
    Vec first = lanes.get(segment.first + i), second = lanes.get(segment.second + i);
    rule.apply(value, lanes.get(segment.gradient + i) * scale, first, second);
    lanes.set(segment.value + i, value);
    lanes.set(segment.first + i, first);
    lanes.set(segment.second + i, second);
  });
}

void update(const Context&, const Sweep& sweep) {
  const float scale = sweep.gradient_scale != nullptr ? *sweep.gradient_scale : 1;
  for (int64_t i = 0; i < sweep.segment_count; ++i) {
    const Segment& segment = sweep.segments[i];
    if (!takes_step(segment, scale)) continue;
    const GroupSettings& group = sweep.groups[segment.group];
    const int64_t step = ++sweep.steps[i];
    if (sweep.rule == UpdateRule::sgd) {
      update_with_sgd(segment, SgdStep(group, step), Vec(scale));
    } else {
      update_with_adam(segment, AdamStep(group, step, sweep.rule == UpdateRule::adamw), Vec(scale));
    }
  }
}

}  // namespace

void add_elementwise_kernels(Table& table) {
  table.unary = unary;
  table.unary_backward = unary_backward;
  table.binary = binary;
  table.dropout = dropout;
  table.step_scale = [](const Context&, const StepScale& scale) { scale.work_out(); };
  table.update = update;
}

void add_vector_kernels(Table& table) {
  add_elementwise_kernels(table);
  add_reduce_kernels(table);
  add_gemm_kernel(table);
  add_row_kernels(table);
  add_attention_kernels(table);
  add_transformer_kernels(table);
  add_conv_kernels(table);
  add_pool_kernels(table);
  add_lstm_kernels(table);
  add_batch_norm_kernels(table);
}

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
