#pragma once

#include "lockstep/dist/collectives/executor.h"
#include "lockstep/dist/transport/group_state.h"

namespace lockstep::dist::detail {

// How the queue passes the time while nothing moves. Waking a sleeper takes tens of microseconds,
// and ranks in step are rarely more than a millisecond or two apart. So a wait keeps the core at
// first, then offers it to others, then sleeps.
class Waiter {
 public:
  static constexpr int64_t kCallerSpinNs = 2'000'000, kThreadSpinNs = 50'000;

  // Begins a wait, as everything that moves does.
  void restart() { idle_passes_ = idle_since_ = 0; }

  // After a pass in which nothing moved. False if it is time to sleep.
  bool spin(int64_t spin_ns, bool awaits_backend) {
    if (spin_ns > 0 && ++idle_passes_ < kPassesPerClockReading) return true;
    const int64_t now = activity::now_ns();
    if (idle_since_ == 0) idle_since_ = now;
    const int64_t idle = now - idle_since_;
    if (idle < std::min(spin_ns, kKeepCoreNs)) {
      idle_passes_ = 0;
      return true;
    }
    if (awaits_backend ? idle >= kBackendSpinNs : idle >= spin_ns || now <= crowded_until_ns_)
      return false;
    // If another program takes the offer it keeps the core for a whole time slice, whereas a
    // sleeper gets its core back as soon as it is woken. So after such a loss, waits sleep for a
    // while.
    std::this_thread::yield();
    const int64_t lost = activity::now_ns() - now;
    if (lost > kTimeSliceNs) crowded_until_ns_ = now + lost + std::min(20 * lost, kLongestCrowdNs);
    return true;
  }

  // Until one of the links can move, the queue is woken, or a tick has passed.
  void sleep(const std::vector<Executor::Wait>& waits, bool awaits_backend, GroupState& state) {
    state.note_blocked_on(waits.empty() ? -1 : waits.back().peer);
    poller_.clear();
    poller_.watch(state.queue_waker().handle());
    bool all_blocked = true;
    for (const auto& [peer, direction, link] : waits) {
      if (link != nullptr) all_blocked &= link->prepare_to_sleep(direction, poller_);
    }
    poller_.wait(!all_blocked ? 0 : awaits_backend ? 0.001 : kTickSeconds);
    state.queue_waker().reset(poller_);
    for (const auto& [peer, direction, link] : waits) {
      if (link != nullptr) link->after_sleep(poller_);
    }
  }

 private:
  static constexpr int64_t kKeepCoreNs = 20'000, kPassesPerClockReading = 16;
  static constexpr int64_t kTimeSliceNs = 1'000'000, kLongestCrowdNs = 500'000'000;
  // A back end wakes nobody. After this long without news it is asked only once a millisecond.
  static constexpr int64_t kBackendSpinNs = 500'000'000;

  int64_t idle_passes_ = 0, idle_since_ = 0, crowded_until_ns_ = 0;
  Poller poller_;
};

}  // namespace lockstep::dist::detail
