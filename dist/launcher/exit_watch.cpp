#include "lockstep/dist/launcher/exit_watch.h"

#include <fmt/format.h>

#include <utility>
#include <vector>

namespace lockstep::dist::detail {

void ExitWatch::check(std::deque<Worker>& workers, const Children& children, Console& console,
                      double now) {
  const std::map<int, double> before = std::exchange(stuck_since_, {});
  bool job_is_ending = false;
  for (const Worker& worker : workers) {
    const Ending& rank = worker.ending();
    job_is_ending |= !worker.is_running() || rank.report.is_exiting;
    if (!worker.is_running()) continue;
    if (!rank.how_stuck.empty()) return stuck_since_.clear();  // It has been killed.
    if (rank.report.timeout == 0 || !(rank.report.is_exiting || children.is_suspended(rank.pid)))
      return stuck_since_.clear();
    stuck_since_[rank.rank] = before.contains(rank.rank) ? before.at(rank.rank) : now;
  }

  // A rank that is alive gets the wait limit, as it does in a collective.
  std::vector<std::pair<Worker*, std::string>> overdue;
  for (Worker& worker : workers) {
    if (!worker.is_running()) continue;
    const Ending& rank = worker.ending();
    const double seconds = now - stuck_since_.at(rank.rank);
    const bool is_frozen = children.is_suspended(rank.pid);
    const double limit = is_frozen ? rank.report.timeout : rank.report.wait_limit;
    const char* how = is_frozen ? "frozen" : "stuck in exit()";
    if (job_is_ending && limit > 0 && seconds > limit) {
      overdue.emplace_back(&worker, fmt::format("{} for {:g} s at the end of the job", how, limit));
    } else if (seconds > rank.report.timeout && announced_.insert(rank.rank).second) {
      console.notice(fmt::format("rank {} (process {}) has been {} for {:g} s. Still waiting",
                                 rank.rank, rank.pid, how, rank.report.timeout));
    }
  }
  if (overdue.empty() || overdue.size() < stuck_since_.size()) return;
  for (auto& [worker, how] : overdue) worker->note_stuck(std::move(how));
  children.kill();
}

}  // namespace lockstep::dist::detail
