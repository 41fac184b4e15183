#pragma once

#include <poll.h>

#include <vector>

#include "lockstep/dist/os/socket.h"

namespace lockstep::dist::detail {

// The longest that a wait sleeps before it looks at its deadline and at the job's health.
constexpr double kTickSeconds = 0.1;

void make_private_and_nonblocking(const Fd& fd);

// False if a tick passed first.
bool wait_for(const Fd& fd, short events);

// Sleeps on many descriptors.
class Poller {
 public:
  void clear() { watched_.clear(); }
  void watch(const Fd& fd, short events = POLLIN) { watched_.push_back({fd.get(), events, 0}); }
  void wait(double seconds = kTickSeconds);
  bool ready(const Fd& fd) const {
    return static_cast<size_t>(fd.get()) < ready_.size() && ready_[fd.get()];
  }

 private:
  std::vector<pollfd> watched_;
  std::vector<bool> ready_;  // By descriptor.
};

// Lets one thread end another's Poller::wait.
class Waker {
 public:
  Waker();
  const Fd& fd() const { return read_end_; }
  void wake() const;
  void reset(const Poller& poller) const;

 private:
  Fd read_end_, write_end_;
};

// Counts the seconds for which this process was running. A gap between readings that is far longer
// than a tick means that it was suspended, perhaps with the whole job, and is left out.
class AwakeClock {
 public:
  AwakeClock();
  double now();

 private:
  int64_t last_ns_;
  double seconds_ = 0;
};

}  // namespace lockstep::dist::detail
