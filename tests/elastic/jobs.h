#pragma once

#include <deque>

#include "tests/dist/jobs.h"

namespace lockstep::test {

// With a timeout that no loaded machine reaches. Tests of silence set their own.
inline const Env kElastic{{"LOCKSTEP_ELASTIC", "1"},
                          {"LOCKSTEP_TOKEN", "secret"},
                          {"LOCKSTEP_DEVICE", "cpu"},
                          {"LOCKSTEP_THREADS", "1"}};

// Ranks started by hand, and those that join them. They are known by the order of their starts.
class ElasticJob {
 public:
  ElasticJob(Args command, Env env) : command_(std::move(command)), env_(kElastic + env) {}

  // `own` has further variables for some ranks. `place` gives the machine of each.
  void start(int ranks, const std::map<int, Env>& own = {},
             const std::vector<const Machine*>& place = {});
  // At the address that a living process printed last.
  Process& join(const Env& own = {}, const Args& more = {}, const Machine* place = nullptr);

  Process& operator[](size_t number) { return processes_.at(number); }
  size_t size() const { return processes_.size(); }
  // What all have written to standard error.
  std::string log() const;
  bool wait_for(std::string_view text) const;

 private:
  const Args command_;
  const Env env_;
  FreePort port_;
  std::deque<Process> processes_;
};

// Machines at 10.0.0.1 and up, each on a wire to one switch.
class Network {
 public:
  explicit Network(int count);
  const Machine* operator[](size_t number) const { return &machines_.at(number); }
  // Packets vanish, and neither end is told.
  void set_cut(int machine, bool is_cut) const;

 private:
  Machine switch_{"switch"};
  std::deque<Machine> machines_;
};

size_t occurrences(std::string_view text, std::string_view part);
// The weights, the checkpoint and the metrics have the same bytes.
testing::AssertionResult same_run(const std::filesystem::path& actual,
                                  const std::filesystem::path& expected);

}  // namespace lockstep::test
