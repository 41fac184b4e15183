// The children are a process group, whose leader is a guardian: a fork of the launcher that sleeps
// on a pipe. However the launcher ends, SIGKILL included, the pipe closes and the guardian kills
// the group. Unlike Linux's parent-death signal, this also reaches the children of wrapper scripts.
#include "lockstep/dist/os/children.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "lockstep/dist/os/posix/native.h"
#include "lockstep/kernels/detail/check.h"

#if defined(__linux__) && !defined(LOCKSTEP_PORTABLE)
#include <sys/prctl.h>
#endif

namespace lockstep::dist::detail {
namespace {

// Runs in the fork, with every signal blocked, so only async-signal-safe calls are allowed.
[[noreturn]] void guard_process_group(const Pipe& lifeline) {
  setpgid(0, 0);
#ifdef PR_SET_NAME
  prctl(PR_SET_NAME, "rank-guardian");  // So that killing the launcher by name spares us.
#endif
  close(lifeline.writer.number());
  pollfd hang_up{lifeline.reader.number(), POLLIN, 0};
  while (poll(&hang_up, 1, -1) < 0) continue;
  kill(-getpid(), SIGKILL);
  _exit(0);
}

std::vector<char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  for (size_t i = 0; i < strings.size(); ++i) pointers[i] = const_cast<char*>(strings[i].c_str());
  return pointers;
}

void wait_for_child(pid_t child) {
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
}

[[noreturn]] void refuse_program(const std::string& program, int error) {
  const bool searched = error == ENOENT && program.find('/') == std::string::npos;
  const std::string message = fmt::format(
      "cannot start \"{}\": {}.{}", program, searched ? "not found on PATH" : std::strerror(error),
      searched ? " For a file in this folder, write ./" + program : "");
  if (error == EAGAIN || error == ENOMEM) throw Error(message);
  throw InputError(message);
}

}  // namespace

struct Children::State {
  pid_t guardian = -1;
  Handle lifeline;
  std::vector<pid_t> unreaped;
};

Handle inheritable_copy(const Handle& handle) {
  Handle copy(dup(handle.number()));
  LOCKSTEP_REQUIRE(copy, "the launcher has too many open files. Raise `ulimit -n`.");
  return copy;
}

std::string channel_address(int number) {
  struct stat status{};
  if (fstat(number, &status) != 0 || !S_ISSOCK(status.st_mode)) return "none";
  return fmt::format("{}:{}", number, status.st_ino);
}

bool write_to_channel(int number, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t sent = send(number, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    if (sent > 0) bytes.remove_prefix(sent);
  }
  return true;
}

ExitStatus status_without_exit(ExitStatus status) { return status; }

Children::Children() : state_(std::make_unique<State>()) {
  Pipe lifeline;
  with_signals_blocked([&] {
    state_->guardian = fork();
    if (state_->guardian == 0) guard_process_group(lifeline);
    LOCKSTEP_REQUIRE(state_->guardian > 0, "the launcher cannot start a process: {}",
                     std::strerror(errno));
  });
  // In both, so that the group exists whichever runs first.
  setpgid(state_->guardian, state_->guardian);
  state_->lifeline = std::move(lifeline.writer);
}

Children::~Children() {
  kill();
  for (const pid_t child : state_->unreaped) wait_for_child(child);
  wait_for_child(state_->guardian);
}

int Children::spawn(const std::string& program, const std::vector<std::string>& arguments,
                    const Environment& environment, bool reads_input, const Handle& out,
                    const Handle& err) {
  std::vector<std::string> variables;
  for (const auto& [name, value] : environment) variables.push_back(name + "=" + value);
  const std::vector<char*> argv = c_strings(arguments);
  const std::vector<char*> envp = c_strings(variables);

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  if (!reads_input)
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  if (out) posix_spawn_file_actions_adddup2(&files, out.number(), STDOUT_FILENO);
  if (err) posix_spawn_file_actions_adddup2(&files, err.number(), STDERR_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setpgroup(&attributes, state_->guardian);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);

  pid_t child = -1;
  const int error =
      posix_spawnp(&child, program.c_str(), &files, &attributes, argv.data(), envp.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) refuse_program(program, error);
  return state_->unreaped.emplace_back(child);
}

std::optional<ExitStatus> Children::reap(int child) {
  int status = 0;
  const pid_t ended = waitpid(child, &status, WNOHANG);
  if (ended == 0) return std::nullopt;
  std::erase(state_->unreaped, child);
  LOCKSTEP_REQUIRE(ended == child, "cannot learn how process {} ended: {}", child,
                   os::last_error().message());
  if (WIFSIGNALED(status)) return ExitStatus{WTERMSIG(status), 128 + WTERMSIG(status)};
  return ExitStatus{0, WEXITSTATUS(status)};
}

bool Children::is_suspended(int child) const {
  siginfo_t info{};
  return waitid(P_PID, child, &info, WSTOPPED | WNOHANG | WNOWAIT) == 0 && info.si_pid == child &&
         info.si_code == CLD_STOPPED;
}

void Children::signal(int number) const {
  ::kill(-state_->guardian, number);
  for (const pid_t child : state_->unreaped) {
    // Some programs, such as timeout, move to a group of their own.
    const pid_t group = getpgid(child);
    if (group != state_->guardian) ::kill(group == child ? -child : child, number);
  }
}

void Children::ask_to_stop(int number) const {
  signal(number == SIGPIPE ? SIGTERM : number);
  signal(SIGCONT);  // A suspended rank would not act on it.
}

void Children::kill() const { signal(SIGKILL); }

}  // namespace lockstep::dist::detail
