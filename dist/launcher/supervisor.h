#pragma once

#include "lockstep/dist/launcher/worker.h"

namespace lockstep::dist::detail {

struct Program {
  std::string path;  // What to execute; job.command is only its argv.
  // It takes over our socket. The socket can then listen before any rank starts, so none retries.
  bool is_lockstep = false;
};

// Runs the job, again after a failure if it has restarts left, and returns its exit code.
int supervise(const Job& job, const Program& program);

// ---- In verdict.cpp

constexpr int kBadInputCode = 2;

// How one attempt at a job went.
struct History {
  std::vector<Ending> endings;  // In the order in which the launcher saw them.
  size_t unprompted = 0;        // The first so many came before it asked any rank to stop.
  int stop_signal = 0;          // The launcher itself was told to stop.
  bool relays_output = false;   // The ranks write to the launcher, whose pipes never close.
};

struct Verdict {
  int code = 0;
  bool worth_restarting = false;
  std::string report;  // For standard error: whole lines, with the cause last.
  std::string cause;   // In short, for the other machines. Empty if they need not hear of it.
  bool went_unnoticed = false;  // By the ranks of other machines, since they had not met.
};

// Whether the rank caught a stop signal and left in good order, as Trainer does after saving.
bool stopped_in_order(const Ending& ending);

Verdict judge(const History& history);

// ---- In survivors.cpp

// Whether a rank that has ended said that its elastic job went on without that process.
bool was_dropped(const History& history, int pid);
// An elastic job is judged by its last generation: this leaves out the ranks that it outlived.
History of_survivors(const History& history);

}  // namespace lockstep::dist::detail
