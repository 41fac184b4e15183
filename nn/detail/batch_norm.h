#pragma once

#include <string>

#include "lockstep/kernels/detail/batch_norm.h"
#include "lockstep/tensor/detail/raw.h"

// What a BatchNorm layer shares with the code that sums its statistics over the ranks.
namespace lockstep::nn::detail {

struct RunningStatistics {
  Tensor mean, variance, steps;
  float momentum;  // As in kernels::RunningAverage.
  int64_t group_size;

  // While a wrapper or a Trainer holds the layer, forward only adds to these.
  Tensor sums = {};
  bool has_added = false, has_other_ranks = false;

  int64_t sums_size() const { return 2 * mean.numel() + 1; }
  // Does nothing unless `witness`, one f32, is finite.
  void move_towards(const float* totals, const Tensor& witness) const {
    kernels::run(mean.device(), &kernels::Table::running_average,
                 {mean.numel(), momentum, totals, witness.data<float>(), mean.data<float>(),
                  variance.data<float>(), steps.data<int64_t>()});
    for (const Tensor* buffer : {&mean, &variance, &steps}) raw::mark_written(*buffer);
  }
};

// Finite only if all of the sums are.
inline Tensor witness_of(const Tensor& sums) {
  return raw::reduce(kernels::ReduceOps::id<kernels::op::Add>, sums, 0, 0);
}

struct Normalization {
  int64_t group = 0;                // Rows that are normalized together,
  Tensor mean = {}, variance = {};  // unless these are given.
  double eps = 1e-5;
  Activation activation = Activation::none;
  Tensor sums = {};  // As in kernels::BatchNorm.
};

// The op. `x` is [rows, channels, ...]; the other three may be undefined.
Tensor batch_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& residual,
                  const Normalization& how);

}  // namespace lockstep::nn::detail
