#pragma once

#include "lockstep/kernels/detail/activity.h"

namespace lockstep::dist::detail {

// Marks the time for which a program's thread is held up in a collective.
class BlockingCall {
 public:
  BlockingCall() = default;
  ~BlockingCall() {
    if (began_ns_ != 0) total_ns_ += activity::now_ns() - began_ns_;
  }
  BlockingCall(const BlockingCall&) = delete;
  BlockingCall& operator=(const BlockingCall&) = delete;

  // A clock that stands still while this thread is in such calls.
  static int64_t busy_ns() {
    is_read_ = true;
    return activity::now_ns() - total_ns_;
  }

 private:
  static inline thread_local int64_t total_ns_ = 0;
  static inline thread_local bool is_read_ = false;  // Until then, short calls save the time.
  const activity::Span span_{{activity::Event::Kind::call, "waiting"}};
  const int64_t began_ns_ = is_read_ ? activity::now_ns() : 0;
};

}  // namespace lockstep::dist::detail
