#pragma once

#include <thread>

#include "lockstep/dist/collectives/data_backend.h"
#include "lockstep/dist/monitor/failure_detector.h"
#include "lockstep/dist/rendezvous/rendezvous.h"
#include "lockstep/dist/trace/tracing.h"
#include "lockstep/dist/transport/mesh.h"

namespace lockstep::dist::detail {

// The control plane after rendezvous: one thread per rank, mostly asleep. It trades heartbeats with
// rank 0, answers dials, and turns the first failure anywhere into the same error on every rank.
class Monitor {
 public:
  Monitor(const Settings& settings, Meeting meeting, Health& health, Mesh& mesh, Tracing* tracing);
  ~Monitor();

  // The engine is checked with each heartbeat, and aborted if the job fails. It outlives this.
  void supervise(Engine* engine) { engine_.store(engine); }
  // Says goodbye, unless the job has failed, and ends the thread.
  void stop(bool by_exception);

 private:
  void run();
  void serve_once();
  void send_heartbeats(double now);
  void watch_coordinator(double now);
  void watch_awaited_rank(const Status& status, double now);
  void forward_report(const Failure& report, double now);
  void read_channel(int peer, double now);
  void hear_member(int peer, const Packet& packet, double now);
  void hear_coordinator(const Packet& packet, double now);
  void receive_visitor(Gate::Visitor& visitor, double now);
  void declare(const Failure& failure);
  template <class Message>
  void tell_all(const Message& message);

  const int rank_;
  const double timeout_, wait_limit_, period_;
  Meeting meeting_;
  Health& health_;
  Mesh& mesh_;
  Tracing* tracing_;            // May be null.
  std::optional<Judge> judge_;  // On rank 0.
  std::atomic<Engine*> engine_{nullptr};

  Poller poller_;
  AwakeClock clock_;
  double next_heartbeat_ = 0, coordinator_heard_ = 0, next_knock_ = 0;
  WaitNotices notices_{timeout_};  // Once rank 0 has left.
  std::string overview_;
  bool failure_is_known_ = false;  // To the ranks that we have channels to.

  std::atomic<bool> stopping_{false}, by_exception_{false};
  std::thread thread_;
};

}  // namespace lockstep::dist::detail
