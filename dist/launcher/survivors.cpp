#include <algorithm>

#include "lockstep/dist/launcher/supervisor.h"
#include "lockstep/dist/os/signals.h"

namespace lockstep::dist::detail {

bool was_dropped(const History& history, int pid) {
  return std::any_of(history.endings.begin(), history.endings.end(), [&](const Ending& ending) {
    const std::vector<int>& dropped = ending.report.dropped_pids;
    return std::find(dropped.begin(), dropped.end(), pid) != dropped.end();
  });
}

History of_survivors(const History& history) {
  const bool ended_well = std::any_of(
      history.endings.begin(), history.endings.end(),
      [](const Ending& ending) { return ending.code == 0 || stopped_in_order(ending); });
  History kept{.stop_signal = history.stop_signal, .relays_output = history.relays_output};
  for (size_t i = 0; i < history.endings.size(); ++i) {
    const Ending& ending = history.endings[i];
    // A rank that is lost in the very last call is missed by nobody.
    const bool was_lost = ending.signal != 0 ? !is_crash(ending.signal) : ending.report.blames_peer;
    if (was_dropped(history, ending.pid) || (ending.report.is_elastic && ended_well && was_lost &&
                                             ending.code != 0 && !stopped_in_order(ending)))
      continue;
    kept.endings.push_back(ending);
    kept.unprompted += i < history.unprompted;
  }
  return kept;
}

}  // namespace lockstep::dist::detail
