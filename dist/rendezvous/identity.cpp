// Which rank of how many this process is, as each launcher says it.
#include "lockstep/dist/os/exit_report.h"
#include "lockstep/dist/os/process.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/rendezvous/variables.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {
namespace {

struct Claim {
  std::string launcher;
  std::optional<SettingValue> rank, world_size, local_rank, local_world_size;

  bool is_whole() const { return rank && world_size; }
};

Claim claim_from(const char* launcher, const char* rank, const char* size, const char* local_rank,
                 const char* local_size) {
  return {launcher, SettingValue::variable(rank), SettingValue::variable(size),
          SettingValue::variable(local_rank), SettingValue::variable(local_size)};
}

// `srun --pty` gives task 0 a terminal. That task may be a rank, or a person's shell, whose
// siblings have exited.
bool is_typed_in_slurm_shell() {
  if (environment("SLURM_PTY_PORT").empty() || environment("SLURM_PROCID") != "0") return false;
  const int64_t task = parse_integer(environment("SLURM_TASK_PID")).value_or(0);
  return environment("SLURM_STEP_NUM_TASKS") == "1" || task > INT32_MAX ||
         !shares_process_group_with(static_cast<int>(task));
}

// An sbatch script has SLURM_PROCID and SLURM_NTASKS too, but only srun starts a step.
Claim slurm_claim() {
  if (is_typed_in_slurm_shell()) return {};
  Claim claim = claim_from("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "");
  if (environment("SLURM_STEP_NUM_NODES") == "1") claim.local_world_size = claim.world_size;
  return claim;
}

// A launcher inherits the variables of any launcher around it, so the usual inner ones come first.
Claim cluster_claim() {
  Claim open_mpi = claim_from("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                              "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE");
  if (open_mpi.is_whole()) return open_mpi;
  Claim mpich = claim_from("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS");
  Claim slurm = slurm_claim();
  // `srun --mpi=pmi2` sets PMI_RANK as well.
  if (mpich.is_whole() && (mpich.local_rank || !slurm.is_whole())) return mpich;
  return slurm.is_whole() ? slurm : Claim();
}

void refuse_contradiction(const std::optional<SettingValue>& stray, const SettingValue& trusted) {
  if (!stray || stray->text == trusted.text) return;
  fail<InputError>("{} contradicts {}. Unset {}, or set both RANK and WORLD_SIZE",
                   stray->to_string(), trusted.to_string(), stray->source);
}

// Lockstep's launcher sets torchrun's variables too, but never offers its store.
const char* source_of_rank_variables() {
  const std::string has_store = environment("TORCHELASTIC_USE_AGENT_STORE");
  if (has_store.empty()) return "environment";
  return has_store == "True" || environment(kChannelVariable).empty() ? "torchrun" : "lockstep";
}

Claim launcher_claim() {
  Claim plain = claim_from(source_of_rank_variables(), "RANK", "WORLD_SIZE", "LOCAL_RANK",
                           "LOCAL_WORLD_SIZE");
  if (plain.is_whole()) return plain;
  Claim cluster = cluster_claim();
  if (!cluster.is_whole()) return plain.rank || plain.world_size ? plain : Claim();
  refuse_contradiction(plain.rank, *cluster.rank);
  refuse_contradiction(plain.world_size, *cluster.world_size);
  return cluster;
}

void apply_options(const Options& options, Claim& claim) {
  const auto take = [&](std::optional<int> option, const char* name,
                        std::optional<SettingValue>& slot) {
    if (!option || (slot && slot->text == std::to_string(*option))) return;
    slot = SettingValue{std::to_string(*option), name};
    // What the launcher says of this machine is about another numbering.
    claim.launcher = "program";
    claim.local_rank = claim.local_world_size = std::nullopt;
  };
  take(options.rank, "options.rank", claim.rank);
  take(options.world_size, "options.world_size", claim.world_size);
}

void require_below(const SettingValue& low, const SettingValue& high, bool may_equal) {
  if (low.integer(0, kMostRanks) < high.integer(1, kMostRanks) + may_equal) return;
  fail<InputError>("{} contradicts {}: {}", low.to_string(), high.to_string(),
                   may_equal ? "one machine cannot have more ranks than the job"
                             : "ranks count from 0, and must be below the size");
}

}  // namespace

void read_identity(const Options& options, Settings& settings) {
  const bool program_decides = options.rank && options.world_size;
  Claim claim;
  try {
    claim = launcher_claim();
  } catch (const InputError&) {
    if (!program_decides) throw;
  }
  apply_options(options, claim);
  if (!claim.rank && !claim.world_size) claim.world_size = SettingValue{"1", "default"};
  if (!claim.rank && claim.world_size->text == "1") claim.rank = SettingValue{"0", "default"};
  if (!claim.is_whole()) {
    fail<InputError>("{} is set, but {} is not. Set both, or neither to run alone",
                     (claim.rank ? claim.rank : claim.world_size)->to_string(),
                     claim.rank ? "WORLD_SIZE" : "RANK");
  }

  settings.launcher = claim.launcher;
  settings.world_size = claim.world_size->integer(1, kMostRanks);
  settings.rank = claim.rank->integer(0, kMostRanks);
  require_below(*claim.rank, *claim.world_size, /*may_equal=*/false);
  if (claim.local_world_size) {
    settings.local_world_size = claim.local_world_size->integer(1, kMostRanks);
    require_below(*claim.local_world_size, *claim.world_size, /*may_equal=*/true);
  }
  if (claim.local_rank) {
    settings.local_rank = claim.local_rank->integer(0, kMostRanks);
    require_below(*claim.local_rank, claim.local_world_size.value_or(*claim.world_size), false);
  }

  const auto list = [&](const char* name, const std::optional<SettingValue>& value) {
    if (value) settings.entries.push_back({name, value->text, value->source});
  };
  list("rank", claim.rank);
  list("world size", claim.world_size);
  list("local rank", claim.local_rank);
  list("local world size", claim.local_world_size);
}

}  // namespace lockstep::dist::detail
