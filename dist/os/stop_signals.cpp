#include "lockstep/dist/os/stop_signals.h"

#include <signal.h>
#include <time.h>

#include <atomic>
#include <cstdint>
#include <iterator>
#include <mutex>

namespace lockstep::dist::detail {
namespace {

constexpr int kStopSignals[] = {SIGINT, SIGTERM, SIGUSR1};
// One Ctrl-C can arrive twice: from the terminal, and passed on by a launcher.
constexpr int64_t kSameKeyPressMs = 1000;

std::atomic<int> first_stop_signal{0};
std::atomic<int64_t> first_stop_signal_ms{0};

std::mutex stop_handlers_mutex;
int stop_handler_users = 0;
struct sigaction outer_stop_handlers[std::size(kStopSignals)];

void note_stop_signal(int number) {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  const int64_t now_ms = int64_t{now.tv_sec} * 1000 + now.tv_nsec / 1'000'000;
  if (first_stop_signal == 0) {
    first_stop_signal_ms = now_ms;
    first_stop_signal = number;
  } else if (number == SIGINT && now_ms - first_stop_signal_ms >= kSameKeyPressMs) {
    signal(SIGINT, SIG_DFL);
    raise(SIGINT);
  }
}

}  // namespace

StopSignals::StopSignals() {
  const std::lock_guard lock(stop_handlers_mutex);
  if (stop_handler_users++ > 0) return;
  clear();
  struct sigaction action = {};
  action.sa_handler = note_stop_signal;
  action.sa_flags = SA_RESTART;
  sigemptyset(&action.sa_mask);
  for (size_t i = 0; i < std::size(kStopSignals); ++i) {
    sigaction(kStopSignals[i], &action, &outer_stop_handlers[i]);
  }
}

StopSignals::~StopSignals() {
  const std::lock_guard lock(stop_handlers_mutex);
  if (--stop_handler_users > 0) return;
  for (size_t i = 0; i < std::size(kStopSignals); ++i) {
    sigaction(kStopSignals[i], &outer_stop_handlers[i], nullptr);
  }
}

int StopSignals::received() { return first_stop_signal; }

void StopSignals::clear() { first_stop_signal = 0; }

}  // namespace lockstep::dist::detail
