#pragma once

#include <deque>
#include <string>
#include <string_view>

#include "lockstep/dist/os/io.h"

namespace lockstep::dist::detail {

// The launcher's standard output and error. Text waits in one queue, so that lines stay whole when
// both streams lead to one place, and so that a reader that stalls cannot delay a signal.
class Console {
 public:
  void write(bool is_error, std::string_view text);
  // A line of the launcher's own, on standard error.
  void notice(std::string_view message);

  void watch_with(Poller& poller) const {
    if (!queue_.empty()) poller.watch(standard_stream(queue_.front().is_error), Ready::to_write);
  }
  // While it is full, ranks' output stays in their pipes.
  bool full() const { return queued_bytes_ > (1 << 20); }
  // Writes all, or without `wait` only what the reader takes now.
  void flush(bool wait);
  // Why output was lost, if any was.
  std::error_code error() const { return error_; }

 private:
  struct Piece {
    bool is_error;
    std::string text;
  };
  std::deque<Piece> queue_;
  size_t queued_bytes_ = 0;
  std::error_code error_;
};

}  // namespace lockstep::dist::detail
