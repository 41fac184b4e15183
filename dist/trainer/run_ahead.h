#pragma once

#include <algorithm>
#include <chrono>

#include "lockstep/dist/process_group.h"

namespace lockstep::dist::detail {

// How many steps the host queues on a GPU before it looks at their results. More keep the GPU busy,
// but a vote to stop is only seen then. So they are bounded by time too.
class RunAhead {
 public:
  static constexpr int64_t kMostSteps = 16;
  static constexpr double kMostSeconds = 1;

  explicit RunAhead(const ProcessGroup& group) : group_(group) {}
  int64_t steps() const { return steps_; }

  void begin_round() { began_ = std::chrono::steady_clock::now(); }
  // Collective, once the device has done steps(): all ranks must see a vote after the same step.
  void end_round() {
    if (group_.device() == Device::cpu || group_.info().settings.elastic) return;
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began_;
    const double growth = std::min(kMostSeconds / took.count(), 2.0);
    const auto fitting = static_cast<int64_t>(growth * static_cast<double>(steps_));
    const Tensor agreed = tensor<int64_t>({std::clamp<int64_t>(fitting, 1, kMostSteps)});
    if (group_.world_size() > 1) group_.all_reduce(agreed, ReduceOp::min);
    steps_ = agreed.item<int64_t>();
  }

 private:
  const ProcessGroup group_;
  int64_t steps_ = 1;
  std::chrono::steady_clock::time_point began_;
};

}  // namespace lockstep::dist::detail
