// BatchNorm, with the residual sum and the ReLU after it: reductions over each channel of each
// group, and then one pass over the elements.
#include "lockstep/kernels/cuda/reduce.cuh"
#include "lockstep/kernels/detail/batch_norm.h"

namespace lockstep::kernels::cuda {
namespace {

// A "moment" is a place in [groups, channels].
struct NormPlaces : BatchNorm {
  Extent extent() const { return {groups() * channels, group * pixels, 1}; }
  int64_t elements() const { return rows * channels * pixels; }

  LOCKSTEP_DEVICE int64_t values_of(int64_t moment) const {
    return rows_in(moment / channels) * pixels;
  }
  LOCKSTEP_DEVICE int64_t element(int64_t moment, int64_t value) const {
    const int64_t row = moment / channels * group + value / pixels;
    return (row * channels + moment % channels) * pixels + value % pixels;
  }
  LOCKSTEP_DEVICE int64_t moment_of(int64_t at) const {
    const int64_t plane = at / pixels;
    return plane / channels / group * channels + plane % channels;
  }
  LOCKSTEP_DEVICE float inverse_std(int64_t moment) const {
    return 1 / sqrtf(variance[moment] + eps);
  }
  LOCKSTEP_DEVICE float scale(int64_t moment) const {
    return inverse_std(moment) * (weight != nullptr ? weight[moment % channels] : 1);
  }
};

// The source and the sink of the mean, or of the variance once the mean is known. Summing from the
// first value makes the mean of a constant channel exact.
struct NormMoment {
  NormPlaces norm;
  const float* x;
  bool is_variance;

  LOCKSTEP_DEVICE float operator()(int64_t moment, int64_t value, int64_t) const {
    if (value >= norm.values_of(moment)) return 0;
    const float own = x[norm.element(moment, value)];
    if (!is_variance) return own - x[norm.element(moment, 0)];
    return (own - norm.mean[moment]) * (own - norm.mean[moment]);
  }
  LOCKSTEP_DEVICE void operator()(int64_t moment, float sum) const {
    const float average = sum / static_cast<float>(norm.values_of(moment));
    if (is_variance) {
      norm.variance[moment] = average;
    } else {
      norm.mean[moment] = x[norm.element(moment, 0)] + average;
    }
  }
};

LOCKSTEP_KERNEL batch_norm_kernel(NormPlaces norm, int64_t count, const float* x,
                                  const float* residual, float* y) {
  for (const int64_t at : jobs(count)) {
    const int64_t moment = norm.moment_of(at);
    float value = (x[at] - norm.mean[moment]) * norm.scale(moment);
    if (norm.bias != nullptr) value += norm.bias[moment % norm.channels];
    if (residual != nullptr) value += residual[at];
    y[at] = norm.activation == Activation::relu ? op::Relu::value(value, 0) : value;
  }
  if (norm.sums == nullptr) return;
  for (const int64_t channel : jobs(norm.channels)) norm.add_to_sums(channel);
}

void batch_norm(const Context& context, const BatchNorm& given, const float* x,
                const float* residual, float* y) {
  const NormPlaces norm{given};
  for (const bool is_variance : {false, true}) {
    const NormMoment moment{norm, x, is_variance};
    if (!norm.is_fixed) reduce_along<op::Add>(context, norm.extent(), 0.f, moment, moment);
  }
  launch(context, norm.elements(), batch_norm_kernel, norm, norm.elements(), x, residual, y);
}

// The source and the sink of each group's gradients of the weight and the bias.
struct NormGradients {
  NormPlaces norm;
  const float *x, *y, *dy;
  float *dweights, *dbiases;

  LOCKSTEP_DEVICE float before_activation(int64_t at) const {
    return norm.activation == Activation::relu ? op::Relu::gradient(dy[at], y[at], 0) : dy[at];
  }
  LOCKSTEP_DEVICE FloatPair operator()(int64_t moment, int64_t value, int64_t) const {
    if (value >= norm.values_of(moment)) return {0, 0};
    const int64_t at = norm.element(moment, value);
    const float own = before_activation(at);
    return {own * (x[at] - norm.mean[moment]), own};
  }
  LOCKSTEP_DEVICE void operator()(int64_t moment, FloatPair sums) const {
    dweights[moment] = sums.first * norm.inverse_std(moment);
    dbiases[moment] = sums.second;
  }
};

LOCKSTEP_KERNEL batch_norm_backward_kernel(NormGradients from, int64_t count, Output dx,
                                           Output dresidual) {
  const NormPlaces& norm = from.norm;
  for (const int64_t at : jobs(count)) {
    float own = from.before_activation(at);
    if (dresidual.data != nullptr) store_one(dresidual, at, own);
    if (dx.data == nullptr) continue;
    const int64_t moment = norm.moment_of(at);
    if (!norm.is_fixed) {
      const float normalized = (from.x[at] - norm.mean[moment]) * norm.inverse_std(moment);
      own -= (from.dbiases[moment] + normalized * from.dweights[moment]) /
             static_cast<float>(norm.values_of(moment));
    }
    store_one(dx, at, own * norm.scale(moment));
  }
}

void batch_norm_backward(const Context& context, const BatchNorm& given, const float* x,
                         const float* y, const float* dy, float* dweights, float* dbiases,
                         Output dx, Output dresidual) {
  const NormPlaces norm{given};
  const NormGradients gradients{norm, x, y, dy, dweights, dbiases};
  reduce_along<op::Add>(context, norm.extent(), FloatPair{0, 0}, gradients, gradients);
  launch(context, norm.elements(), batch_norm_backward_kernel, gradients, norm.elements(), dx,
         dresidual);
}

// One block, so that it can count the step once all have read the count.
LOCKSTEP_KERNEL running_average_kernel(RunningAverage average) {
  for (const int64_t channel : jobs(average.channels)) average.move(channel);
  __syncthreads();
  if (threadIdx.x == 0) average.count();
}

void running_average(const Context& context, const RunningAverage& average) {
  launch(context, kThreads, running_average_kernel, average);
}

}  // namespace

void add_batch_norm(Table& table) {
  table.batch_norm = batch_norm;
  table.batch_norm_backward = batch_norm_backward;
  table.running_average = running_average;
}

}  // namespace lockstep::kernels::cuda
