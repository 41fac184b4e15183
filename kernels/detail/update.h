#pragma once

#include "lockstep/kernels/detail/elementwise.h"

// An optimizer step: its description, and the arithmetic that both back ends share.
namespace lockstep::kernels {

enum class UpdateRule : uint8_t { sgd, adam, adamw };

struct GroupSettings {
  double beta1, beta2;  // 1 - beta2 loses five digits in f32.
  float lr, weight_decay, momentum, dampening, eps;
  int32_t nesterov;
};

// One parameter.
struct Segment {
  float* value;
  const float* gradient;  // Null: the parameter is skipped.
  const float* used;      // If not null, the parameter is skipped where this is zero.
  float* first;           // SGD's momentum (null without any), or Adam's first moment.
  float* second;
  int64_t count;
  int64_t group;
  BFloat16* rounded = nullptr;  // GPU only: if not null, gets the new value too.
  bool operator==(const Segment&) const = default;
};

// All pointers are device memory, so that a recorded step follows later changes.
struct Sweep {
  UpdateRule rule;
  int64_t segment_count;
  int64_t longest_segment;
  const Segment* segments;
  const GroupSettings* groups;
  int64_t* steps;               // Per segment. The sweep adds one for each that it updates.
  const float* gradient_scale;  // Null means 1. If it is not finite, nothing changes.
};

// The one factor that divides summed gradients by their weight, and clips them. It comes out
// infinite or NaN, which a sweep takes as "change nothing", if the weight is 0 or if anything was
// not finite.
struct StepScale {
  const float* weight;
  const float* squared_norm;  // Of the summed gradients. May be null if there is no clipping.
  const float* witnesses;     // Further numbers that must be finite.
  int64_t witness_count;
  float clip;  // The most that the norm may be; 0 for no limit.
  float* scale;

  LOCKSTEP_INLINE void work_out() const {
    float factor = 1 / *weight, witness = squared_norm != nullptr ? *squared_norm : 0;
    // As in clip_grad_norm_.
    if (clip > 0) factor *= op::Min::value(clip / (sqrtf(witness) * factor + 1e-6f), 1.f);
    for (int64_t i = 0; i < witness_count; ++i) witness += witnesses[i];
    *scale = factor + witness * 0;
  }
};

LOCKSTEP_INLINE bool takes_step(const Segment& segment, float gradient_scale) {
  return segment.gradient != nullptr && (segment.used == nullptr || *segment.used != 0) &&
         abs_of(gradient_scale) < INFINITY;
}

// The moment of an idle weight decays into the denormals and sticks there, where many processors
// are slow.
template <class T>
LOCKSTEP_INLINE T flushed(T moment) {
  return select(abs_of(moment) < T(0x1p-126f), T(0.f), moment);
}

// `step` counts from 1. `velocity` is read and written only if there is momentum.
struct SgdStep {
  float lr, decay, momentum, fresh_share;
  bool is_first, nesterov;

  LOCKSTEP_INLINE SgdStep(const GroupSettings& group, int64_t step)
      : lr(group.lr),
        decay(group.weight_decay),
        momentum(group.momentum),
        fresh_share(1 - group.dampening),
        is_first(step == 1),
        nesterov(group.nesterov != 0) {}

  template <class T>
  LOCKSTEP_INLINE void apply(T& value, T gradient, T& velocity) const {
    if (decay != 0) gradient = gradient + T(decay) * value;
    if (momentum != 0) {
      velocity = flushed(is_first ? gradient : T(momentum) * velocity + T(fresh_share) * gradient);
      gradient = nesterov ? gradient + T(momentum) * velocity : velocity;
    }
    value = value - T(lr) * gradient;
  }
};

struct AdamStep {
  float decay, shrink, beta1, fresh1, beta2, fresh2, step_size, root_correction, eps;

  LOCKSTEP_INLINE AdamStep(const GroupSettings& group, int64_t step, bool decoupled)
      : decay(decoupled ? 0 : group.weight_decay),
        shrink(decoupled ? float(1 - double{group.lr} * group.weight_decay) : 1),
        beta1(float(group.beta1)),
        fresh1(float(1 - group.beta1)),
        beta2(float(group.beta2)),
        fresh2(float(1 - group.beta2)),
        step_size(float(group.lr / (1 - integer_power(group.beta1, step)))),
        root_correction(float(1 / ::sqrt(1 - integer_power(group.beta2, step)))),
        eps(group.eps) {}

  template <class T>
  LOCKSTEP_INLINE void apply(T& value, T gradient, T& first, T& second) const {
    if (decay != 0) gradient = gradient + T(decay) * value;
    first = flushed(T(beta1) * first + T(fresh1) * gradient);
    second = T(beta2) * second + T(fresh2) * gradient * gradient;
    // Beside a smaller eps, even a denormal's root matters to the divisor.
    if (eps >= 1e-10f) second = flushed(second);
    value =
        value * T(shrink) - T(step_size) * first / (sqrt_of(second) * T(root_correction) + T(eps));
  }
};

}  // namespace lockstep::kernels
