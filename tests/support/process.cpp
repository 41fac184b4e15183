#include "tests/support/process.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <sstream>
#include <system_error>
#include <thread>

extern char** environ;

namespace lockstep::test {
namespace {

bool would_steer_a_rank(std::string_view entry) {
  for (const char* prefix : {"LOCKSTEP_", "RANK=", "WORLD_SIZE=", "LOCAL_RANK=", "LOCAL_WORLD_",
                             "MASTER_", "TORCHELASTIC_", "SLURM_", "OMPI_COMM_", "PMI_"}) {
    if (entry.starts_with(prefix)) return true;
  }
  return false;
}

Args child_environment(Env env) {
  env.emplace("LOCKSTEP_DEVICE", "cpu");  // So that tests do the same on a machine with a GPU.
  Args entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (would_steer_a_rank(text) || env.contains(text.substr(0, text.find('=')))) continue;
    entries.push_back(text);
  }
  for (const auto& [name, value] : env) entries.push_back(name + "=" + value);
  return entries;
}

std::vector<char*> null_terminated(const Args& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  for (size_t i = 0; i < strings.size(); ++i) pointers[i] = const_cast<char*>(strings[i].c_str());
  return pointers;
}

int reusable_socket() {
  const int descriptor = socket(AF_INET, SOCK_STREAM, 0), on = 1;
  fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  return descriptor;
}

bool bind_to_loopback(int descriptor, int port) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  address.sin_port = htons(port);
  return bind(descriptor, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0;
}

}  // namespace

std::string program(std::string_view name) {
  const char* moved = std::getenv("LOCKSTEP_TEST_BUILD");  // For binaries built elsewhere.
  const std::filesystem::path build = moved != nullptr ? moved : LOCKSTEP_BINARY_DIR;
  const auto shipped = build / "bin" / name;
  return exists(shipped) ? shipped : build / "tests" / "bin" / name;
}

std::optional<std::string> find_tool(std::string_view name) {
  const char* path = std::getenv("PATH");
  std::istringstream folders(path == nullptr ? "" : path);
  for (std::string folder; std::getline(folders, folder, ':');) {
    const std::string candidate = std::filesystem::path(folder) / name;
    if (access(candidate.c_str(), X_OK) == 0) return candidate;
  }
  return std::nullopt;
}

std::ostream& operator<<(std::ostream& stream, const Outcome& outcome) {
  stream << (outcome.code < 0 ? "timed out" : "exit code " + std::to_string(outcome.code));
  return stream << "\n--- stdout\n" << outcome.out << "--- stderr\n" << outcome.err;
}

Process::Process(const Args& command, const Env& env) {
  const std::string out = folder_ / "out";
  const std::string err = folder_ / "err";
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, 0, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, 1, out.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
  posix_spawn_file_actions_addopen(&files, 2, err.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);

  // A test run in the background inherits ignored signals; its children must not.
  sigset_t all;
  sigfillset(&all);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF);

  const Args variables = child_environment(env);
  const int error =
      posix_spawnp(&pid_, command.at(0).c_str(), &files, &attributes,
                   null_terminated(command).data(), null_terminated(variables).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) throw std::system_error(error, std::generic_category(), command[0]);
}

// Only here is the child reaped, so its id cannot pass to a stranger while we might signal it.
Process::~Process() {
  kill(-pid_, SIGKILL);
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

void Process::signal(int number) const { kill(pid_, number); }

bool Process::running() {
  siginfo_t info{};
  if (!code_ && waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0) {
    code_ = info.si_status + (info.si_code == CLD_EXITED ? 0 : 128);
  }
  return !code_;
}

Outcome Process::wait(double deadline) {
  if (eventually([&] { return !running(); }, deadline)) return {*code_, out(), err()};
  kill(-pid_, SIGKILL);
  return {-1, out(), err()};
}

bool Process::wait_for_output(std::string_view text, double deadline) {
  const auto seen = [&] {
    return out().find(text) != std::string::npos || err().find(text) != std::string::npos;
  };
  eventually([&] { return seen() || !running(); }, deadline);
  return seen();
}

Outcome run(const Args& command, const Env& env, double deadline) {
  return Process(command, env).wait(deadline);
}

FreePort::FreePort() : socket_(reusable_socket()) {
  sockaddr_in address{};
  socklen_t size = sizeof address;
  if (!bind_to_loopback(socket_, 0) ||
      getsockname(socket_, reinterpret_cast<sockaddr*>(&address), &size) != 0) {
    throw std::system_error(errno, std::generic_category(), "no free port");
  }
  number_ = ntohs(address.sin_port);
#ifndef __linux__
  ::close(socket_);  // Only Linux would let a server bind the port too.
  socket_ = reusable_socket();
#endif
}

FreePort::~FreePort() { ::close(socket_); }

void FreePort::listen() const {
  bind_to_loopback(socket_, number_);  // On Linux it is bound already.
  ::listen(socket_, 1);
}

Env rank_env(int rank, int world_size, const FreePort& port, Env env) {
  env.insert({{"RANK", std::to_string(rank)},
              {"WORLD_SIZE", std::to_string(world_size)},
              {"MASTER_ADDR", "127.0.0.1"},
              {"MASTER_PORT", port.text()}});
  return env;
}

Ranks::Ranks(int world_size, const Args& command, const Env& env) {
  for (int rank = 0; rank < world_size; ++rank) {
    ranks_.push_back(std::make_unique<Process>(command, rank_env(rank, world_size, port_, env)));
  }
}

std::vector<Outcome> Ranks::wait(double deadline) {
  for (const auto& rank : ranks_) {
    if (!eventually([&] { return !rank->running(); }, deadline)) break;
  }
  // Judged together: killing one that hangs would free the others.
  std::vector<Outcome> outcomes;
  for (const auto& rank : ranks_) {
    outcomes.push_back(rank->running() ? Outcome{-1, rank->out(), rank->err()} : rank->wait());
  }
  return outcomes;
}

bool eventually(const std::function<bool()>& condition, double deadline) {
  using Clock = std::chrono::steady_clock;
  const auto start = Clock::now();
  while (!condition()) {
    if (std::chrono::duration<double>(Clock::now() - start).count() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

}  // namespace lockstep::test
