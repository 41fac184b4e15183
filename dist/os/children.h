#pragma once

#include "lockstep/dist/os/io.h"
#include "lockstep/dist/os/process.h"

namespace lockstep::dist::detail {

// A copy that the next child inherits.
Handle inheritable_copy(const Handle& handle);

// Names the writer of a pipe for reports, for the child that inherits it under this number. The
// child compares, since a wrapper script may pass the name on but reuse the number.
std::string channel_address(int number);
// In that child. False unless all of it was written.
bool write_to_channel(int number, std::string_view bytes);

struct ExitStatus {
  int signal = 0;  // That killed it; 0 if it exited.
  int code = 0;    // As a shell gives it: 128 + signal if it was killed.
};

// Of a child that is known not to have run its exit handlers. On Windows a kill leaves no other
// sign.
ExitStatus status_without_exit(ExitStatus status);

// The ranks and whatever they start, in one group that cannot outlive the launcher.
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
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep::dist::detail
