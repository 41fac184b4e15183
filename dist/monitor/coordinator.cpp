// Rank 0's role: it hears every rank's heartbeat, and gives the verdict that all ranks throw.
#include "lockstep/dist/monitor/failure_detector.h"
#include "lockstep/dist/monitor/monitor.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/kernels/log.h"

namespace lockstep::dist::detail {
namespace {

class Coordinator final : public Role {
 public:
  Coordinator(const Settings& settings, Connections& connections, GroupState& state)
      : Role(settings, connections, state),
        credentials_(connections.credentials),
        detector_(settings, peers_) {}

  void send_heartbeat(double now) override {
    detector_.hear(0, state_.status(now), now);
    if (const auto verdict = detector_.verdict(now)) return declare(*verdict);
    if (const auto advice = detector_.advice(now)) {
      if (advice->recipient == 0) log_notice(advice->text);
      channels_[advice->recipient].send(Notice{advice->text});
    }
    const Overview overview{detector_.table(now)};
    for (Channel& channel : channels_) {
      if (!channel.has_backlog()) channel.send(overview);
    }
  }

  void report(const Failure& failure, double now) override {
    failure.is_mismatch ? detector_.note_mismatch(failure, now) : declare(failure);
  }

  void answer(Incoming& incoming, double now) override {
    if (incoming.greeting.as<Knock>())
      return incoming.channel.send(Refusal{"that job was not started with --elastic"});
    const auto join = screen_join(incoming, credentials_);
    if (!join) return;
    // A rank that has left may be early for the next group. Without an answer it tries again.
    if (channels_[join->rank].is_open()) read_channel(join->rank, now);
    if (channels_[join->rank].is_open() && !state_.failed())
      refuse_taken_rank(incoming, join->rank);
  }

 private:
  void hear(int peer, const Packet& packet, double now) override {
    if (auto status = packet.as<Status>()) {
      detector_.hear(peer, std::move(*status), now);
    } else if (auto failure = packet.as<Failure>()) {
      failure->text = printable(failure->text, kLongestVerdict);
      report(*failure, now);
    } else if (auto goodbye = packet.as<Goodbye>()) {
      goodbye->rank = peer;
      detector_.note_departure(peer);
      state_.note_departure(*goodbye);
      channels_[peer] = Channel();
      for (Channel& channel : channels_) channel.queue(*goodbye);
    }
  }

  Failure death(int peer) const override { return detector_.death(peer); }

  const Join& credentials_;
  FailureDetector detector_;
};

}  // namespace

std::unique_ptr<Role> make_coordinator(const Settings& settings, Connections& connections,
                                       GroupState& state) {
  return std::make_unique<Coordinator>(settings, connections, state);
}

}  // namespace lockstep::dist::detail
