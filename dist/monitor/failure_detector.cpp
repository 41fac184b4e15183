#include "lockstep/dist/monitor/failure_detector.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <utility>

#include "lockstep/dist/os/text.h"
#include "lockstep/dist/transport/group_state.h"

namespace lockstep::dist::detail {
namespace {

// How long a verdict on a mismatch waits for the remaining ranks to make their calls.
constexpr double kRollCallSeconds = 0.6;
// Slowness is worth a notice after this long, if no timeout is set.
constexpr double kDefaultAdviceSeconds = 30;

}  // namespace

std::vector<std::string> status_cells(const Status& status) {
  std::vector<std::string> cells{fmt::format("step {}", status.step), status.phase};
  const char* when = status.in_call ? "in" : "after";
  if (status.sequence > 0) {
    cells.push_back(fmt::format("{} collective {}: {}", when, status.sequence, status.call));
  } else if (status.sequence == 0 && !status.site.empty()) {
    cells.push_back(fmt::format("{} {}", when, status.call));
  } else {
    cells.emplace_back(status.in_call ? "in rank setup" : "no collective yet");
  }
  cells.push_back(status.sequence >= 0 ? status.site : "");
  return cells;
}

std::string introduce(int rank, const Peer& peer) {
  return fmt::format("rank {} (pid {} on {})", rank, peer.pid, peer.host);
}

Failure death_of(int rank, const Peer& peer, const Status* last_status) {
  std::string seen;
  if (last_status != nullptr) {
    const auto cells = status_cells(*last_status);
    seen = fmt::format(" It was last seen at {} ({}), {}.", cells[0], cells[1], cells[2]);
  }
  return Failure::of_loss(
      Failure::kDeath,
      fmt::format("{} died: its connection closed without a goodbye.{} It crashed or was "
                  "killed; its own output, or the kernel's log, says why.",
                  introduce(rank, peer), seen),
      rank);
}

bool WaitNotices::is_due(double waited) {
  if (waited < given_at_) given_at_ = 0;  // That wait is over.
  return waited > std::max(timeout_ > 0 ? timeout_ : kDefaultAdviceSeconds, 2 * given_at_);
}

FailureDetector::FailureDetector(const Settings& settings, std::vector<Peer> peers)
    : timeout_(settings.timeout),
      wait_limit_(settings.wait_limit),
      peers_(std::move(peers)),
      ranks_(peers_.size()),
      notices_(settings.timeout) {}

void FailureDetector::hear(int rank, Status status, double now) {
  ranks_[rank].status = std::move(status);
  ranks_[rank].was_heard = true;
  ranks_[rank].last_heard = now;
}

void FailureDetector::note_mismatch(const Failure& report, double now) {
  if (!mismatch_) mismatch_ = report;
  if (!dispute_began_) dispute_began_ = now;
}

Failure FailureDetector::death(int rank) const {
  return death_of(rank, peers_[rank], ranks_[rank].was_heard ? &ranks_[rank].status : nullptr);
}

// Ranks behind one broken link fall silent at slightly different times, and are named together.
bool FailureDetector::seems_silent(const Rank& rank, double now) const {
  return timeout_ > 0 && !rank.has_left && now - rank.last_heard > 0.6 * timeout_;
}

std::string FailureDetector::table(double now) const {
  std::vector<std::vector<std::string>> rows;
  for (const Rank& rank : ranks_) {
    auto& cells = rows.emplace_back(status_cells(rank.status));
    if (rank.has_left) cells.emplace_back("has left");
    if (seems_silent(rank, now)) cells.emplace_back("<- silent since this report");
  }
  return rank_table(rows);
}

std::optional<Failure> FailureDetector::silence(double now) const {
  std::vector<int> silent;
  bool timed_out = false;
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    if (!seems_silent(ranks_[rank], now)) continue;
    silent.push_back(rank);
    timed_out |= now - ranks_[rank].last_heard > timeout_;
  }
  if (!timed_out) return std::nullopt;
  const std::string who =
      silent.size() == 1 ? introduce(silent[0], peers_[silent[0]]) : name_ranks(silent);
  return Failure::of_loss(
      Failure::kSilence,
      fmt::format("{} gave no sign of life for {:g} s: frozen, or cut off from rank 0.\n"
                  "{}\nUnder a debugger, use --timeout 0 or LOCKSTEP_TIMEOUT=0.",
                  who, timeout_, table(now)),
      silent[0]);
}

