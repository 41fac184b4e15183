// `lockstep run`: torchrun's flags in front of dist::run_job.

#include "apps/commands/commands.h"
#include "lockstep/dist/launch.h"
#include "lockstep/kernels/device.h"
#include "lockstep/kernels/error.h"
#include "lockstep/kernels/gpu.h"

namespace lockstep::apps {
namespace {

int parse_rank_count(const std::string& text) {
  if (text == "cpu") return usable_cores();
  if (text != "gpu" && text != "auto") {
    return static_cast<int>(cli::parse_integer(text, 1, dist::kMaxLocalRanks));
  }
  const gpu::Survey& survey = gpu::survey();
  if (!survey.cards.empty()) return static_cast<int>(survey.cards.size());
  if (text == "auto") return usable_cores();
  throw InputError("gpu starts a rank for each GPU, but there is none (" + survey.problem +
                   "). Give a number of ranks instead.");
}

struct RunFlags {
  dist::Job job;
  bool standalone = false;
  bool no_python = false;
};

void add_placement_flags(cli::Command& command, RunFlags& flags) {
  dist::Job& job = flags.job;
  command
      .custom("--nproc-per-node,--nproc_per_node,--nproc",
              "Ranks on this machine: a number, or one for each GPU or core; default 1",
              [&job](const std::string& text) { job.nproc = parse_rank_count(text); })
      .value_name("N|gpu|cpu|auto");
  command.flag("--nnodes,--nnode", job.nnodes, "Machines in the job").at_least(1);
  command.flag("--node-rank,--node_rank", job.node_rank, "This machine's number").at_least(0);
  command.flag("--master-addr,--master_addr", job.master_addr, "The address of machine 0")
      .value_name("HOST");
  command
      .flag("--master-port,--master_port", job.master_port,
            "Rank 0's port; 0 is a free one on one machine, and 29500 on several")
      .at_least(0)
      .at_most(65535);
  command.flag("--standalone", flags.standalone, "One machine and a free port, as by default");
  command.flag("--isolate-gpus", job.isolate_gpus, "Show each rank only its own GPU");
}

}  // namespace

void add_run(cli::Command& parent) {
  cli::Command& command = parent.subcommand("run", "Start a program once per rank and watch it");
  RunFlags& flags = command.state<RunFlags>();
  dist::Job& job = flags.job;
  add_placement_flags(command, flags);
  command
      .flag("--max-restarts,--max_restarts", job.max_restarts,
            "Times to start all ranks again after a failure")
      .at_least(0);
  command.elastic_flags();
  command.flag("--grace-period", job.grace_seconds, "Time that stopped ranks get before SIGKILL")
      .value_name("SECONDS")
      .at_least(0);
  command
      .flag("--log-dir,--log_dir", job.log_dir, "Also append each rank's output to DIR/rankN.log")
      .value_name("DIR");
  command.flag("--no-python,--no_python", flags.no_python, "Ignored; torchrun needs it");
  command.rest("PROGRAM [ARGS...]", job.command);

  command.action([&] {
    if (flags.standalone && job.nnodes > 1) {
      throw InputError("--standalone means one machine, but --nnodes is " +
                       std::to_string(job.nnodes) + ". Drop one of the two.");
    }
    return dist::run_job(job);
  });
}

}  // namespace lockstep::apps
