#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>

#include "lockstep/dist/os/io.h"
#include "lockstep/dist/transport/call.h"
#include "lockstep/dist/transport/link.h"
#include "lockstep/dist/wire/messages.h"

namespace lockstep::dist::detail {

std::string name_collective(int64_t sequence);
// "collective 41, all_reduce f32[10] at train.cpp:61"
std::string current_call(const Status& status);

// "the link between ranks 1 and 2"
std::string name_link(int one, int other);

// All that the queue and the monitor's thread tell each other: what this rank is doing, who has
// left, and whether the job has failed.
class GroupState {
 public:
  GroupState(int rank, int world_size) : rank_(rank), alone_(world_size == 1) {}

  // ---- What this rank is doing

  void enter(const Call& call);
  void leave(const Call& call);
  // Between these the queue sleeps and nothing moves. The peer is -1 while a back end is awaited.
  void note_blocked_on(int peer);
  void note_moving() { blocked_.store(false, std::memory_order_relaxed); }
  // For a new TCP link to count in.
  std::shared_ptr<Traffic> traffic_with(int peer);
  // `now` is the monitor's clock.
  Status status(double now);

  // ---- Who has left

  void note_departure(const Goodbye& goodbye);
  std::optional<Goodbye> departure_of(int rank);
  // A rank that left before it had finished this collective.
  std::optional<Goodbye> deserter_from(int64_t sequence);
  // Returns early if that rank leaves, or if the job fails or has no coordinator.
  void await_news_of(int rank, double seconds);

  // ---- Failure

  bool failed() const { return failed_.load(std::memory_order_acquire); }
  void throw_if_failed() {
    if (failed()) [[unlikely]]
      throw_failure();
  }
  [[noreturn]] void throw_failure();
  // Only the first counts.
  void fail(const Failure& failure);
  Failure failure();
  // Tells the coordinator and waits for its verdict, so that all ranks throw the same cause. If
  // none comes, the report itself stands. Either way the job has failed on return.
  void report(const Failure& failure);
  std::optional<Failure> take_report();

  const Waker& queue_waker() const { return queue_waker_; }
  const Waker& monitor_waker() const { return monitor_waker_; }

 private:
  bool verdict_is_settled() const { return failed() || alone_ || departures_.contains(0); }

  const int rank_;
  const bool alone_;
  Waker queue_waker_, monitor_waker_;
  std::atomic<bool> failed_{false}, blocked_{false};

  std::mutex mutex_;
  std::condition_variable news_;
  Signature call_;
  CallSite site_;
  size_t sends_ = 0, receives_ = 0;
  int calls_in_flight_ = 0;
  int64_t finished_ = 0;
  int awaited_ = -1;
  std::optional<double> blocked_since_;
  std::map<int, std::shared_ptr<Traffic>> traffic_;
  std::map<int, Goodbye> departures_;
  std::optional<Goodbye> earliest_departure_;
  std::optional<Failure> report_;
  bool blames_itself_ = false;
  Failure failure_;
};

}  // namespace lockstep::dist::detail
