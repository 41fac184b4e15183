#pragma once

#include <string>

#include "lockstep/dist/os/poller.h"

namespace lockstep::dist::detail {

// The time allowed for rendezvous.
class Patience {
 public:
  // 0 seconds: no limit.
  explicit Patience(double seconds) : limit_(seconds) {}

  double limit() const { return limit_; }
  double elapsed() { return clock_.now(); }
  bool has_run_out() { return limit_ > 0 && elapsed() > limit_; }
  // True after 10 s, 20 s, 40 s and so on: time to say what is awaited.
  bool is_notice_due();
  // Sleeps between two attempts, longer each time.
  void back_off();

 private:
  double limit_;
  AwakeClock clock_;
  double next_notice_ = 10;
  double pause_ = 100e-6;
};

}  // namespace lockstep::dist::detail
