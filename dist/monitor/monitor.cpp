#include "lockstep/dist/monitor/monitor.h"

#include <unistd.h>

#include <cstdlib>
#include <set>

#include "lockstep/dist/os/text.h"
#include "lockstep/dist/os/thread.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/log.h"

namespace lockstep::dist::detail {
namespace {

constexpr size_t kLongestVerdict = 16 << 10;
// In a large job heartbeats slow down to this many a second, to spare rank 0.
constexpr double kMostHeartbeatsPerSecond = 4000;
constexpr double kKnockSeconds = 0.5;

// std::exit skips the destructors of main's variables, yet it is a clean exit and says goodbye.
class RunningMonitors {
 public:
  static RunningMonitors& instance() {
    static auto* const monitors = [] {
      std::atexit([] { instance().stop_all(); });
      return new RunningMonitors;  // Never destroyed: a group may be a static variable too.
    }();
    return *monitors;
  }
  void add(Monitor* monitor) {
    const std::lock_guard lock(mutex_);
    monitors_.insert(monitor);
    owner_ = getpid();
  }
  void remove(Monitor* monitor) {
    const std::lock_guard lock(mutex_);
    monitors_.erase(monitor);
  }

 private:
  void stop_all() {
    if (owner_ != getpid()) return;  // A forked child has none of the threads.
    const std::lock_guard lock(mutex_);
    for (Monitor* monitor : monitors_) monitor->stop(/*by_exception=*/false);
  }

