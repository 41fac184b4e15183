#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "lockstep/dist/collectives/data_backend.h"
#include "lockstep/dist/collectives/executor.h"
#include "lockstep/dist/transport/mesh.h"

namespace lockstep::dist::detail {

// A call on its way through the queue.
struct QueuedCall {
  enum class Stage : uint8_t { queued, moving, launched, done };

  QueuedCall(Call call, int rank, int world_size) : call(std::move(call)), plan(rank, world_size) {}
  bool is_done() const { return stage.load(std::memory_order_acquire) == Stage::done; }

  Call call;
  Plan plan;
  std::shared_ptr<Engine> engine;  // Null if our transports do it all.
  std::unique_ptr<Operation> operation;
  std::atomic<Stage> stage{Stage::queued};
  int64_t begin_ns = 0;  // If traced.
};

// The one queue of a group. Whoever holds its lock drives it: a caller that waits or polls, or else
// the communication thread, which steps aside whenever a caller wants the lock.
class Queue {
 public:
  struct Pace {
    bool use_thread = false;
    bool may_spin = false;  // Not when ranks outnumber cores.
  };

  Queue(const Settings& settings, Health& health, Mesh& mesh);
  ~Queue();

  // Until this is called, collectives are setup's own and stay out of the program's count.
  void open_for_program(Pace pace, std::shared_ptr<Engine> host, std::shared_ptr<Engine> device);

  void run(Call call);
  std::shared_ptr<QueuedCall> submit(Call call);
  void wait(QueuedCall& job);
  bool test(QueuedCall& job);
  void progress() {
    if (!pace_.use_thread && has_jobs_.load(std::memory_order_relaxed)) poll();
  }
  void wait_for_all();

 private:
  class Turn;

  std::shared_ptr<QueuedCall> enqueue(Call call);
  void poll();
  void serve_in_background();
  template <class Finished>
  void drive(Finished finished, int64_t spin_ns);
  void offer_core(int64_t now);
  bool pass();
  bool guarded_pass();
  bool advance(QueuedCall& job, bool may_launch);
  void finish(QueuedCall& job);
  void sleep();
  void check_for_deserters();
  void blame(const LinkLost& lost);

  const int rank_, world_size_;
  const Algorithm algorithm_;
  Health& health_;
  Pace pace_;
  std::shared_ptr<Engine> host_engine_, device_engine_;

  std::mutex mutex_;
  Executor executor_;
  Poller poller_;
  std::deque<std::shared_ptr<QueuedCall>> jobs_;
  int64_t sequence_;
  bool awaits_engine_ = false;  // In the last pass.
  int64_t crowded_until_ns_ = 0;
  std::atomic<bool> has_jobs_{false};

  std::atomic<int> callers_at_door_{0};
  bool closing_ = false;
  std::condition_variable work_for_thread_;
  std::thread thread_;
};

}  // namespace lockstep::dist::detail
