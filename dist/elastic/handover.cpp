#include "lockstep/dist/elastic/handover.h"

#include <algorithm>
#include <chrono>

#include "lockstep/dist/os/text.h"
#include "lockstep/dist/wire/gather.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist {

std::string to_string(const RankChange& change) {
  return fmt::format("rank {} (pid {} on {}) {} after step {}", change.rank, change.pid,
                     change.host, change.reason.empty() ? change.event : change.reason,
                     change.step);
}

namespace detail {
namespace {

struct Standing {
  uint8_t has_state = 0, may_differ = 0;
  uint64_t journal = 0;
  auto fields() { return std::tie(has_state, may_differ, journal); }
};

struct Offer {
  Chronicle chronicle;
  uint64_t state_bytes = 0;
  auto fields() { return std::tie(chronicle, state_bytes); }
};

Chronicle continued(Chronicle chronicle, Membership& membership, int64_t step, int64_t since_ns) {
  const Generation& next = membership.generation();
  const std::chrono::duration<double> time = std::chrono::system_clock::now().time_since_epoch();
  const double seconds = 1e-9 * static_cast<double>(activity::now_ns() - since_ns);
  const auto add = [&](const char* event, const Participant& who, const std::string& reason) {
    chronicle.changes.push_back(
        {{event, who.rank, printable(who.host), who.pid, reason, step,
          static_cast<int>(next.members.size()), time.count(), seconds, next.number}});
  };
  for (const Participant& who : chronicle.last.members) {
    if (next.find(who.id) == nullptr)
      add("left", who, membership.fates().try_emplace(who.id, "was cut off").first->second);
  }
  for (const Participant& who : next.members) {
    if (chronicle.last.find(who.id) == nullptr) add("joined", who, "");
  }
  chronicle.last = next;
  chronicle.step = step;
  return chronicle;
}

void add_message(std::vector<Message>& messages, int peer, std::string_view bytes) {
  if (bytes.empty()) return;
  messages.push_back(
      {peer, from_blob(const_cast<char*>(bytes.data()), {std::ssize(bytes)}, DType::u8)});
}

}  // namespace

void hand_over(const ProcessGroup& group, Membership& membership, Holdings& own, int64_t step,
               int64_t since_ns, const std::function<std::string()>& pack) {
  const std::vector<Standing> ranks =
      gather_values(group, Standing{!own.is_newcomer, own.may_differ, own.journal.size()});
  membership.establish();
  const auto is_behind = [](const Standing& a, const Standing& b) {
    return std::tie(a.has_state, a.journal) < std::tie(b.has_state, b.journal);
  };
  const auto donor =
      static_cast<int>(std::max_element(ranks.begin(), ranks.end(), is_behind) - ranks.begin());
  const bool may_differ =
      std::any_of(ranks.begin(), ranks.end(), std::mem_fn(&Standing::may_differ));
  std::vector<int> takers;
  for (int rank = 0; rank < group.world_size(); ++rank) {
    if (rank != donor && (may_differ || is_behind(ranks[rank], ranks[donor])))
      takers.push_back(rank);
  }
  const bool gives = group.rank() == donor;
  const bool takes = std::find(takers.begin(), takers.end(), group.rank()) != takers.end();
  own.may_differ = may_differ && takes;

  std::string state = gives && !takers.empty() ? pack() : "", rest;
  Offer offer;
  if (gives) offer = {continued(own.chronicle, membership, step, since_ns), state.size()};
  offer = gather_values(group, offer)[donor];
  own.chronicle = std::move(offer.chronicle);

  std::vector<Message> sends, receives;
  for (const int rank : gives ? takers : std::vector<int>()) {
    add_message(sends, rank, own.journal.after(ranks[rank].journal));
    add_message(sends, rank, state);
  }
  if (takes) {
    rest.resize(ranks[donor].journal - own.journal.size());
    state.resize(offer.state_bytes);
    add_message(receives, donor, rest);
    add_message(receives, donor, state);
  }
  if (!sends.empty() || takes) group.exchange(sends, receives);
  if (!takes) return;
  own.journal.extend(rest);
  own.state = std::move(state);
  own.is_newcomer = own.may_differ = false;
}

}  // namespace detail
}  // namespace lockstep::dist
