#include "lockstep/dist/launcher/verdict.h"

#include <algorithm>
#include <set>

#include "lockstep/dist/os/signals.h"

namespace lockstep::dist::launcher {
namespace {

bool crashed(const Ending& ending) {
  return std::set{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV}.contains(ending.signal);
}

// The first rank that failed by itself, or else the first that failed because of another.
const Ending* find_culprit(const History& history) {
  const Ending* victim = nullptr;
  for (size_t i = 0; i < history.endings.size(); ++i) {
    const Ending& ending = history.endings[i];
    if (ending.code == 0 || stopped_in_order(ending)) continue;
    // A rank that we signalled has failed only if it crashed or says so.
    if (i >= history.unprompted && ending.testimony.error.empty() && !crashed(ending)) continue;
    if (!ending.testimony.blames_peer) return &ending;
    // On Ctrl-C, ranks that outlive a peer by a moment complain of it.
    if (victim == nullptr && i < history.unprompted) victim = &ending;
  }
  return victim;
}

// Errors that the report of the culprit would not show, each once.
std::string other_errors(const History& history, const Ending* culprit) {
  std::set<std::string> told{"", culprit != nullptr ? culprit->testimony.error : ""};
  std::string text;
  for (const Ending& ending : history.endings) {
    if (ending.testimony.blames_peer || !told.insert(ending.testimony.error).second) continue;
    text += fmt::format("error on rank {}: {}\n", ending.rank, ending.testimony.error);
  }
  return text;
}

std::string describe_bad_input(const History& history, const Ending& culprit) {
  const std::string& error = culprit.testimony.error;
  const bool shared = std::all_of(history.endings.begin(), history.endings.end(),
                                  [&](const Ending& e) { return e.testimony.error == error; });
  return shared ? fmt::format("error: {}\n", error)
                : fmt::format("error on rank {}: {}\n", culprit.rank, error);
}

std::string describe_failure(const Ending& culprit) {
  char host[256] = {};
  gethostname(host, sizeof host - 1);
  const std::string end = culprit.signal != 0 ? "was killed by " + explain_signal(culprit.signal)
                                              : fmt::format("exited with code {}", culprit.code);
  std::string text = fmt::format(
      "lockstep: rank {} {} (process {} on {})\n", culprit.rank,
      culprit.testimony.blames_peer ? "reports why the job failed" : "failed first: it " + end,
      culprit.pid, host);
  if (!culprit.last_lines.empty()) text += "Its last output:\n";
  for (const std::string& line : culprit.last_lines) text += "  " + line + "\n";
  if (!culprit.testimony.error.empty()) text += "error: " + culprit.testimony.error + "\n";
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
  const int number = ending.code - 128;
  return ending.signal == 0 &&
         (number == SIGINT || number == SIGTERM || number == SIGHUP || number == SIGUSR1);
}

Verdict judge(const History& history) {
  const Ending* culprit = find_culprit(history);
  Verdict verdict{.report = other_errors(history, culprit)};
  if (culprit == nullptr) {
    const int stop = find_stop_signal(history);
    if (stop != 0) verdict.code = 128 + stop;
    if (stop != 0 && stop != SIGPIPE) {
      verdict.report += fmt::format("lockstep: the job was stopped by {}\n", signal_name(stop));
    }
    return verdict;
  }
  verdict.code = culprit->code;
  // As in `| head`: the reader has had enough.
  if (culprit->signal == SIGPIPE && !history.relays_output) return verdict;
  const bool bad_input = culprit->code == kBadInputCode;
  verdict.worth_restarting = !bad_input && history.stop_signal == 0;
  verdict.report += bad_input && !culprit->testimony.error.empty()
                        ? describe_bad_input(history, *culprit)
                        : describe_failure(*culprit);
  return verdict;
}

}  // namespace lockstep::dist::launcher