// No rank can finish a collective on which some disagree, so their latest calls are enough.
std::optional<int64_t> FailureDetector::disputed_sequence() const {
  std::map<int64_t, const std::string*> calls;
  for (const Rank& rank : ranks_) {
    if (rank.status.sequence == 0) continue;
    const auto [first, is_new] = calls.emplace(rank.status.sequence, &rank.status.call);
    if (!is_new && *first->second != rank.status.call) return rank.status.sequence;
  }
  return std::nullopt;
}

std::optional<Failure> FailureDetector::disagreement(double now) {
  const auto sequence = disputed_sequence();
  if (sequence && !dispute_began_) dispute_began_ = now;
  if (!dispute_began_) return std::nullopt;
  const bool roll_call_over = now - *dispute_began_ >= kRollCallSeconds;
  if (!sequence) {
    if (!roll_call_over || !mismatch_) return std::nullopt;
    return Failure{fmt::format("{}\n{}", mismatch_->text, table(now))};
  }

  std::vector<std::vector<std::string>> rows;
  for (const auto& [status, was_heard, has_left, last_heard] : ranks_) {
    if (status.sequence == *sequence) {
      rows.push_back({status.call, status.site});
    } else if (roll_call_over || has_left) {
      rows.push_back({has_left ? "has left" : "has not reached it", ""});
    } else {
      return std::nullopt;
    }
  }
  return Failure{fmt::format(
      "ranks disagree on {}:\n{}\nEvery rank must call the same collectives in the same order.",
      name_collective(*sequence), rank_table(rows))};
}

void FailureDetector::update_stalls() {
  const auto before = std::exchange(stalls_, {});
  for (int receiver = 0; receiver < std::ssize(ranks_); ++receiver) {
    const Rank& rank = ranks_[receiver];
    if (rank.has_left || rank.status.blocked_seconds <= 0) continue;
    for (const LinkStatus& link : rank.status.links) {
      if (!link.is_starved || link.peer < 0 || link.peer >= std::ssize(ranks_)) continue;
      const std::vector<LinkStatus>& theirs = ranks_[link.peer].status.links;
      const auto far_end = std::find_if(theirs.begin(), theirs.end(), [&](const LinkStatus& end) {
        return end.peer == receiver;
      });
      if (far_end == theirs.end() || far_end->sent <= link.received) continue;
      const auto known = before.find({link.peer, receiver});
      const bool goes_on = known != before.end() && known->second.received == link.received;
      stalls_[{link.peer, receiver}] = {link.received, far_end->sent - link.received,
                                        goes_on ? known->second.since : rank.last_heard};
    }
  }
}

// A slow link is no broken one: any byte that arrives starts the count anew.
std::optional<Failure> FailureDetector::broken_link(double now) const {
  for (const auto& [ends, stall] : stalls_) {
    const auto [sender, receiver] = ends;
    if (timeout_ == 0 || ranks_[receiver].last_heard - stall.since <= timeout_) continue;
    if (seems_silent(ranks_[sender], now) || seems_silent(ranks_[receiver], now)) continue;
    return Failure{.text = fmt::format(
                       "{} failed: {} has sent {} bytes that have not reached {} for {:g} s. "
                       "Both still reach rank 0.\n{}\nCheck the route and any firewall between "
                       "the two, and the MTU: a path may drop only large packets.",
                       name_link(sender, receiver), introduce(sender, peers_[sender]),
                       stall.missing, introduce(receiver, peers_[receiver]), timeout_, table(now)),
                   .culprit = sender,
                   .other_end = receiver};
  }
  return std::nullopt;
}

int FailureDetector::longest_blocked() const {
  const auto blocked = [](const Rank& rank) {
    return rank.has_left ? 0 : rank.status.blocked_seconds;
  };
  const auto longest = std::max_element(ranks_.begin(), ranks_.end(),
                                        [&](auto& a, auto& b) { return blocked(a) < blocked(b); });
  return blocked(*longest) > 0 ? static_cast<int>(longest - ranks_.begin()) : -1;
}

