#include "checks/replay.h"

#include <algorithm>

#include "checks/mistake.h"

namespace course {
namespace {

std::string amount(const Transfer& transfer) {
  return text(counted(transfer.numbers, "number"), " (", transfer.bytes, " bytes)");
}

bool same_amount(const Transfer& a, const Transfer& b) {
  return a.numbers == b.numbers && a.bytes == b.bytes;
}

class Player {
 public:
  explicit Player(const Journals& journals) : journals_(journals), places_(journals.size()) {}

  Replay play() {
    for (bool moved = true; moved && result_.fault.empty();) {
      moved = false;
      for (int rank = 0; rank < size(); ++rank) moved |= advance(rank);
    }
    int returned = 0;
    for (int rank = 0; rank < size(); ++rank) {
      const Entry* entry = current(rank);
      if (entry == nullptr || entry->kind > Entry::done) return result_;
      returned += entry->kind == Entry::done;
    }
    result_.finished = returned == size();
    if (!result_.finished && result_.fault.empty()) result_.fault = describe_deadlock(returned);
    return result_;
  }

 private:
  struct Place {
    size_t entry = 0;
    int hops_before = 0, hops_after = 0;
    bool has_sent = false, has_received = false;
    std::vector<const Entry*> collectives;
  };

  int size() const { return static_cast<int>(journals_.size()); }

  // Null while the rank computes.
  const Entry* current(int rank) const {
    const size_t entry = places_[rank].entry;
    return entry < journals_[rank].size() ? &journals_[rank][entry] : nullptr;
  }
  bool is_sending(int rank) const {
    return current(rank) && current(rank)->sent.peer >= 0 && !places_[rank].has_sent;
  }
  bool is_receiving(int rank) const {
    return current(rank) && current(rank)->received.peer >= 0 && !places_[rank].has_received;
  }

  bool advance(int rank) {
    const Entry* entry = current(rank);
    if (entry == nullptr || entry->kind >= Entry::done) return false;
    Place& place = places_[rank];
    if (is_sending(rank)) return deliver(rank, entry->sent.peer);
    if (is_receiving(rank)) return false;
    if (entry->kind == Entry::wait && !all_have_started(entry->number)) return false;
    if (entry->kind == Entry::collective) start_collective(rank, *entry);
    ++place.entry;
    place.hops_before = place.hops_after;
    place.has_sent = place.has_received = false;
    return true;
  }

  bool deliver(int from, int to) {
    if (!is_receiving(to) || current(to)->received.peer != from) return false;
    const Entry &send = *current(from), &recv = *current(to);
    if (!same_amount(send.sent, recv.received)) {
      result_.fault = with_cause(
          text("Rank ", from, " sends ", amount(send.sent), " at ", send.site, ", but rank ", to,
               " expects ", amount(recv.received), " at ", recv.site, "."),
          "pieces differ in length, so the tensor that receives must be as long as the piece that "
          "arrives. Or the two ranks mean different pieces.");
      return false;
    }
    Place &sender = places_[from], &receiver = places_[to];
    const int hop = std::max(sender.hops_before, receiver.hops_before) + 1;
    for (int* hops : {&sender.hops_after, &receiver.hops_after, &result_.hops}) {
      *hops = std::max(*hops, hop);
    }
    sender.has_sent = receiver.has_received = true;
    result_.deliveries.push_back({from, to, sender.entry, receiver.entry, hop});
    return true;
  }

  bool all_have_started(int number) const {
    return std::all_of(places_.begin(), places_.end(),
                       [&](const Place& place) { return std::ssize(place.collectives) > number; });
  }

  void start_collective(int rank, const Entry& own) {
    for (int other = 0; other < size(); ++other) {
      if (std::ssize(places_[other].collectives) <= own.number) continue;
      const Entry& theirs = *places_[other].collectives[own.number];
      if (own.text == theirs.text && same_amount(own.sent, theirs.sent)) continue;
      const auto line = [](int who, const Entry& call) {
        return text("\n  rank ", who, ": ", call.text, " of ", amount(call.sent), " at ",
                    call.site);
      };
      result_.fault = with_cause(text("The ranks disagree on collective ", own.number + 1, ":",
                                      line(other, theirs), line(rank, own)),
                                 kSameCollectives);
    }
    places_[rank].collectives.push_back(&own);
  }

  std::string describe_deadlock(int returned) const {
    std::string table = "Deadlock: no rank can go on.";
    int only_sending = 0, only_receiving = 0, in_collective = 0;
    for (int rank = 0; rank < size(); ++rank) {
      const Entry& entry = *current(rank);
      table += text("\n  rank ", rank, entry.kind == Entry::done ? " has returned" : " waits");
      if (is_sending(rank)) table += text(" to send to rank ", entry.sent.peer);
      if (is_sending(rank) && is_receiving(rank)) table += " and";
      if (is_receiving(rank)) table += text(" to receive from rank ", entry.received.peer);
      if (entry.kind == Entry::wait) table += " in " + entry.text;
      if (entry.kind != Entry::done) table += " at " + entry.site;
      only_sending += is_sending(rank) && entry.received.peer < 0;
      only_receiving += is_receiving(rank) && entry.sent.peer < 0;
      in_collective += entry.kind == Entry::wait;
    }
    if (only_sending == size() || only_receiving == size()) {
      return with_cause(table, text("all ranks ", only_sending > 0 ? "send" : "receive",
                                    " first. A send waits for its recv, and a recv for its send, "
                                    "so do both at once with exchange."));
    }
    if (in_collective > 0) return with_cause(table, kSameCollectives);
    return with_cause(table, text(returned > 0 ? "a rank returns too early, or " : "",
                                  "two ranks do not name each other. If a sends to b, then b must "
                                  "receive from a at the same point."));
  }

  static constexpr const char* kSameCollectives =
      "a collective inside an `if`, or after an early return. Every rank must make the same "
      "calls in the same order, even one that has nothing to add.";

  const Journals& journals_;
  std::vector<Place> places_;
  Replay result_;
};

}  // namespace

Replay replay(const Journals& journals) { return Player(journals).play(); }

}  // namespace course
