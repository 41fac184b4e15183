#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "lockstep/dist/trace/step_timer.h"
#include "lockstep/dist/wire/acceptor.h"

// Each traced rank has a connection of its own to rank 0, on which it reads rank 0's clock and, at
// the end, hands in its part. No collective is used, so tracing works after the job has failed, and
// cannot change which collectives the ranks call.
namespace lockstep::dist::detail {

struct TraceDial {
  static constexpr uint16_t kType = 32;
  int32_t rank = 0;
  std::string session;
  auto fields() { return std::tie(rank, session); }
};

// Asks for rank 0's clock, and is the answer.
struct ClockReading {
  static constexpr uint16_t kType = 33;
  int64_t ns = 0, origin_ns = 0;  // The trace counts from the origin.
  auto fields() { return std::tie(ns, origin_ns); }
};

// A part travels as many of these as its events take. Accept answers the last.
struct TracePart {
  static constexpr uint16_t kType = 34;
  std::string events;
  uint8_t is_last = 1;
  RankTimes times;
  std::vector<int32_t> contexts;  // The GPUs on which the rank has one.
  int64_t context_bytes = 0, dropped = 0;
  int64_t clock_offset_ns = 0, clock_error_ns = 0;
  auto fields() {
    return std::tie(events, is_last, times, contexts, context_bytes, dropped, clock_offset_ns,
                    clock_error_ns);
  }
};

// The end that ranks other than 0 hold.
class TraceSender {
 public:
  // False if rank 0 does not take this rank's trace.
  bool connect(const Peer& coordinator, const TraceDial& dial, bool same_machine,
               const KeepWaiting& keep_waiting);
  // A second comparison, late in the run, corrects for the clocks' drift.
  void compare_clocks(const KeepWaiting& keep_waiting);
  int64_t shared_ns(int64_t own_ns) const;
  bool deliver(TracePart part, const KeepWaiting& keep_waiting);

 private:
  struct Comparison {
    int64_t at_ns = 0, offset_ns = 0, error_ns = INT64_MAX;
  };

  Channel channel_;
  bool same_machine_ = false;
  int64_t origin_ns_ = 0;
  std::vector<Comparison> comparisons_;
};

// Rank 0's end: a thread that sleeps until a sender speaks.
class TraceReceiver {
 public:
  TraceReceiver(int world_size, std::string session, int64_t origin_ns);
  ~TraceReceiver();

  // On the monitor's thread.
  void admit(Incoming& incoming);
  // Waits for the ranks that were admitted and are still connected. Returns the whole parts.
  std::map<int, TracePart> collect(double seconds);

 private:
  struct Sender {
    int rank;
    Channel channel;
    std::string events = {};
  };
  void serve();
  void hear(Sender& sender, const Packet& packet);

  const int world_size_;
  const std::string session_;
  const int64_t origin_ns_;
  std::mutex mutex_;
  std::condition_variable news_;
  std::list<Sender> senders_;
  std::map<int, TracePart> parts_;
  std::atomic<bool> closing_ = false;
  Waker waker_;
  std::thread thread_;
};

}  // namespace lockstep::dist::detail
