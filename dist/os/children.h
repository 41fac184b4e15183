#pragma once

#include "lockstep/dist/os/io.h"
#include "lockstep/dist/os/process.h"

namespace lockstep::dist::detail {

// A copy that the next child inherits.
Handle inheritable_copy(const Handle& handle);

struct ExitStatus {
  int signal = 0;  // That killed it; 0 if it exited.
  int code = 0;    // As a shell gives it: 128 + signal if it was killed.
};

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

  // Returns the process id. The child writes where we do, unless it is given a handle. Executes
  // rather than only forks, because a forked child cannot use CUDA.
  int spawn(const std::string& program, const std::vector<std::string>& arguments,
            const Environment& environment, bool reads_input, const Handle& out, const Handle& err);
  // Nothing until the child has ended.
  std::optional<ExitStatus> reap(int child);
  bool is_suspended(int child) const;
  void signal(int number) const;
  // With the signal that we got, where that suits them too.
  void ask_to_stop(int number) const;
  void kill() const;

 private:
  int guardian_ = -1;
  Handle lifeline_;
  std::vector<int> unreaped_;
};

}  // namespace lockstep::dist::detail
