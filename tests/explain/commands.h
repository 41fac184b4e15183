#pragma once

#include "tests/support/expect.h"
#include "tests/support/process.h"

namespace lockstep::test {

// Runs a shipped program that must succeed.
inline Outcome succeed(Args command, const Env& env = {}) {
  command[0] = program(command[0]);
  Outcome outcome = run(command, env);
  EXPECT_EQ(outcome.code, 0) << outcome;
  return outcome;
}

inline Outcome trace_toy(const std::filesystem::path& folder, int ranks, int steps,
                         const Env& env = {}) {
  return succeed({"toy_ddp", "--device", "cpu", "--nproc", std::to_string(ranks), "--steps",
                  std::to_string(steps), "--trace", folder},
                 env);
}

}  // namespace lockstep::test
