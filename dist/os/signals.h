#pragma once

#include "lockstep/dist/os/children.h"

namespace lockstep::dist::detail {

// The thread takes no signals, so that they keep going to the program's own threads.
std::thread start_background_thread(std::function<void()> body);
void with_signals_blocked(const std::function<void()>& work);

// For a launcher. While it lives, the signals that matter to a job arrive on a handle, so that one
// Poller waits for signals, exits and output alike.
class SignalQueue {
 public:
  static constexpr int kChildEnded = -1;  // Or was suspended or woken.

  SignalQueue();
  ~SignalQueue();
  SignalQueue(const SignalQueue&) = delete;
  SignalQueue& operator=(const SignalQueue&) = delete;

  const Handle& handle() const;
  // The oldest news: kChildEnded, a signal that asks the job to stop, or 0 if there is none. Other
  // signals it passes on to the children.
  int next(const Children& children);
};

// For a rank. While one lives, a stop request is noted instead of ending the process.
// Another SIGINT, a second or more after the first signal, ends it all the same.
class StopSignals {
 public:
  StopSignals();
  ~StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

  // The first signal since the last call to clear, or 0.
  static int received();
  static void clear();
};

bool is_crash(int signal);
// Those on which a program may save its work and leave.
bool is_stop_request(int signal);
bool is_closed_pipe(int signal);
// "SIGSEGV"
std::string signal_name(int number);
// "signal 8, SIGFPE (an integer division by zero)"
std::string explain_signal(int number);

}  // namespace lockstep::dist::detail
