#pragma once

#include "lockstep/kernels/detail/table.h"

namespace lockstep::kernels {

// y = activation((x - mean) / sqrt(variance + eps) * weight + bias + residual), where x is [rows,
// channels, pixels]. Each run of `group` rows has a mean and a variance for each channel. The last
// run may be shorter.
struct BatchNorm {
  int64_t rows, channels, pixels, group;
  float eps;
  const float *weight, *bias;  // Either may be null.
  Activation activation;       // None or relu.
  // [groups, channels]: written by forward, unless they are fixed. The variance is the biased one.
  float *mean, *variance;
  bool is_fixed;
  // If not null, forward adds to these, for each group: its means and its unbiased variances, each
  // times its rows, and then its rows.
  float* sums;

  LOCKSTEP_INLINE int64_t groups() const { return (rows + group - 1) / group; }
  LOCKSTEP_INLINE int64_t rows_in(int64_t run) const {
    return rows - run * group < group ? rows - run * group : group;
  }

  // One value says nothing about a variance, so a group that has no more is left out.
  LOCKSTEP_INLINE void add_to_sums(int64_t channel) const {
    for (int64_t run = 0; run < groups(); ++run) {
      const int64_t values = rows_in(run) * pixels, at = run * channels + channel;
      if (values < 2) continue;
      const auto share = static_cast<float>(rows_in(run));
      const float unbias = static_cast<float>(values) / static_cast<float>(values - 1);
      sums[channel] += share * mean[at];
      sums[channels + channel] += share * (variance[at] * unbias);
      if (channel == 0) sums[2 * channels] += share;
    }
  }
};

// Moves a layer's running statistics towards those that BatchNorm::sums gathered.
struct RunningAverage {
  int64_t channels;
  float momentum;  // Negative for the plain average of all steps.
  const float* sums;
  const float* witness;  // Nothing changes unless this is finite.
  float *mean, *variance;
  int64_t* steps;

  LOCKSTEP_INLINE bool is_due() const { return sums[2 * channels] > 0 && *witness - *witness == 0; }
  LOCKSTEP_INLINE void move(int64_t channel) const {
    if (!is_due()) return;
    const float rows = sums[2 * channels];
    const float part = momentum < 0 ? 1 / static_cast<float>(*steps + 1) : momentum;
    mean[channel] = (1 - part) * mean[channel] + part * (sums[channel] / rows);
    variance[channel] = (1 - part) * variance[channel] + part * (sums[channels + channel] / rows);
  }
  // After all channels have moved.
  LOCKSTEP_INLINE void count() const { *steps += is_due() ? 1 : 0; }
};

}  // namespace lockstep::kernels
