#include "lockstep/dist/trace/subscription.h"

#include <vector>

namespace lockstep::dist::detail {
namespace {

struct Subscribers final : activity::Tracer {
  void record(const activity::Event& event) override {
    const std::lock_guard lock(mutex);
    for (const Subscription::Listener* listener : listeners) (*listener)(event);
  }

  std::mutex mutex;
  std::vector<const Subscription::Listener*> listeners;
};

Subscribers& subscribers() {
  static auto* const all = new Subscribers;  // Never destroyed: a span may end at any time.
  return *all;
}

}  // namespace

Subscription::Subscription(Listener listener) : listener_(std::move(listener)) {
  const auto lock = pause();
  subscribers().listeners.push_back(&listener_);
  activity::tracer.store(&subscribers(), std::memory_order_release);
}

Subscription::~Subscription() {
  const auto lock = pause();
  std::erase(subscribers().listeners, &listener_);
  if (subscribers().listeners.empty()) activity::tracer.store(nullptr, std::memory_order_release);
}

std::unique_lock<std::mutex> Subscription::pause() { return std::unique_lock(subscribers().mutex); }

}  // namespace lockstep::dist::detail
