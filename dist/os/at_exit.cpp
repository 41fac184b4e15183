#include <atomic>
#include <cstdlib>
#include <mutex>

#include "lockstep/dist/os/process.h"

namespace lockstep::dist::detail {
namespace {

struct ExitActions {
  std::mutex mutex;
  std::map<const AtExit*, std::function<void()>> waiting;
  std::atomic<int> owner = 0;
};

ExitActions& exit_actions() {
  static ExitActions& actions = *new ExitActions;  // Never destroyed: an AtExit may be static too.
  [[maybe_unused]] static const int registered = std::atexit([] {
    if (actions.owner != process_id()) return;  // A forked child has none of the threads.
    const std::lock_guard lock(actions.mutex);
    for (const auto& entry : actions.waiting) entry.second();
  });
  return actions;
}

}  // namespace

AtExit::AtExit(std::function<void()> action) {
  const std::lock_guard lock(exit_actions().mutex);
  exit_actions().waiting[this] = std::move(action);
  exit_actions().owner = process_id();
}

AtExit::~AtExit() {
  const std::lock_guard lock(exit_actions().mutex);
  exit_actions().waiting.erase(this);
}

}  // namespace lockstep::dist::detail
