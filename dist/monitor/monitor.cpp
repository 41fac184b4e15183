#include "lockstep/dist/monitor/monitor.h"

#include <fmt/format.h>

#include "lockstep/dist/os/signals.h"

namespace lockstep::dist::detail {

// In a large job heartbeats slow down to this many a second, to spare rank 0.
constexpr double kMostHeartbeatsPerSecond = 4000;

Monitor::Monitor(const Settings& settings, Connections connections, GroupState& state,
                 const Mesh& mesh, Handlers handlers)
    : period_(std::max(kTickSeconds, settings.world_size / kMostHeartbeatsPerSecond)),
      connections_(std::move(connections)),
      state_(state),
      handlers_(std::move(handlers)),
      role_(settings.rank == 0 ? make_coordinator(settings, connections_, state)
                               : make_member(settings, connections_, state, mesh)),
      thread_(start_background_thread([this] { run(); })) {}

void Monitor::stop(bool by_exception) {
  if (stopping_) return;
  by_exception_ = by_exception;
  stopping_ = true;
  state_.monitor_waker().wake();
  thread_.join();
}

void Monitor::run() {
  try {
    while (!stopping_ && !state_.failed()) serve_once();
  } catch (const std::exception& error) {
    const int rank = connections_.credentials.rank;
    role_->declare({fmt::format("rank {} failed: {}", rank, error.what()), rank});
  }
  role_->send_last_words(by_exception_, clock_.now());
  if (DataBackend* backend = backend_.load(); backend && state_.failed()) backend->abort();
  // Closing a socket with unread bytes would reset it, and could take our last words with it.
  for (Channel& channel : connections_.channels) {
    while (channel.receive()) continue;
  }
  connections_.acceptor = Acceptor();  // Frees the port for the next group.
}

void Monitor::serve_once() {
  poller_.clear();
  poller_.watch(state_.monitor_waker().handle());
  connections_.acceptor.watch_with(poller_);
  for (Channel& channel : connections_.channels) {
    channel.flush();
    channel.watch_with(poller_);
  }
  poller_.wait(std::min(kTickSeconds, next_heartbeat_ - clock_.now()));
  state_.monitor_waker().reset(poller_);

  const double now = clock_.now();
  for (int peer = 0; peer < std::ssize(connections_.channels); ++peer) {
    if (poller_.ready(connections_.channels[peer].socket())) role_->read_channel(peer, now);
  }
  for (Incoming& incoming : connections_.acceptor.admit(poller_)) {
    const auto handler = handlers_.find(incoming.greeting.header.type);
    handler != handlers_.end() ? handler->second(incoming) : role_->answer(incoming, now);
  }
  if (const auto report = state_.take_report()) role_->report(*report, now);
  if (now < next_heartbeat_ || state_.failed()) return;
  next_heartbeat_ = now + period_;
  if (DataBackend* backend = backend_.load()) backend->check();
  role_->send_heartbeat(now);
}

void Role::read_channel(int peer, double now) {
  while (const auto packet = channels_[peer].receive()) hear(peer, *packet, now);
  if (!channels_[peer].is_open() && !state_.departure_of(peer)) declare(death(peer));
}

// The others hear first: once this rank knows, its process may exit at any moment.
void Role::declare(const Failure& failure) {
  if (state_.failed()) return;
  for (Channel& channel : channels_) channel.send(failure);
  failure_is_known_ = true;
  state_.fail(failure);
}

void Role::send_last_words(bool by_exception, double now) {
  const Status status = state_.status(now);
  for (Channel& channel : channels_) {
    if (!state_.failed()) {
      if (settings_.rank != 0) channel.send(status);
      channel.send(Goodbye{settings_.rank, status.finished, by_exception});
    } else if (!failure_is_known_) {
      channel.send(state_.failure());
    }
  }
}

}  // namespace lockstep::dist::detail
