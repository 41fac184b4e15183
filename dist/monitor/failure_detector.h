#pragma once

#include <map>
#include <optional>

#include "lockstep/dist/settings.h"
#include "lockstep/dist/wire/messages.h"

namespace lockstep::dist::detail {

// The cells of a rank's line in a table: step, phase and collective.
std::vector<std::string> status_cells(const Status& status);
// "rank 2 (pid 4242 on node7)"
std::string introduce(int rank, const Peer& peer);
Failure death_of(int rank, const Peer& peer, const Status* last_status);

// A wait is worth a notice after the timeout, and again whenever it has doubled.
class WaitNotices {
 public:
  explicit WaitNotices(double timeout) : timeout_(timeout) {}
  bool is_due(double waited);
  void note_given(double waited) { given_at_ = waited; }

 private:
  double timeout_, given_at_ = 0;
};

// The coordinator's reasoning: from heartbeats to a verdict. It has no clock and no sockets.
class FailureDetector {
 public:
  struct Advice {
    int recipient;
    std::string text;
  };

  FailureDetector(const Settings& settings, std::vector<Peer> peers);

  void hear(int rank, Status status, double now);
  void note_departure(int rank) { ranks_[rank].has_left = true; }
  bool has_left(int rank) const { return ranks_[rank].has_left; }
  void note_mismatch(const Failure& report, double now);
  Failure death(int rank) const;

  // Once a heartbeat: a rank that is silent, calls that disagree, a link that loses bytes, or a
  // wait over the limit.
  std::optional<Failure> verdict(double now);
  // For a rank that has long waited for others that are alive.
  std::optional<Advice> advice(double now);
  std::string table(double now) const;

 private:
  struct Rank {
    Status status;
    bool was_heard = false, has_left = false;
    double last_heard = 0;
  };

  // Bytes that one rank has sent, and that another waits for in vain.
  struct Stall {
    uint64_t received = 0, missing = 0;
    double since = 0;
  };

  bool seems_silent(const Rank& rank, double now) const;
  std::optional<Failure> silence(double now) const;
  std::optional<int64_t> disputed_sequence() const;
  std::optional<Failure> disagreement(double now);
  void update_stalls();
  std::optional<Failure> broken_link(double now) const;
  int longest_blocked() const;
  std::vector<int> awaited_by(int rank) const;
  std::vector<int> circle_of_waits(int rank) const;
  std::string explain_circle(int rank) const;
  std::string describe_wait(int rank, double now) const;

  double timeout_, wait_limit_;
  std::vector<Peer> peers_;
  std::vector<Rank> ranks_;
  std::optional<Failure> mismatch_;
  std::optional<double> dispute_began_;
  std::map<std::pair<int, int>, Stall> stalls_;  // By sender and receiver.
  WaitNotices notices_;
};

}  // namespace lockstep::dist::detail
