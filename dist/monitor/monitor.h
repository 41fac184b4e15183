#pragma once

#include "lockstep/dist/collectives/data_backend.h"
#include "lockstep/dist/rendezvous/rendezvous.h"
#include "lockstep/dist/transport/mesh.h"

// The control plane after rendezvous: one thread per rank, mostly asleep. It trades heartbeats with
// rank 0, answers dials, and turns the first failure anywhere into the same error on every rank.
namespace lockstep::dist::detail {

constexpr size_t kLongestVerdict = 16 << 10;

// What that thread says and concludes: rank 0 is the coordinator, and any other a member.
class Role {
 public:
  Role(const Settings& settings, Connections& connections, GroupState& state)
      : settings_(settings),
        peers_(connections.peers),
        channels_(connections.channels),
        state_(state) {}
  virtual ~Role() = default;

  virtual void send_heartbeat(double now) = 0;
  // Takes up a failure that this rank has met.
  virtual void report(const Failure& failure, double now) = 0;
  // Takes a connection that none of the monitor's handlers is for, such as a late join.
  virtual void answer(Incoming&, double) {}
  void read_channel(int peer, double now);
  // Fails the job.
  void declare(const Failure& failure);
  // Tells of the failure, or else says goodbye.
  void send_last_words(bool by_exception, double now);

 protected:
  virtual void hear(int peer, const Packet& packet, double now) = 0;
  virtual Failure death(int peer) const = 0;

  const Settings& settings_;
  const std::vector<Peer>& peers_;
  std::vector<Channel>& channels_;
  GroupState& state_;
  bool failure_is_known_ = false;  // To the ranks that we have channels to.
};

std::unique_ptr<Role> make_coordinator(const Settings& settings, Connections& connections,
                                       GroupState& state);
std::unique_ptr<Role> make_member(const Settings& settings, Connections& connections,
                                  GroupState& state, const Mesh& mesh);

class Monitor {
 public:
  // By the type of a connection's first packet. They run on the monitor's thread.
  using Handlers = std::map<uint16_t, std::function<void(Incoming&)>>;

  Monitor(const Settings& settings, Connections connections, GroupState& state, const Mesh& mesh,
          Handlers handlers);
  ~Monitor() { stop(/*by_exception=*/false); }

  // The back end is checked with each heartbeat, and aborted if the job fails. It outlives this.
  void supervise(DataBackend* backend) { backend_.store(backend); }
  // Says goodbye, unless the job has failed, and ends the thread.
  void stop(bool by_exception);

 private:
  void run();
  void serve_once();

  const double period_;
  Connections connections_;
  GroupState& state_;
  const Handlers handlers_;
  const std::unique_ptr<Role> role_;
  std::atomic<DataBackend*> backend_{nullptr};

  Poller poller_;
  AwakeClock clock_;
  double next_heartbeat_ = 0;
  std::atomic<bool> stopping_{false}, by_exception_{false};
  std::thread thread_;
};

}  // namespace lockstep::dist::detail
