#pragma once

#include <exception>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

// Starting ranks, and watching over them. See docs/launching.md.
namespace lockstep::dist {

constexpr int kMaxLocalRanks = 1024;

// The counterpart of PyTorch's mp.spawn. Call it first in main:
//
//   if (auto code = dist::launch(2, argv)) return *code;
//
// The first process executes the program again once per rank, supervises, and gets the job's exit
// code. The ranks get nothing and go on; so does a lone process when `nproc` is 1. Under another
// launcher it starts nothing, and throws if `nproc` contradicts that launcher. The
// one task of `srun -n1` counts as a lone process.
std::optional<int> launch(int nproc, char** argv);

// Whether this process was given a rank: by Lockstep, torchrun, mpirun, srun, or by hand.
bool under_launcher();

// The file of this program, given argv[0], with links followed.
std::filesystem::path own_program(const char* invoked_as);

// For main's catch block: tells the user, and returns the exit code (2 for an InputError, else 1).
// Under Lockstep's launcher, an error that all ranks meet is shown once.
int report_error(const std::exception& error);

// One machine's part of a job: what `lockstep run` takes.
struct Job {
  std::vector<std::string> command;  // Any program, found as a shell would, and its arguments.
  int nproc = 1;
  int nnodes = 1;
  int node_rank = 0;
  std::string master_addr;  // Needed with several machines; else loopback.
  int master_port = 0;      // 0: a free port on one machine, 29500 on several.
  int max_restarts = 0;
  double grace_seconds = 30;      // From a stop signal to SIGKILL.
  std::filesystem::path log_dir;  // If given, each rank's output is also appended to rankN.log.
  bool isolate_gpus = false;      // Each rank sees only its own GPU.
  bool tag_output = true;         // Lines start with "[rank N] ".
};

// Runs the job to its end and returns its exit code. Meanwhile it handles this process's signals,
// and forwards them; only one job may run at a time.
int run_job(const Job& job);

}  // namespace lockstep::dist
