#pragma once

#include <deque>
#include <map>
#include <set>

#include "lockstep/dist/launcher/worker.h"

namespace lockstep::dist::detail {

// Once ranks have said goodbye they no longer watch each other. So the launcher does: it ends the
// wait for ranks that are suspended, or that never come back from exit().
class ExitWatch {
 public:
  // Kills such ranks when their time is up, and nobody else is left to wait for.
  void check(std::deque<Worker>& workers, const Children& children, Console& console, double now);
  // Whether check must be called again within a tick.
  bool is_counting() const { return !stuck_since_.empty(); }

 private:
  std::map<int, double> stuck_since_;  // By rank.
  std::set<int> announced_;
};

}  // namespace lockstep::dist::detail
