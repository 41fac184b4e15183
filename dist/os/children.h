#pragma once

#include <sys/types.h>

#include <array>
#include <csignal>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/dist/os/pipe.h"

namespace lockstep::dist::launcher {

using Environment = std::map<std::string, std::string>;

// The ranks and whatever they start, in one process group that cannot outlive the launcher.
//
// The group's leader is a guardian: a fork of the launcher that sleeps on a pipe. However the
// launcher ends, SIGKILL included, the pipe closes and the guardian kills the group. Unlike Linux's
// parent-death signal, this is plain POSIX and also reaches the children of wrapper scripts.
class Children {
 public:
  Children();
  ~Children();
  Children(const Children&) = delete;
  Children& operator=(const Children&) = delete;

  // `streams` become the child's standard input, output and error; -1 keeps ours. Executes rather
  // than only forks, because a forked child cannot use CUDA.
  pid_t spawn(const std::string& program, const std::vector<std::string>& arguments,
              const Environment& environment, std::array<int, 3> streams);
  // The child's wait status, once it has ended.
  std::optional<int> reap(pid_t child);
  void signal(int number) const;

 private:
  pid_t guardian_;
  Fd lifeline_;
  std::vector<pid_t> unreaped_;
};

}  // namespace lockstep::dist::launcher
