#include "lockstep/dist/launch.h"

#include <cstdio>

#include "lockstep/dist/launcher/supervisor.h"
#include "lockstep/dist/rendezvous/variables.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist {
namespace {

void check_job(const Job& job) {
  if (job.command.empty()) fail<InputError>("the job has no program to start");
  if (job.nproc < 1 || job.nproc > kMaxLocalRanks) {
    fail<InputError>("a machine runs 1 to {} ranks, but {} were asked for", kMaxLocalRanks,
                     job.nproc);
  }
  const int most_nodes = detail::kMostRanks / job.nproc;
  if (job.nnodes < 1 || job.nnodes > most_nodes) {
    fail<InputError>("--nnodes must be from 1 to {}, but is {}", most_nodes, job.nnodes);
  }
  if (job.node_rank < 0 || job.node_rank >= job.nnodes) {
    fail<InputError>("--node-rank is {}, but --nnodes is {}. Machines are numbered from 0.",
                     job.node_rank, job.nnodes);
  }
  if (job.nnodes > 1 && job.master_addr.empty()) {
    fail<InputError>("a job on {} machines needs --master-addr, the address of machine 0",
                     job.nnodes);
  }
  if (job.master_port < 0 || job.master_port > 65535) {
    fail<InputError>("--master-port must be from 0 to 65535, but is {}", job.master_port);
  }
  if (job.max_restarts < 0 || !(job.grace_seconds >= 0)) {
    fail<InputError>("restarts ({}) and the grace period ({}) cannot be negative", job.max_restarts,
                     job.grace_seconds);
  }
}

void check_against_launcher(int nproc, const Settings& settings) {
  const int local = settings.local_world_size.value_or(settings.world_size);
  if (nproc == local || nproc == settings.world_size) return;
  fail<InputError>(
      "--nproc {} contradicts the launcher ({}), which has started {} rank(s). Leave --nproc out, "
      "and give the number to the launcher.",
      nproc, settings.launcher == "environment" ? "RANK and WORLD_SIZE" : settings.launcher, local);
}

}  // namespace

bool under_launcher() { return !read_settings().launcher.empty(); }

std::optional<int> launch(int nproc, char** argv) {
  const Settings settings = read_settings();
  // `srun -n1` is how one starts any program on a cluster.
  const bool is_rank =
      !settings.launcher.empty() && !(settings.launcher == "srun" && settings.world_size == 1);
  if (is_rank) check_against_launcher(nproc, settings);
  if (is_rank || nproc == 1) return std::nullopt;
  Job job{.nproc = nproc, .tag_output = false};
  for (char** word = argv; *word != nullptr; ++word) job.command.emplace_back(*word);
  check_job(job);
  return detail::supervise(job, {detail::own_executable(argv[0]), /*is_lockstep=*/true});
}

int run_job(const Job& job) {
  check_job(job);
  return detail::supervise(job, {job.command[0]});
}

int report_error(const std::exception& error) {
  const bool out_of_memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
  const std::string message = out_of_memory ? "out of memory" : error.what();
  std::fflush(stdout);
  if (!detail::send_error(message)) std::fputs(("error: " + message + "\n").c_str(), stderr);
  return dynamic_cast<const InputError*>(&error) != nullptr ? 2 : 1;
}

}  // namespace lockstep::dist
