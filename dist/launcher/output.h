#pragma once

#include <algorithm>
#include <deque>
#include <string>
#include <string_view>

#include "lockstep/dist/os/io.h"

namespace lockstep::dist::detail {

// Cuts a stream of bytes into lines. One that passes kLongestLine is broken there.
class LineSplitter {
 public:
  static constexpr size_t kLongestLine = 1 << 20;

  template <class Take>
  void feed(std::string_view bytes, Take take) {
    while (!bytes.empty()) {
      const size_t length = std::min({bytes.find('\n'), bytes.size(), kLongestLine - line_.size()});
      line_ += bytes.substr(0, length);
      if (length == bytes.size()) return;
      bytes.remove_prefix(length + (bytes[length] == '\n' ? 1 : 0));
      take(line_);
      line_.clear();
    }
  }

  // Gives up a last line that has no newline.
  template <class Take>
  void finish(Take take) {
    if (!line_.empty()) feed("\n", take);
  }

 private:
  std::string line_;
};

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
