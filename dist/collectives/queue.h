#pragma once

#include <deque>

#include "lockstep/dist/collectives/data_backend.h"
#include "lockstep/dist/collectives/progress_thread.h"
#include "lockstep/dist/collectives/waiter.h"
#include "lockstep/dist/transport/mesh.h"

namespace lockstep::dist::detail {

// A call on its way through the queue.
struct QueuedCall {
  enum class Stage : uint8_t { waiting, moving, launched, done };

  QueuedCall(Call call, int rank, int world_size) : call(std::move(call)), plan(rank, world_size) {}
  bool is_done() const { return stage.load(std::memory_order_acquire) == Stage::done; }

  Call call;
  Plan plan;
  std::shared_ptr<DataBackend> backend;  // Null if our transports do it all.
  std::unique_ptr<Operation> operation;
  std::atomic<Stage> stage{Stage::waiting};
  int64_t begin_ns = 0;  // If traced.
};

// The one queue of a group. Whoever holds its lock drives it: a caller that waits or polls, or else
// the progress thread, which steps aside whenever a caller wants the lock.
class Queue {
 public:
  struct Pace {
    bool use_thread = false;
    bool may_spin = false;  // Not when ranks outnumber cores.
    bool crosses_network = false;
  };

  Queue(const Settings& settings, GroupState& state, Mesh& mesh);

  // Until this is called, collectives are setup's own and stay out of the program's count.
  void open_for_program(Pace pace, std::shared_ptr<DataBackend> host,
                        std::shared_ptr<DataBackend> device);

  void run(Call call);
  std::shared_ptr<QueuedCall> submit(Call call);
  void wait(QueuedCall& queued);
  bool test(QueuedCall& queued);
  void progress() {
    if (!pace_.use_thread && thread_.has_work()) poll();
  }
  void wait_for_all();

 private:
  Algorithm algorithm_for(const Call& call) const;
  std::shared_ptr<QueuedCall> enqueue(Call call);
  void poll();
  void drive(auto finished, int64_t spin_ns = Waiter::kCallerSpinNs);
  bool guarded_pass();
  bool pass();
  bool advance(QueuedCall& queued, bool may_launch);
  // In blame.cpp.
  void check_for_deserters();
  void blame_current_exception();

  const int rank_, world_size_;
  const Algorithm algorithm_;
  GroupState& state_;
  Pace pace_;
  std::shared_ptr<DataBackend> host_backend_, device_backend_;

  Executor executor_;
  Waiter waiter_;
  std::deque<std::shared_ptr<QueuedCall>> calls_;
  int64_t sequence_;
  bool awaits_backend_ = false;  // In the last pass.
  ProgressThread thread_;        // Also the lock. Last, so that it ends first.
};

}  // namespace lockstep::dist::detail
