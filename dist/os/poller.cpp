#include "lockstep/dist/os/poller.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "lockstep/kernels/detail/activity.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {

void make_private_and_nonblocking(const Fd& fd) {
  fcntl(fd.get(), F_SETFD, FD_CLOEXEC);
  fcntl(fd.get(), F_SETFL, O_NONBLOCK);
}

bool wait_for(const Fd& fd, short events) {
  pollfd watched{fd.get(), events, 0};
  return poll(&watched, 1, static_cast<int>(kTickSeconds * 1000)) > 0;
}

void Poller::wait(double seconds) {
  poll(watched_.data(), watched_.size(), static_cast<int>(std::ceil(std::max(seconds, 0.) * 1000)));
  ready_.clear();
  for (const pollfd& entry : watched_) {
    if (entry.revents == 0) continue;
    ready_.resize(std::max<size_t>(ready_.size(), entry.fd + 1));
    ready_[entry.fd] = true;
  }
}

Waker::Waker() {
  int ends[2];
  LOCKSTEP_REQUIRE(pipe(ends) == 0, "cannot make a pipe: {}; raise `ulimit -n`",
                   system_error_text());
  read_end_ = Fd(ends[0]);
  write_end_ = Fd(ends[1]);
  make_private_and_nonblocking(read_end_);
  make_private_and_nonblocking(write_end_);
}

void Waker::wake() const {
  // A full pipe is awake already.
  [[maybe_unused]] const ssize_t written = write(write_end_.get(), "", 1);
}

void Waker::reset(const Poller& poller) const {
  if (!poller.ready(read_end_)) return;
  char calls[256];
  [[maybe_unused]] const ssize_t drained = read(read_end_.get(), calls, sizeof calls);
}

AwakeClock::AwakeClock() : last_ns_(activity::now_ns()) {}

double AwakeClock::now() {
  const int64_t before = std::exchange(last_ns_, activity::now_ns());
  return seconds_ += std::min(1e-9 * static_cast<double>(last_ns_ - before), 2 * kTickSeconds);
}

}  // namespace lockstep::dist::detail
