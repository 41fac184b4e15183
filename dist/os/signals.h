#pragma once

#include "lockstep/dist/os/children.h"

// Windows has no signals, so there its console events and crashes go by their numbers.
namespace lockstep::dist::detail {

// The thread takes no signals, so that they keep going to the program's own threads.
std::thread start_background_thread(std::function<void()> body);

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

// As if it had come from outside.
void raise_signal(int number);

bool is_crash(int signal);
// Those on which a program may save its work and leave.
bool is_stop_request(int signal);
// Those that come when a machine is taken away or a terminal closes, and are meant for one process.
bool asks_to_leave(int signal);
bool is_closed_pipe(int signal);
// "SIGSEGV"
std::string signal_name(int number);
// "signal 8, SIGFPE (an integer division by zero)"
std::string explain_signal(int number);

}  // namespace lockstep::dist::detail
