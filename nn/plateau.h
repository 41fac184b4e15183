#pragma once

#include "lockstep/nn/optim.h"

namespace lockstep::nn {

struct PlateauOptions {
  bool maximize = false;  // PyTorch's mode="max", for a metric such as accuracy.
  double factor = 0.1;
  int64_t patience = 10;    // So many calls with no progress are borne, and the next lowers.
  double threshold = 1e-4;  // The least that counts as progress.
  bool relative = true;     // Whether the threshold is a share of the best value.
  int64_t cooldown = 0;     // Calls that are not counted after a reduction.
  double min_lr = 0;
  double eps = 1e-8;  // A smaller reduction is not made.
};

// Lowers every group's rate when a metric has stopped improving. Its state is a part of the
// optimizer's, so build it before resuming. The optimizer must outlive it.
class ReduceLROnPlateau {
 public:
  explicit ReduceLROnPlateau(Optimizer& optimizer, const PlateauOptions& options = {});
  // All ranks must give the same value, as Trainer::evaluate returns. True if it lowered a rate.
  bool step(double metric);

 private:
  Optimizer& optimizer_;
  PlateauOptions options_;
  Tensor state_;
};

}  // namespace lockstep::nn
