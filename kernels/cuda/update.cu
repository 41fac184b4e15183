// An optimizer step for all parameters, in one sweep. Grid rows take segments, and the blocks of a
// row share their segment's elements.
#include <new>

#include "lockstep/kernels/cuda/launch.cuh"

namespace lockstep::kernels::cuda {
namespace {

constexpr int64_t kElementsPerBlock = 4 * 4 * kThreads;

LOCKSTEP_DEVICE float gradient_scale_of(const Sweep& sweep) {
  return sweep.gradient_scale != nullptr ? *sweep.gradient_scale : 1;
}

template <class Step>
LOCKSTEP_DEVICE void update_quad(const Step& step, const Segment& segment, float scale,
                                 int64_t at) {
  constexpr bool kIsAdam = std::is_same_v<Step, AdamStep>;
  const int64_t left = segment.count - at;
  const Quad<float> gradient = load(segment.gradient + at, left);
  Quad<float> value = load(segment.value + at, left), first{};
  if (segment.first != nullptr) first = load(segment.first + at, left);
  if constexpr (kIsAdam) {
    Quad<float> second = load(segment.second + at, left);
    for (int i = 0; i < 4; ++i) step.apply(value[i], gradient[i] * scale, first[i], second[i]);
    store(segment.second + at, left, second);
  } else {
    for (int i = 0; i < 4; ++i) step.apply(value[i], gradient[i] * scale, first[i]);
  }
  if (segment.first != nullptr) store(segment.first + at, left, first);
  store(segment.value + at, left, value);
  if (segment.rounded != nullptr) store(segment.rounded, at, left, value);
}

template <class Step>
LOCKSTEP_KERNEL update_kernel(Sweep sweep) {
  // Adam's powers are slow doubles, so one thread works them out for its block.
  __shared__ Quad<float> step_memory[(sizeof(Step) + 15) / 16];
  const float scale = gradient_scale_of(sweep);
  const int64_t first = blockIdx.x * kElementsPerBlock;
  for (const int64_t index : Steps{blockIdx.y, sweep.segment_count, gridDim.y}) {
    const Segment segment = sweep.segments[index];
    if (first >= segment.count || !takes_step(segment, scale)) continue;
    __syncthreads();
    if (threadIdx.x == 0) {
      const GroupSettings& group = sweep.groups[segment.group];
      if constexpr (std::is_same_v<Step, AdamStep>) {
        new (step_memory) Step(group, sweep.steps[index] + 1, sweep.rule == UpdateRule::adamw);
      } else {
        new (step_memory) Step(group, sweep.steps[index] + 1);
      }
    }
    __syncthreads();
    const Step step = *reinterpret_cast<const Step*>(step_memory);
    for (const int64_t start : Steps{first, segment.count, gridDim.x * kElementsPerBlock}) {
      const int64_t end = smaller(segment.count, start + kElementsPerBlock);
      for (const int64_t at : Steps{start + 4 * threadIdx.x, end, 4 * kThreads}) {
        update_quad(step, segment, scale, at);
      }
    }
  }
}

// A launch of its own, as every block of the sweep must have read the old count.
LOCKSTEP_KERNEL count_steps_kernel(Sweep sweep) {
  for (const int64_t index : jobs(sweep.segment_count)) {
    if (takes_step(sweep.segments[index], gradient_scale_of(sweep))) ++sweep.steps[index];
  }
}

void update(const Context& context, const Sweep& sweep) {
  if (sweep.segment_count == 0) return;
  const int64_t wanted = larger(ceil_div(sweep.longest_segment, kElementsPerBlock), 1);
  const dim3 grid(static_cast<unsigned>(smaller(wanted, max_blocks() / 8)),
                  static_cast<unsigned>(smaller(sweep.segment_count, 65535)));
  launch_grid(context, grid,
              sweep.rule == UpdateRule::sgd ? update_kernel<SgdStep> : update_kernel<AdamStep>,
              sweep);
  launch(context, sweep.segment_count, count_steps_kernel, sweep);
}

LOCKSTEP_KERNEL step_scale_kernel(StepScale scale) {
  if (threadIdx.x == 0) scale.work_out();
}

void step_scale(const Context& context, const StepScale& scale) {
  launch(context, 1, step_scale_kernel, scale);
}

}  // namespace

void add_update(Table& table) {
  table.step_scale = step_scale;
  table.update = update;
}

}  // namespace lockstep::kernels::cuda
