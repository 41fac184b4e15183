#pragma once

#include <poll.h>

#include <deque>
#include <optional>

#include "lockstep/dist/launcher/environment.h"
#include "lockstep/dist/launcher/output.h"
#include "lockstep/dist/os/exit_report.h"

namespace lockstep::dist::launcher {

// What the launcher knows of a rank that has ended.
struct Ending {
  int rank = 0;
  pid_t pid = 0;
  int signal = 0;  // That killed it; 0 if it exited.
  int code = 0;    // As a shell gives it: 128 + signal if it was killed.
  Testimony testimony;
  std::deque<std::string> last_lines;
};

// One rank as the launcher sees it: a process, its output and its channel.
class Worker {
 public:
  Worker(const Job& job, int local_rank, Console& console);

  // `listener`, unless -1, is handed down as LOCKSTEP_LISTEN_FD.
  void start(Children& children, const std::string& program, Environment environment, int listener);
  void add_watches(std::vector<pollfd>& watches) const;
  // Reads from the descriptor, if it is one of this rank's.
  void receive(int descriptor);
  // Once, when the process has ended.
  std::optional<Ending> reap(Children& children);

 private:
  enum Source { kOut, kErr, kChannel, kSources };

  Fd open_relay(Source source);
  bool read_some(int source);
  void relay_line(int source, const std::string& line);
  void log(std::string_view text);

  const Job& job_;
  Console& console_;
  int local_rank_;
  std::string tag_;
  bool running_ = false;
  Fd sources_[kSources];
  LineSplitter splitters_[2];
  std::string received_;
  Fd log_;
  Ending ending_;
};

}  // namespace lockstep::dist::launcher
