#pragma once

#include <algorithm>
#include <functional>
#include <thread>
#include <utility>

#include "lockstep/kernels/detail/activity.h"

namespace lockstep::dist::detail {

// The longest that a wait sleeps before it looks at its deadline and at the group's state.
constexpr double kTickSeconds = 0.1;

// Counts the seconds for which this process was running. A gap between readings that is far longer
// than a tick means that it was suspended, perhaps with the whole job, and is left out.
class AwakeClock {
 public:
  double now() {
    const int64_t before = std::exchange(last_ns_, activity::now_ns());
    return seconds_ += std::min(1e-9 * static_cast<double>(last_ns_ - before), 2 * kTickSeconds);
  }

 private:
  int64_t last_ns_ = activity::now_ns();
  double seconds_ = 0;
};

// So many seconds of that clock; 0 for no limit.
class Deadline {
 public:
  explicit Deadline(double seconds) : limit_(seconds) {}

  double limit() const { return limit_; }
  double elapsed() { return clock_.now(); }
  bool has_run_out() { return limit_ > 0 && elapsed() > limit_; }
  // True after 10 s, 20 s, 40 s and so on: time to say what is awaited.
  bool is_notice_due() {
    if (elapsed() < next_notice_) return false;
    next_notice_ *= 2;
    return true;
  }
  // Sleeps between two attempts, longer each time.
  void back_off() {
    std::this_thread::sleep_for(std::chrono::duration<double>(pause_));
    pause_ = std::min(1.25 * pause_, kTickSeconds);
  }

 private:
  double limit_, next_notice_ = 10, pause_ = 100e-6;
  AwakeClock clock_;
};

// A wait asks this at least once a tick, and gives up if it says no.
using KeepWaiting = std::function<bool()>;

inline KeepWaiting for_at_most(double seconds) {
  return [deadline = Deadline(seconds)]() mutable { return !deadline.has_run_out(); };
}

}  // namespace lockstep::dist::detail
