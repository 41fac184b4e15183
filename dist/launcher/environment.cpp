#include "lockstep/dist/launcher/environment.h"

#include "lockstep/dist/os/text.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/gpu.h"

namespace lockstep::dist::detail {
namespace {

constexpr int kTorchrunPort = 29500;

// Bound but not listening, so on Linux a program that knows nothing of us can bind it too.
void reserve_loopback_port(MasterAddress& master) {
  const auto address = Address::loopback(master.port);
  master.socket = bound_socket(address);
  if (!master.socket) {
    const std::string cause = os::last_error().message();
    if (master.port == 0) fail("cannot take a free port on {}: {}", address.host, cause);
    fail("cannot use port {}: {}. Choose another --master-port, or leave it out for a free one.",
         master.port, cause);
  }
  master.address = address.host;
  master.port = Address::local_end_of(master.socket).port;
}

// Which of `visible` GPUs is this rank's. Ranks beyond the last GPU share them in turn.
size_t gpu_position(const std::string& devices, size_t visible, int local_rank) {
  const std::vector<std::string> chosen = split_at_commas(devices == "auto" ? "" : devices);
  if (chosen.empty()) return visible == 0 ? local_rank : local_rank % visible;
  const std::string& item = chosen[local_rank % chosen.size()];
  const int64_t position = parse_integer(item).value_or(-1);
  if (position < 0 || (visible > 0 && std::cmp_greater_equal(position, visible))) {
    fail<InputError>("LOCKSTEP_DEVICES={} names GPU \"{}\", but {} are visible, numbered from 0",
                     devices, item, visible);
  }
  return position;
}

void isolate_gpu(Environment& variables, int local_rank) {
  const std::string devices = variables["LOCKSTEP_DEVICES"];
  variables.erase("LOCKSTEP_DEVICES");
  const auto [entry, unset] = variables.try_emplace("CUDA_VISIBLE_DEVICES");
  if (unset) {
    entry->second = std::to_string(gpu_position(devices, gpu::survey().cards.size(), local_rank));
    return;
  }
  // As in CUDA, the list ends at an entry such as -1.
  std::vector<std::string> visible = split_at_commas(entry->second);
  const auto names_none = [](const std::string& item) { return item.empty() || item[0] == '-'; };
  visible.erase(std::find_if(visible.begin(), visible.end(), names_none), visible.end());
  if (!visible.empty()) entry->second = visible[gpu_position(devices, visible.size(), local_rank)];
}

}  // namespace

MasterAddress choose_master_address(const Job& job) {
  MasterAddress master;
  master.address = unwrapped(job.master_addr);
  master.port = job.master_port;
  if (job.nnodes == 1) {
    master.run_id = random_secret();
    master.token = random_secret();
    const std::string address = master.address;
    if (address.empty() || address == "localhost" || address == "127.0.0.1") {
      reserve_loopback_port(master);
    }
  }
  if (master.port == 0) master.port = kTorchrunPort;
  return master;
}

Environment rank_environment(const Job& job, const MasterAddress& master, int local_rank,
                             int restarts) {
  Environment variables = own_environment();
  const int rank = global_rank(job, local_rank);
  const int world_size = job.nnodes * job.nproc;
  const std::pair<const char*, int> numbers[] = {
      {"RANK", rank},
      {"WORLD_SIZE", world_size},
      {"LOCAL_RANK", local_rank},
      {"LOCAL_WORLD_SIZE", job.nproc},
      {"GROUP_RANK", job.node_rank},
      {"GROUP_WORLD_SIZE", job.nnodes},
      {"ROLE_RANK", rank},
      {"ROLE_WORLD_SIZE", world_size},
      {"MASTER_PORT", master.port},
      {"TORCHELASTIC_RESTART_COUNT", restarts},
      {"TORCHELASTIC_MAX_RESTARTS", job.max_restarts},
  };
  for (const auto& [name, value] : numbers) variables[name] = std::to_string(value);
  variables["MASTER_ADDR"] = master.address;
  variables["ROLE_NAME"] = "default";
  variables["TORCHELASTIC_RUN_ID"] = master.run_id;
  variables["TORCHELASTIC_USE_AGENT_STORE"] = "False";

  // Defaults, which the user's own values override.
  variables.try_emplace("PYTHONUNBUFFERED", "1");
  if (job.nproc > 1) variables.try_emplace("OMP_NUM_THREADS", "1");
  if (!master.token.empty() && variables["LOCKSTEP_TOKEN"].empty()) {
    variables["LOCKSTEP_TOKEN"] = master.token;
  }

  variables.erase("LOCKSTEP_LISTEN_FD");
  if (job.isolate_gpus) isolate_gpu(variables, local_rank);
  return variables;
}

}  // namespace lockstep::dist::detail
