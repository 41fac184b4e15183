#pragma once

#include <memory>
#include <optional>

#include "lockstep/autograd/ops.h"
#include "lockstep/nn/module.h"

namespace lockstep::nn {

namespace detail {
struct RunningStatistics;
}

struct BatchNormOptions {
  double eps = 1e-5;
  // The new statistics' part in the running ones. Without it, all steps count alike.
  std::optional<double> momentum = 0.1;
  bool affine = true;  // Whether there are a weight and a bias.
  // So many consecutive rows of the global batch are normalized together. With the batch's size or
  // more, this is PyTorch's layer in one process, and one rank does all the work.
  int64_t group_size = 32;
};

// Batch normalization whose result does not depend on the rank count, and whose forward pass never
// communicates: it works on groups of rows, and Trainer gives whole groups to each rank and
// micro-batch. Under Trainer or DistributedDataParallel the running statistics move once in a step,
// towards the mean over all groups on all ranks. On its own, the layer moves them in each call.
class BatchNorm : public Layer {
 public:
  Tensor operator()(const Tensor& x) override { return (*this)(x, Activation::none); }
  // relu(bn(x) + residual) in one pass. The activation may be none, and the residual undefined.
  Tensor operator()(const Tensor& x, Activation fused, const Tensor& residual = {});

  // A frozen layer behaves as in eval mode, whatever train() says. Unless this is set, a layer is
  // frozen while its weight is.
  std::optional<bool> frozen = {};

  const Tensor weight, bias, running_mean, running_var, num_batches_tracked;
  const std::shared_ptr<detail::RunningStatistics> statistics;  // For the library's own layers.

 protected:
  BatchNorm(int axes, int64_t channels, const BatchNormOptions& options);

 private:
  const int axes_;
  const double eps_;
};

// For [rows, channels] or [rows, channels, length].
struct BatchNorm1d : BatchNorm {
  explicit BatchNorm1d(int64_t channels, const BatchNormOptions& options = {})
      : BatchNorm(1, channels, options) {}
};

// For [rows, channels, height, width].
struct BatchNorm2d : BatchNorm {
  explicit BatchNorm2d(int64_t channels, const BatchNormOptions& options = {})
      : BatchNorm(2, channels, options) {}
};

}  // namespace lockstep::nn
