#include "lockstep/dist/trace/subscription.h"

#include <vector>

namespace lockstep::dist::detail {
namespace {

struct Switchboard final : activity::Tracer {
  void record(const activity::Event& event) override {
    const std::lock_guard lock(mutex);
    for (const Subscription::Listener* listener : listeners) (*listener)(event);
  }

  std::mutex mutex;
  std::vector<const Subscription::Listener*> listeners;
};

Switchboard& switchboard() {
  static auto* const board = new Switchboard;  // Never destroyed: a span may end at any time.
  return *board;
}

}  // namespace

Subscription::Subscription(Listener listener) : listener_(std::move(listener)) {
  const auto lock = pause();
  switchboard().listeners.push_back(&listener_);
  activity::tracer.store(&switchboard(), std::memory_order_release);
}

Subscription::~Subscription() {
  const auto lock = pause();
  std::erase(switchboard().listeners, &listener_);
  if (switchboard().listeners.empty()) activity::tracer.store(nullptr, std::memory_order_release);
}

std::unique_lock<std::mutex> Subscription::pause() { return std::unique_lock(switchboard().mutex); }

}  // namespace lockstep::dist::detail
