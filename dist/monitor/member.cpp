// The role of every rank but 0: it sends heartbeats to rank 0, and watches for its silence.
#include <fmt/format.h>

#include "lockstep/dist/monitor/failure_detector.h"
#include "lockstep/dist/monitor/monitor.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/kernels/log.h"

namespace lockstep::dist::detail {
namespace {

constexpr double kKnockSeconds = 0.5;

class Member final : public Role {
 public:
  Member(const Settings& settings, Connections& connections, GroupState& state, const Mesh& mesh)
      : Role(settings, connections, state), mesh_(mesh) {}

  void send_heartbeat(double now) override {
    const Status status = state_.status(now);
    Channel& coordinator = channels_[0];
    if (!coordinator.has_backlog()) coordinator.send(status);

    if (state_.departure_of(0)) return watch_awaited_rank(status, now);
    if (timeout_ > 0 && now - coordinator_heard_ > timeout_) {
      const auto own = status_cells(status);
      declare(Failure::of_loss(
          Failure::kSilence,
          fmt::format("{} gave no sign of life for {:g} s: frozen, or cut off from rank {}. Its "
                      "last word on the job was:\n{}\nRank {} is now at {} ({}), {}.\n"
                      "Under a debugger, use --timeout 0 or LOCKSTEP_TIMEOUT=0.",
                      introduce(0, peers_[0]), timeout_, rank_, overview_, rank_, own[0], own[1],
                      own[2]),
          0));
    }
  }

  void report(const Failure& failure, double now) override {
    channels_[0].queue(state_.status(now));
    channels_[0].send(failure);
  }

 private:
  void hear(int, const Packet& packet, double now) override {
    coordinator_heard_ = now;
    if (const auto overview = packet.as<Overview>()) {
      overview_ = printable(overview->table, kLongestVerdict);
    } else if (const auto notice = packet.as<Notice>()) {
      log_notice(printable(notice->text, kLongestVerdict));
    } else if (const auto goodbye = packet.as<Goodbye>()) {
      state_.note_departure(*goodbye);
    } else if (auto verdict = packet.as<Failure>()) {
      failure_is_known_ = true;
      verdict->text = printable(verdict->text, kLongestVerdict);
      state_.fail(*verdict);
    }
  }

  Failure death(int) const override { return death_of(0, peers_[0], nullptr); }

  // Rank 0 has left, so nobody tells this rank of the others any more.
  void watch_awaited_rank(const Status& status, double now) {
    const int peer = status.awaited;
    const double waited = status.blocked_seconds;
    if (peer >= 0 && now >= next_knock_) {
      next_knock_ = now + kKnockSeconds;
      if (mesh_.has_gone_unlinked(peer)) {
        return declare(Failure::of_loss(
            Failure::kDeath,
            fmt::format("{} has ended, but rank {} waits for it in {}. Its own output may say why.",
                        introduce(peer, peers_[peer]), rank_, current_call(status)),
            peer));
      }
    }
    // A rank that left has closed its links, and ours should have shown that.
    if (peer >= 0 && timeout_ > 0 && waited > timeout_ && state_.departure_of(peer)) {
      return declare(
          {.text = fmt::format("{} failed: rank {} has left, but its last bytes have not "
                               "reached rank {} for {:g} s.",
                               name_link(rank_, peer), peer, rank_, timeout_),
           .culprit = peer,
           .other_end = rank_});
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

  const Mesh& mesh_;
  const int rank_ = settings_.rank;
  const double timeout_ = settings_.timeout, wait_limit_ = settings_.wait_limit;
  double coordinator_heard_ = 0, next_knock_ = 0;
  WaitNotices notices_{timeout_};  // Once rank 0 has left.
  std::string overview_;
};

}  // namespace

std::unique_ptr<Role> make_member(const Settings& settings, Connections& connections,
                                  GroupState& state, const Mesh& mesh) {
  return std::make_unique<Member>(settings, connections, state, mesh);
}

}  // namespace lockstep::dist::detail
