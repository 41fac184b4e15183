#pragma once

#include "lockstep/kernels/detail/activity.h"

namespace lockstep::dist::detail {

// Marks the time for which a program's thread is held up in a collective.
class BlockingCall {
 public:
  BlockingCall() = default;
  ~BlockingCall() { total_ns_ += activity::now_ns() - began_ns_; }
  BlockingCall(const BlockingCall&) = delete;
  BlockingCall& operator=(const BlockingCall&) = delete;

  // A clock that stands still while this thread is in such calls.
  static int64_t busy_ns() { return activity::now_ns() - total_ns_; }

 private:
  static inline thread_local int64_t total_ns_ = 0;
  const activity::Span span_{{activity::Event::Kind::call, "waiting"}};
  const int64_t began_ns_ = activity::now_ns();
};

}  // namespace lockstep::dist::detail
