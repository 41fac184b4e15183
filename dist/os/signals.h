#pragma once

#include <csignal>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::dist::launcher {

// While it lives, the signals that matter to a job arrive as bytes on a pipe, so that one poll()
// waits for signals, exits and output alike.
class SignalQueue {
 public:
  SignalQueue();
  ~SignalQueue();
  SignalQueue(const SignalQueue&) = delete;
  SignalQueue& operator=(const SignalQueue&) = delete;

  int descriptor() const;
  // The oldest pending signal, or 0.
  int next();

 private:
  std::vector<std::pair<int, struct sigaction>> replaced_;
};

// "SIGSEGV"
std::string signal_name(int number);
// "signal 8, SIGFPE (an integer division by zero)"
std::string explain_signal(int number);

}  // namespace lockstep::dist::launcher