// The ranks that have not come, and not the neighbour that only passes the delay on.
std::vector<int> FailureDetector::awaited_by(int rank) const {
  const Status& waiter = ranks_[rank].status;
  std::vector<int> late;
  for (int other = 0; other < std::ssize(ranks_) && waiter.sequence != 0; ++other) {
    const Status& status = ranks_[other].status;
    const bool has_come = status.sequence == waiter.sequence || status.finished >= waiter.sequence;
    if (!has_come) late.push_back(other);
  }
  if (late.empty() && waiter.awaited >= 0) late.push_back(waiter.awaited);
  return late;
}

// The ranks at the end of this rank's chain of waits, if they have long waited for each other.
std::vector<int> FailureDetector::circle_of_waits(int rank) const {
  const double long_wait = ranks_[rank].status.blocked_seconds / 2;
  std::vector<int> chain;
  while (rank >= 0 && rank < std::ssize(ranks_) && !ranks_[rank].has_left &&
         ranks_[rank].status.blocked_seconds > long_wait) {
    if (const auto start = std::find(chain.begin(), chain.end(), rank); start != chain.end()) {
      std::sort(start, chain.end());
      return {start, chain.end()};
    }
    chain.push_back(rank);
    rank = ranks_[rank].status.awaited;
  }
  return {};
}

std::string FailureDetector::explain_circle(int rank) const {
  const std::vector<int> circle = circle_of_waits(rank);
  if (circle.empty()) return "";
  const bool has_message = std::any_of(circle.begin(), circle.end(), [&](int member) {
    return ranks_[member].status.sequence == 0;
  });
  if (!has_message) {
    return fmt::format("\nThe calls of {} agree, so check the network between them.",
                       name_ranks(circle));
  }
  return fmt::format(
      "\nIt looks like a deadlock: {} wait for each other. A send may wait for its "
      "recv, so swap data with exchange, and put no collective between the two.",
      name_ranks(circle));
}

std::string FailureDetector::describe_wait(int rank, double now) const {
  const Status& status = ranks_[rank].status;
  const std::vector<int> late = awaited_by(rank);
  return fmt::format("rank {} has waited {:.0f} s for {} in {}. All ranks are alive:\n{}{}", rank,
                     status.blocked_seconds, late.empty() ? "the back end" : name_ranks(late),
                     current_call(status), table(now), explain_circle(rank));
}

std::optional<Failure> FailureDetector::verdict(double now) {
  if (auto failure = silence(now)) return failure;
  if (auto failure = disagreement(now)) return failure;
  update_stalls();
  if (auto failure = broken_link(now)) return failure;
  const int waiter = longest_blocked();
  if (waiter < 0 || wait_limit_ == 0 || ranks_[waiter].status.blocked_seconds <= wait_limit_) {
    return std::nullopt;
  }
  return Failure{
      fmt::format("{}\nThat is over the limit of {:g} s. If so long a wait is normal, "
                  "raise LOCKSTEP_WAIT_LIMIT.",
                  describe_wait(waiter, now), wait_limit_)};
}

std::optional<FailureDetector::Advice> FailureDetector::advice(double now) {
  const int longest = longest_blocked();
  const double seconds = longest < 0 ? 0 : ranks_[longest].status.blocked_seconds;
  const auto silent = [&](const Rank& rank) { return seems_silent(rank, now); };
  if (!notices_.is_due(seconds) || std::any_of(ranks_.begin(), ranks_.end(), silent))
    return std::nullopt;
  // The verdict on that link is near, and says more.
  for (const auto& [ends, stall] : stalls_) {
    if (timeout_ > 0 && now - stall.since > timeout_ / 2) return std::nullopt;
  }

  notices_.note_given(seconds);
  // The lowest waiting rank prints it: one copy, and most often where the job's output goes.
  int recipient = 0;
  while (ranks_[recipient].has_left || ranks_[recipient].status.blocked_seconds <= 0) ++recipient;
  const std::string limit = wait_limit_ > 0 ? fmt::format(", for up to {:g} s", wait_limit_) : "";
  return Advice{recipient, fmt::format("{}\nStill waiting{}.", describe_wait(longest, now), limit)};
}

}  // namespace lockstep::dist::detail
