#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "lockstep/kernels/log.h"

namespace lockstep::test {

// Takes the library's notices while it lives.
class Notices {
 public:
  Notices() {
    set_log_sink([this](std::string_view message) { text_.append(message) += '\n'; });
  }
  ~Notices() { set_log_sink({}); }
  Notices(const Notices&) = delete;
  Notices& operator=(const Notices&) = delete;

  // Those since the last call.
  std::string take() { return std::exchange(text_, {}); }

 private:
  std::string text_;
};

}  // namespace lockstep::test
