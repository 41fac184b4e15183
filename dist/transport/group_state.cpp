#include "lockstep/dist/transport/group_state.h"

#include <algorithm>

#include "lockstep/dist/os/exit_report.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/kernels/detail/activity.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {
namespace {

constexpr std::chrono::seconds kVerdictWait{3};

// The signature of an exchange describes its first message, and has that peer for a root.
std::string describe_exchange(const Signature& first, size_t sends, size_t receives) {
  if (sends + receives != 1) return fmt::format("exchange ({} out, {} in)", sends, receives);
  return fmt::format("{} {}[{}] {} rank {}", sends == 1 ? "send" : "recv", to_string(first.dtype),
                     first.count, sends == 1 ? "to" : "from", first.root);
}

std::string name_culprit(const Failure& failure) {
  if (failure.culprit < 0) return "";
  return failure.other_end < 0 ? name_ranks({failure.culprit})
                               : name_link(failure.culprit, failure.other_end);
}

}  // namespace

// Setup's own collectives have negative numbers, so that the program's count from 1.
std::string name_collective(int64_t sequence) {
  return sequence > 0 ? fmt::format("collective {}", sequence) : "rank setup";
}

std::string current_call(const Status& status) {
  if (status.sequence < 0) return "rank setup";
  const std::string call = fmt::format("{} at {}", status.call, status.site);
  return status.sequence > 0 ? fmt::format("collective {}, {}", status.sequence, call) : call;
}

std::string name_link(int one, int other) {
  return fmt::format("the link between ranks {} and {}", std::min(one, other),
                     std::max(one, other));
}

void GroupState::enter(const Call& call) {
  const std::lock_guard lock(mutex_);
  call_ = call.signature;
  site_ = call.site;
  sends_ = call.sends.size();
  receives_ = call.receives.size();
  ++calls_in_flight_;
}

void GroupState::leave(const Call& call) {
  const std::lock_guard lock(mutex_);
  --calls_in_flight_;
  if (call.signature.op != Op::exchange) finished_ = call.signature.sequence;
}

void GroupState::note_blocked_on(int peer) {
  const std::lock_guard lock(mutex_);
  awaited_ = peer;
  if (!blocked_.exchange(true, std::memory_order_relaxed)) blocked_since_.reset();
}

std::shared_ptr<Traffic> GroupState::traffic_with(int peer) {
  const std::lock_guard lock(mutex_);
  return traffic_[peer] = std::make_shared<Traffic>();
}

Status GroupState::status(double now) {
  const std::lock_guard lock(mutex_);
  const bool blocked = calls_in_flight_ > 0 && blocked_.load(std::memory_order_relaxed);
  if (blocked && !blocked_since_) blocked_since_ = now;
  std::vector<LinkStatus> links;
  for (const auto& [peer, traffic] : traffic_)
    links.push_back({peer, traffic->sent, traffic->received, traffic->is_starved});
  return {.step = activity::step.load(std::memory_order_relaxed),
          .sequence = call_.sequence,
          .finished = finished_,
          .phase = activity::to_string(activity::phase.load(std::memory_order_relaxed)),
          .call = call_.op == Op::exchange ? describe_exchange(call_, sends_, receives_)
                                           : describe(call_),
          .site = describe(site_),
          .in_call = calls_in_flight_ > 0,
          .awaited = blocked ? awaited_ : -1,
          .blocked_seconds = blocked ? now - *blocked_since_ : 0,
          .links = std::move(links)};
}

void GroupState::note_departure(const Goodbye& goodbye) {
  const std::lock_guard lock(mutex_);
  departures_[goodbye.rank] = goodbye;
  if (!earliest_departure_ || goodbye.finished < earliest_departure_->finished) {
    earliest_departure_ = goodbye;
  }
  news_.notify_all();
  queue_waker_.wake();
}

std::optional<Goodbye> GroupState::departure_of(int rank) {
  const std::lock_guard lock(mutex_);
  const auto found = departures_.find(rank);
  return found != departures_.end() ? std::optional(found->second) : std::nullopt;
}

std::optional<Goodbye> GroupState::deserter_from(int64_t sequence) {
  const std::lock_guard lock(mutex_);
  if (earliest_departure_ && earliest_departure_->finished < sequence) return earliest_departure_;
  return std::nullopt;
}

void GroupState::await_news_of(int rank, double seconds) {
  std::unique_lock lock(mutex_);
  news_.wait_for(lock, std::chrono::duration<double>(seconds),
                 [&] { return verdict_is_settled() || departures_.contains(rank); });
}

void GroupState::throw_failure() {
  const Failure cause = failure();
  if (cause.is_loss()) throw RankLost(cause.text);
  throw Error(cause.text);
}

void GroupState::fail(const Failure& failure) {
  const std::lock_guard lock(mutex_);
  if (failed()) return;
  failure_ = failure;
  // A rank that is blamed for its silence, and wakes to hear of it, has not failed by exiting.
  if (failure.culprit != rank_ || !blames_itself_) note_peer_failure(name_culprit(failure));
  failed_.store(true, std::memory_order_release);
  news_.notify_all();
  queue_waker_.wake();
  monitor_waker_.wake();
}

Failure GroupState::failure() {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void GroupState::report(const Failure& failure) {
  {
    std::unique_lock lock(mutex_);
    if (!report_) report_ = failure;
    blames_itself_ |= failure.culprit == rank_;
    monitor_waker_.wake();
    news_.wait_for(lock, kVerdictWait, [&] { return verdict_is_settled(); });
  }
  fail(failure);
}

std::optional<Failure> GroupState::take_report() {
  const std::lock_guard lock(mutex_);
  return std::exchange(report_, std::nullopt);
}

}  // namespace lockstep::dist::detail
