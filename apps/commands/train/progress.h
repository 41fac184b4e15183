#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace lockstep::apps {

// Shows on standard error how far a run is: a bar on a terminal, and elsewhere a line now and then.
// While it lives, the library's notices go above the bar.
class ProgressBar {
 public:
  ProgressBar(int64_t first_step, int64_t total_steps, int64_t steps_per_epoch);
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  void update(int64_t step, double loss);

 private:
  using Clock = std::chrono::steady_clock;
  std::string status(int64_t step, double seconds) const;

  const int64_t first_step_, total_steps_, steps_per_epoch_;
  const bool on_terminal_;
  const Clock::time_point started_ = Clock::now();
  Clock::time_point shown_ = started_;
  double loss_sum_ = 0;  // Since it was last shown.
  int64_t loss_count_ = 0;
};

}  // namespace lockstep::apps
