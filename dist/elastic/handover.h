#pragma once

#include <functional>
#include <optional>

#include "lockstep/dist/elastic.h"
#include "lockstep/dist/elastic/journal.h"
#include "lockstep/dist/elastic/membership.h"

namespace lockstep::dist::detail {

// Who has come and gone. The rank that is furthest ahead keeps it up to date for all.
struct Chronicle {
  struct Change : RankChange {
    auto fields() {
      return std::tie(event, rank, host, pid, reason, step, ranks, time, seconds, generation);
    }
  };
  std::vector<Change> changes;
  Generation last;     // The one that the changes lead to.
  std::string writer;  // The id of the rank 0 that has the run's files.
  int64_t step = 0;    // Of the last change.
  auto fields() { return std::tie(changes, last, writer, step); }
};

// What a rank has of the run.
struct Holdings {
  Journal journal;
  Chronicle chronicle;
  bool is_newcomer = false;
  // Its tensors may differ from those of others with as long a journal.
  bool may_differ = false;
  // A checkpoint's bytes, to be loaded when the journal has been read to its end.
  std::optional<std::string> state;
};

// Collective, and a generation's first call. The rank with the longest journal brings the others up
// to date. `pack` gives its state, `step` is where it is, and `since_ns` when it last got on.
void hand_over(const ProcessGroup& group, Membership& membership, Holdings& own, int64_t step,
               int64_t since_ns, const std::function<std::string()>& pack);

}  // namespace lockstep::dist::detail
