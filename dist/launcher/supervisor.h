#pragma once

#include <string>

#include "lockstep/dist/launch.h"

namespace lockstep::dist::launcher {

struct Program {
  std::string path;  // What to execute; job.command is only its argv.
  // It takes over our socket. The socket can then listen before any rank starts, so none retries.
  bool is_lockstep = false;
};

// Runs the job, again after a failure if it has restarts left, and returns its exit code.
int supervise(const Job& job, const Program& program);

}  // namespace lockstep::dist::launcher
