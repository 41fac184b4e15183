#pragma once

#include "tests/support/expect.h"
#include "tests/support/process.h"

namespace lockstep::test {

// The command for one rank of a scenario in rank/main.cpp.
Args scenario(Args words);
Args operator+(Args first, const Args& second);
// The second's entries win.
Env operator+(Env first, const Env& second);
inline const Env kOnCpu{{"LOCKSTEP_DEVICE", "cpu"}};

testing::AssertionResult succeeded(const Outcome& outcome, Phrases in_output = {});
testing::AssertionResult all_succeeded(const std::vector<Outcome>& outcomes,
                                       Phrases in_output = {});
testing::AssertionResult failed(const Outcome& outcome, Phrases in_error, int code = 1);

// The addresses on which a process listens, as /proc shows them.
std::vector<std::string> listening_addresses(pid_t pid);

// A machine made of namespaces, with its own network, mounts and host name. It needs no privilege.
class Machine {
 public:
  // Why none can be made here; empty if one can.
  static std::string problem();

  // With a neighbour, the two are joined by an interface called `wire`, which has no address yet.
  explicit Machine(const std::string& name, Machine* neighbour = nullptr);

  // Names its namespaces, as in `ip link ... netns PID`.
  pid_t pid() const { return keeper_.pid(); }
  // The command, to be run on this machine.
  Args within(const Args& command) const;
  testing::AssertionResult shell(const std::string& script) const;

 private:
  Process keeper_;
};

}  // namespace lockstep::test
