// From how the ranks ended to the one that is to blame, and the job's exit code.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "lockstep/dist/launcher/supervisor.h"
#include "lockstep/dist/os/signals.h"

namespace lockstep::dist::detail {
namespace {

// The first rank that failed by itself, or else the first that failed because of another.
const Ending* find_culprit(const History& history) {
  const Ending* victim = nullptr;
  for (size_t i = 0; i < history.endings.size(); ++i) {
    const Ending& ending = history.endings[i];
    if (ending.code == 0 || stopped_in_order(ending)) continue;
    // A rank that we signalled has failed only if it crashed or says so.
    if (i >= history.unprompted && ending.report.error.empty() && !is_crash(ending.signal))
      continue;
    if (!ending.report.blames_peer) return &ending;
    // On Ctrl-C, ranks that outlive a peer by a moment complain of it.
    if (victim == nullptr && i < history.unprompted) victim = &ending;
  }
  return victim;
}

// Errors that the report of the culprit would not show, each once.
std::string other_errors(const History& history, const Ending* culprit) {
  std::set<std::string> told{"", culprit != nullptr ? culprit->report.error : ""};
  std::string text;
  for (const Ending& ending : history.endings) {
    if (ending.report.blames_peer || !told.insert(ending.report.error).second) continue;
    text += fmt::format("error on rank {}: {}\n", ending.rank, ending.report.error);
  }
  return text;
}

std::string describe_bad_input(const History& history, const Ending& culprit) {
  const std::string& error = culprit.report.error;
  const bool shared = std::all_of(history.endings.begin(), history.endings.end(),
                                  [&](const Ending& e) { return e.report.error == error; });
  return shared ? fmt::format("error: {}\n", error)
                : fmt::format("error on rank {}: {}\n", culprit.rank, error);
}

std::string describe_end(const Ending& ending) {
  if (!ending.how_stuck.empty()) return "was " + ending.how_stuck + ", and had to be killed";
  return ending.signal != 0 ? "was killed by " + explain_signal(ending.signal)
                            : fmt::format("exited with code {}", ending.code);
}

std::string describe_failure(const Ending& culprit) {
  const ExitReport& report = culprit.report;
  const bool is_witness = report.blames_peer && culprit.how_stuck.empty();
  std::string text = fmt::format(
      "lockstep: rank {} {} (process {} on {}){}\n", culprit.rank,
      is_witness ? "reports why the job failed" : "failed first: it " + describe_end(culprit),
      culprit.pid, host_name(),
      is_witness && !report.culprit.empty() ? ": the fault lies with " + report.culprit : "");
  if (!culprit.last_lines.empty()) text += "Its last output:\n";
  for (const std::string& line : culprit.last_lines) text += "  " + line + "\n";
  if (!culprit.report.error.empty()) text += "error: " + culprit.report.error + "\n";
  return text;
}

int find_stop_signal(const History& history) {
  if (history.stop_signal != 0) return history.stop_signal;
  const auto stopped =
      std::find_if(history.endings.begin(), history.endings.end(), stopped_in_order);
  return stopped == history.endings.end() ? 0 : stopped->code - 128;
}

}  // namespace

bool stopped_in_order(const Ending& ending) {
  return ending.signal == 0 && is_stop_request(ending.code - 128);
}

Verdict judge(const History& history) {
  const Ending* culprit = find_culprit(history);
  Verdict verdict{.report = other_errors(history, culprit)};
  if (culprit == nullptr) {
    const int stop = find_stop_signal(history);
    if (stop != 0) verdict.code = 128 + stop;
    const bool reader_left = is_closed_pipe(history.relays_output ? history.stop_signal : stop);
    if (stop != 0 && !reader_left) {
      verdict.report += fmt::format("lockstep: the job was stopped by {}\n", signal_name(stop));
    }
    return verdict;
  }
  verdict.code = culprit->code;
  // As in `| head`: the reader has had enough.
  if (is_closed_pipe(culprit->signal) && !history.relays_output) return verdict;
  const bool bad_input = culprit->code == kBadInputCode;
  const ExitReport& report = culprit->report;
  const bool has_no_job =
      std::any_of(history.endings.begin(), history.endings.end(),
                  [](const Ending& ending) { return ending.report.has_no_job; });
  verdict.worth_restarting = !bad_input && history.stop_signal == 0 && !has_no_job;
  if (history.stop_signal == 0 && !has_no_job) {
    verdict.cause = report.error.empty()
                        ? fmt::format("rank {} {}", culprit->rank, describe_end(*culprit))
                        : fmt::format("rank {}: {}", culprit->rank, report.error);
    verdict.went_unnoticed = !report.has_met && !report.blames_peer;
  }
  verdict.report += bad_input && !culprit->report.error.empty()
                        ? describe_bad_input(history, *culprit)
                        : describe_failure(*culprit);
  return verdict;
}

}  // namespace lockstep::dist::detail
