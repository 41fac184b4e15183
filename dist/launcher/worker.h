#pragma once

#include <deque>
#include <optional>

#include "lockstep/dist/launcher/environment.h"
#include "lockstep/dist/launcher/output.h"
#include "lockstep/dist/os/children.h"
#include "lockstep/dist/os/exit_report.h"

namespace lockstep::dist::detail {

// What the launcher knows of a rank that has ended.
struct Ending : ExitStatus {
  int rank = 0, pid = 0;
  ExitReport report;
  std::deque<std::string> last_lines;
  std::string how_stuck;  // If that is why the launcher killed it.
};

// One rank as the launcher sees it: a process, its output and its channel.
class Worker {
 public:
  Worker(const Job& job, int local_rank, Console& console);

  // `listener`, if there is one, is handed down as LOCKSTEP_LISTEN_FD.
  void start(Children& children, const std::string& program, Environment environment,
             const Handle& listener);
  void watch_with(Poller& poller) const;
  // After the poller's wait.
  void receive(const Poller& poller);
  // Once, when the process has ended.
  std::optional<Ending> reap(Children& children);
  bool is_running() const { return running_; }
  // As far as it is known yet.
  const Ending& ending() const { return ending_; }
  void note_stuck(std::string how) { ending_.how_stuck = std::move(how); }

 private:
  enum Source { kOut, kErr, kChannel, kSources };

  Handle open_relay(Source source);
  bool read_from(int source);
  void split_lines(int source, std::string_view bytes);
  void relay_line(int source, const std::string& line);
  void log(std::string_view text);

  const Job& job_;
  Console& console_;
  int local_rank_;
  std::string tag_;
  bool running_ = false;
  Handle sources_[kSources];
  std::string unfinished_[2], received_;
  std::optional<os::File> log_;
  Ending ending_;
};

}  // namespace lockstep::dist::detail
