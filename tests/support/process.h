#pragma once

#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include "tests/support/files.h"

// Real child processes for tests. Deadlines are in seconds; they only bound a hang.
namespace lockstep::test {

using Args = std::vector<std::string>;
// Added to the test's own environment, from which launchers' and Lockstep's variables are removed.
using Env = std::map<std::string, std::string>;

constexpr double kDeadline = 120;

// The path of a shipped program ("lockstep", "toy_ddp"), or of one built under tests/.
std::string program(std::string_view name);
// The path of an installed tool, or nothing.
std::optional<std::string> find_tool(std::string_view name);

struct Outcome {
  int code = -1;  // As a shell gives it: 128 + N after signal N. -1 when the deadline passed.
  std::string out;
  std::string err;
};
// For `EXPECT_EQ(outcome.code, 0) << outcome`.
std::ostream& operator<<(std::ostream& stream, const Outcome& outcome);

// A child in a process group of its own, which the destructor kills.
class Process {
 public:
  explicit Process(const Args& command, const Env& env = {});
  ~Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  pid_t pid() const { return pid_; }
  void signal(int number) const;
  bool running();
  // Kills the child if the deadline passes.
  Outcome wait(double deadline = kDeadline);
  // False if the child ends, or the deadline passes, before either stream holds `text`.
  bool wait_for_output(std::string_view text, double deadline = kDeadline);
  std::string out() const { return read_file(folder_ / "out"); }
  std::string err() const { return read_file(folder_ / "err"); }

 private:
  TempDir folder_;
  pid_t pid_ = -1;
  std::optional<int> code_;
};

Outcome run(const Args& command, const Env& env = {}, double deadline = kDeadline);

// A port that nobody else is given while this lives. A server takes it with SO_REUSEADDR.
class FreePort {
 public:
  FreePort();
  ~FreePort();
  FreePort(const FreePort&) = delete;
  FreePort& operator=(const FreePort&) = delete;

  int number() const { return number_; }
  std::string text() const { return std::to_string(number_); }
  // Makes the port busy.
  void listen() const;

 private:
  int socket_;
  int number_;
};

// RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT on loopback, under `env`.
Env rank_env(int rank, int world_size, const FreePort& port, Env env = {});

// Ranks started by hand: no launcher stops the survivors of a failure, so a hang shows.
class Ranks {
 public:
  Ranks(int world_size, const Args& command, const Env& env = {});

  Process& operator[](int rank) { return *ranks_.at(rank); }
  const FreePort& port() const { return port_; }
  std::vector<Outcome> wait(double deadline = kDeadline);

 private:
  FreePort port_;
  std::vector<std::unique_ptr<Process>> ranks_;
};

// Whether `condition` came true before the deadline.
bool eventually(const std::function<bool()>& condition, double deadline = kDeadline);

}  // namespace lockstep::test
