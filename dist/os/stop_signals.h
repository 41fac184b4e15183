#pragma once

namespace lockstep::dist::detail {

// While one lives, SIGINT, SIGTERM and SIGUSR1 are noted instead of ending the process. Another
// SIGINT, a second or more after the first signal, ends it all the same.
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

}  // namespace lockstep::dist::detail