  std::mutex mutex_;
  std::set<Monitor*> monitors_;
  std::atomic<pid_t> owner_{0};
};

}  // namespace

Monitor::Monitor(const Settings& settings, Meeting meeting, Health& health, Mesh& mesh,
                 Tracing* tracing)
    : rank_(settings.rank),
      timeout_(settings.timeout),
      wait_limit_(settings.wait_limit),
      period_(std::max(kTickSeconds, settings.world_size / kMostHeartbeatsPerSecond)),
      meeting_(std::move(meeting)),
      health_(health),
      mesh_(mesh),
      tracing_(tracing) {
  if (rank_ == 0) judge_.emplace(settings, meeting_.peers);
  thread_ = start_background_thread([this] { run(); });
  RunningMonitors::instance().add(this);
}

Monitor::~Monitor() {
  RunningMonitors::instance().remove(this);
  stop(/*by_exception=*/false);
}

void Monitor::stop(bool by_exception) {
  if (stopping_) return;
  by_exception_ = by_exception;
  stopping_ = true;
  health_.monitor_waker().wake();
  thread_.join();
}

void Monitor::run() {
  try {
    while (!stopping_ && !health_.failed()) serve_once();
  } catch (const std::exception& error) {
    declare({fmt::format("rank {} failed: {}", rank_, error.what()), rank_});
  }
  if (health_.failed()) {
    if (!failure_is_known_) tell_all(health_.failure());
    if (Engine* engine = engine_.load()) engine->abort();
  } else {
    const Status status = health_.status(clock_.now());
    if (rank_ != 0) tell_all(status);
    tell_all(Goodbye{rank_, status.finished, by_exception_});
  }
  // Closing a socket with unread bytes would reset it, and could take our last words with it.
  for (Channel& channel : meeting_.channels) {
    while (channel.receive()) continue;
  }
  meeting_.gate = Gate();  // Frees the port for the next group.
}

template <class Message>
void Monitor::tell_all(const Message& message) {
  for (Channel& channel : meeting_.channels) channel.send(message);
}

// The others hear first: once this rank knows, its process may exit at any moment.
void Monitor::declare(const Failure& failure) {
  if (health_.failed()) return;
  tell_all(failure);
  failure_is_known_ = true;
  health_.fail(failure);
}

void Monitor::serve_once() {
  poller_.clear();
  poller_.watch(health_.monitor_waker().fd());
  meeting_.gate.watch_with(poller_);
  for (Channel& channel : meeting_.channels) {
    channel.flush();
    channel.watch_with(poller_);
  }
  poller_.wait(std::min(kTickSeconds, next_heartbeat_ - clock_.now()));
  health_.monitor_waker().reset(poller_);

  const double now = clock_.now();
  for (int peer = 0; peer < std::ssize(meeting_.channels); ++peer) {
    if (poller_.ready(meeting_.channels[peer].socket())) read_channel(peer, now);
  }
  for (Gate::Visitor& visitor : meeting_.gate.admit(poller_)) receive_visitor(visitor, now);
  if (const auto report = health_.take_report()) forward_report(*report, now);
  if (now >= next_heartbeat_ && !health_.failed()) send_heartbeats(now);
}

void Monitor::send_heartbeats(double now) {
  next_heartbeat_ = now + period_;
  if (Engine* engine = engine_.load()) engine->check();
  if (!judge_) return watch_coordinator(now);

  judge_->hear(0, health_.status(now), now);
  if (const auto verdict = judge_->verdict(now)) return declare(*verdict);
  if (const auto advice = judge_->advice(now)) {
    if (advice->recipient == 0) log_notice(advice->text);
    meeting_.channels[advice->recipient].send(Notice{advice->text});
  }
  const Overview overview{judge_->table(now)};
  for (Channel& channel : meeting_.channels) {
    if (!channel.has_backlog()) channel.send(overview);
  }
}

void Monitor::watch_coordinator(double now) {
  const Status status = health_.status(now);
  Channel& coordinator = meeting_.channels[0];
  if (!coordinator.has_backlog()) coordinator.send(status);

  if (health_.departure_of(0)) return watch_awaited_rank(status, now);
  if (timeout_ > 0 && now - coordinator_heard_ > timeout_) {
    const auto own = status_cells(status);
    declare({fmt::format("{} gave no sign of life for {:g} s: frozen, or cut off from rank {}. Its "
                         "last word on the job was:\n{}\nRank {} is now at {} ({}), {}.\n"
                         "Under a debugger, use --timeout 0 or LOCKSTEP_TIMEOUT=0.",
                         introduce(0, meeting_.peers[0]), timeout_, rank_, overview_, rank_, own[0],
                         own[1], own[2]),
             0});
  }
}

// Rank 0 has left, so nobody tells this rank of the others any more.
void Monitor::watch_awaited_rank(const Status& status, double now) {
  const int peer = status.awaited;
  const double waited = status.blocked_seconds;
  if (peer >= 0 && now >= next_knock_) {
    next_knock_ = now + kKnockSeconds;
    if (mesh_.has_gone_unlinked(peer)) {
      return declare(
          {fmt::format("{} has ended, but rank {} waits for it in {}. Its own output may say why.",
                       introduce(peer, meeting_.peers[peer]), rank_, current_call(status)),
           peer});
    }
  }
  const bool over_limit = wait_limit_ > 0 && waited > wait_limit_;
  if (!notices_.is_due(waited) && !over_limit) return;
  const std::string text = fmt::format(
      "rank {} has waited {:.0f} s for {} in {}. That may be slowness or a freeze: rank 0, which "
      "watches the others, has left.",
      rank_, waited, peer < 0 ? "the back end" : name_ranks({peer}), current_call(status));
  if (over_limit) return declare({text + " LOCKSTEP_WAIT_LIMIT sets this limit."});
  notices_.note_given(waited);
  log_notice(text + " Still waiting.");
}

void Monitor::forward_report(const Failure& report, double now) {
  if (!judge_) {
    meeting_.channels[0].queue(health_.status(now));
    meeting_.channels[0].send(report);
  } else if (report.is_mismatch) {
    judge_->note_mismatch(report, now);
  } else {
    declare(report);
  }
}

void Monitor::read_channel(int peer, double now) {
  Channel& channel = meeting_.channels[peer];
  while (const auto packet = channel.receive()) {
    judge_ ? hear_member(peer, *packet, now) : hear_coordinator(*packet, now);
  }
  if (channel.is_open() || health_.departure_of(peer)) return;
  declare(judge_ ? judge_->death(peer) : death_of(0, meeting_.peers[0], nullptr));
}

void Monitor::hear_member(int peer, const Packet& packet, double now) {
  if (auto status = packet.as<Status>()) {
    judge_->hear(peer, std::move(*status), now);
  } else if (const auto report = packet.as<Failure>()) {
    forward_report({printable(report->text, kLongestVerdict), report->culprit, report->is_mismatch},
                   now);
  } else if (auto goodbye = packet.as<Goodbye>()) {
    goodbye->rank = peer;
    judge_->note_departure(peer);
    health_.note_departure(*goodbye);
    meeting_.channels[peer] = Channel();
    for (Channel& channel : meeting_.channels) channel.queue(*goodbye);
  }
}

void Monitor::hear_coordinator(const Packet& packet, double now) {
  coordinator_heard_ = now;
  if (const auto overview = packet.as<Overview>()) {
    overview_ = printable(overview->table, kLongestVerdict);
  } else if (const auto notice = packet.as<Notice>()) {
    log_notice(printable(notice->text, kLongestVerdict));
  } else if (const auto goodbye = packet.as<Goodbye>()) {
    health_.note_departure(*goodbye);
  } else if (const auto verdict = packet.as<Failure>()) {
    failure_is_known_ = true;
    health_.fail({printable(verdict->text, kLongestVerdict), verdict->culprit});
  }
}

void Monitor::receive_visitor(Gate::Visitor& visitor, double now) {
  if (visitor.greeting.header.type == Dial::kType) return mesh_.answer(visitor);
  if (visitor.greeting.header.type == TraceDial::kType) {
    if (tracing_ != nullptr) tracing_->admit(visitor);
    return;
  }
  const auto join = judge_ ? screen_join(visitor, meeting_.credentials) : std::nullopt;
  if (!join) return;
  // A rank that has left may be early for the next group. Without an answer it tries again.
  if (meeting_.channels[join->rank].is_open()) read_channel(join->rank, now);
  if (meeting_.channels[join->rank].is_open() && !health_.failed()) {
    refuse_taken_rank(visitor, join->rank);
  }
}

}  // namespace lockstep::dist::detail
