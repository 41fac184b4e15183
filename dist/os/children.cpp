#include "lockstep/dist/os/children.h"

#include <spawn.h>
#include <sys/wait.h>

#include <cstring>

#if defined(__linux__) && !defined(LOCKSTEP_PORTABLE)
#include <sys/prctl.h>
#endif

namespace lockstep::dist::launcher {
namespace {

// Runs in the fork, with every signal blocked, so only async-signal-safe calls are allowed.
[[noreturn]] void guard_process_group(const Pipe& lifeline) {
  setpgid(0, 0);
#ifdef PR_SET_NAME
  prctl(PR_SET_NAME, "rank-guardian");  // So that killing the launcher by name spares us.
#endif
  close(lifeline.writer.get());
  pollfd hang_up{lifeline.reader.get(), POLLIN, 0};
  while (poll(&hang_up, 1, -1) < 0) {
  }
  kill(-getpid(), SIGKILL);
  _exit(0);
}

std::vector<char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  for (size_t i = 0; i < strings.size(); ++i) pointers[i] = const_cast<char*>(strings[i].c_str());
  return pointers;
}

void wait_for_child(pid_t child) {
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
  }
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

Children::Children() {
  Pipe lifeline = open_pipe();
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  guardian_ = fork();
  if (guardian_ == 0) guard_process_group(lifeline);
  const int error = errno;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  LOCKSTEP_REQUIRE(guardian_ > 0, "the launcher cannot start a process: {}", std::strerror(error));
  setpgid(guardian_, guardian_);  // In both, so that the group exists whichever runs first.
  lifeline_ = std::move(lifeline.writer);
}

Children::~Children() {
  signal(SIGKILL);
  for (const pid_t child : unreaped_) wait_for_child(child);
  wait_for_child(guardian_);
}

pid_t Children::spawn(const std::string& program, const std::vector<std::string>& arguments,
                      const Environment& environment, std::array<int, 3> streams) {
  std::vector<std::string> variables;
  for (const auto& [name, value] : environment) variables.push_back(name + "=" + value);
  const std::vector<char*> argv = c_strings(arguments);
  const std::vector<char*> envp = c_strings(variables);

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  for (int target = 0; target < 3; ++target) {
    if (streams[target] >= 0) posix_spawn_file_actions_adddup2(&files, streams[target], target);
  }
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setpgroup(&attributes, guardian_);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);

  pid_t child = -1;
  const int error =
      posix_spawnp(&child, program.c_str(), &files, &attributes, argv.data(), envp.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) refuse_program(program, error);
  return unreaped_.emplace_back(child);
}

std::optional<int> Children::reap(pid_t child) {
  int status = 0;
  const pid_t ended = waitpid(child, &status, WNOHANG);
  if (ended == 0) return std::nullopt;
  std::erase(unreaped_, child);
  LOCKSTEP_REQUIRE(ended == child, "cannot learn how process {} ended: {}", child,
                   system_error_text());
  return status;
}

void Children::signal(int number) const {
  kill(-guardian_, number);
  for (const pid_t child : unreaped_) {
    // Some programs, such as timeout, move to a group of their own.
    const pid_t group = getpgid(child);
    if (group != guardian_) kill(group == child ? -child : child, number);
  }
}

}  // namespace lockstep::dist::launcher
