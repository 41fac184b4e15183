#pragma once

#include <functional>
#include <mutex>

#include "lockstep/kernels/detail/activity.h"

namespace lockstep::dist::detail {

// Hears of this process's events while it lives, one at a time, each on the thread that it ended
// on. With no subscription there is no tracer, and nothing reads a clock.
class Subscription {
 public:
  using Listener = std::function<void(const activity::Event&)>;
  explicit Subscription(Listener listener);
  ~Subscription();
  Subscription(const Subscription&) = delete;
  Subscription& operator=(const Subscription&) = delete;

  // No listener runs while the result lives.
  static std::unique_lock<std::mutex> pause();

 private:
  const Listener listener_;
};

}  // namespace lockstep::dist::detail
