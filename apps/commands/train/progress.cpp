#include "apps/commands/train/progress.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "lockstep/kernels/log.h"
#include "lockstep/kernels/os.h"

namespace lockstep::apps {
namespace {

constexpr const char* kEraseLine = "\r\x1b[K";

// Progress is not worth ending a run for, so a failed write goes unreported.
void show_progress(const std::string& text) { std::fputs(text.c_str(), stderr); }

std::string clock_time(double seconds) {
  const auto whole = static_cast<int64_t>(std::min(seconds, 1e12));
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace

ProgressBar::ProgressBar(int64_t first_step, int64_t total_steps, int64_t steps_per_epoch)
    : first_step_(first_step),
      total_steps_(total_steps),
      steps_per_epoch_(steps_per_epoch),
      on_terminal_(os::terminal_columns(stderr).has_value()) {
  if (!on_terminal_) return;
  set_log_sink(
      [](std::string_view message) { show_progress(fmt::format("{}{}\n", kEraseLine, message)); });
}

ProgressBar::~ProgressBar() {
  if (!on_terminal_) return;
  set_log_sink({});
  show_progress(kEraseLine);
}

void ProgressBar::update(int64_t step, double loss) {
  if (std::isfinite(loss)) {
    loss_sum_ += loss;
    ++loss_count_;
  }
  const Clock::time_point now = Clock::now();
  if (now - shown_ < std::chrono::milliseconds(on_terminal_ ? 100 : 10'000)) return;

  const std::string text = status(step, std::chrono::duration<double>(now - started_).count());
  if (on_terminal_) {
    const size_t columns = os::terminal_columns(stderr).value_or(80) - 1;
    const size_t width = std::clamp(columns, text.size() + 8, text.size() + 33) - text.size() - 3;
    const auto filled = static_cast<size_t>(static_cast<double>(width) * static_cast<double>(step) /
                                            static_cast<double>(total_steps_));
    const std::string bar = fmt::format("[{:<{}}] {}", std::string(filled, '#'), width, text);
    show_progress(kEraseLine + bar.substr(0, columns));
  } else {
    show_progress(text + "\n");
  }
  shown_ = now;
  loss_sum_ = 0;
  loss_count_ = 0;
}

std::string ProgressBar::status(int64_t step, double seconds) const {
  const double rate = static_cast<double>(step - first_step_) / seconds;
  const double loss = loss_count_ > 0 ? loss_sum_ / static_cast<double>(loss_count_) : NAN;
  return fmt::format("step {}/{}, epoch {}, loss {:.4f}, {:.1f} steps/s, {} left", step,
                     total_steps_, (step - 1) / steps_per_epoch_ + 1, loss, rate,
                     clock_time(static_cast<double>(total_steps_ - step) / rate));
}

}  // namespace lockstep::apps
