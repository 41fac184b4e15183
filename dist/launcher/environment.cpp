#include "lockstep/dist/launcher/environment.h"

#include <cstring>

#include "lockstep/dist/os/text.h"
#include "lockstep/kernels/gpu.h"

extern char** environ;

namespace lockstep::dist::launcher {
namespace {

constexpr int kTorchrunPort = 29500;

// Bound but not listening, so on Linux a program that knows nothing of us can bind it too.
void reserve_loopback_port(Meeting& meeting) {
  const auto address = detail::Address::loopback(meeting.port);
  meeting.socket = detail::bound_socket(address);
  if (!meeting.socket) {
    const std::string cause = system_error_text();
    if (meeting.port == 0) fail("cannot take a free port on {}: {}", address.host(), cause);
    fail("cannot use port {}: {}. Choose another --master-port, or leave it out for a free one.",
         meeting.port, cause);
  }
  meeting.address = address.host();
  meeting.port = detail::Address::local_end_of(meeting.socket.get()).port();
}

Environment own_environment() {
  Environment variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const char* equals = std::strchr(*entry, '=');
    if (equals != nullptr) variables.emplace(std::string(*entry, equals - *entry), equals + 1);
  }
  return variables;
}

std::vector<std::string> comma_separated(const std::string& text) {
  std::vector<std::string> items;
  for (size_t start = 0; start < text.size();) {
    const size_t end = std::min(text.find(',', start), text.size());
    items.push_back(text.substr(start, end - start));
    start = end + 1;
  }
  return items;
}

// Which of `visible` GPUs is this rank's. Ranks beyond the last GPU share them in turn.
size_t gpu_position(const std::string& devices, size_t visible, int local_rank) {
  const std::vector<std::string> chosen = comma_separated(devices);
  if (chosen.empty()) return visible == 0 ? local_rank : local_rank % visible;
  const std::string& item = chosen[local_rank % chosen.size()];
  const int64_t position = detail::parse_integer(item).value_or(-1);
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
  } else if (const auto visible = comma_separated(entry->second); !visible.empty()) {
    entry->second = visible[gpu_position(devices, visible.size(), local_rank)];
  }
}

}  // namespace

Meeting arrange_meeting(const Job& job) {
  Meeting meeting;
  meeting.address = job.master_addr;
  meeting.port = job.master_port;
  if (job.nnodes == 1) {
    meeting.run_id = detail::random_secret();
    meeting.token = detail::random_secret();
    const std::string& address = job.master_addr;
    if (address.empty() || address == "localhost" || address == "127.0.0.1") {
      reserve_loopback_port(meeting);
    }
  }
  if (meeting.port == 0) meeting.port = kTorchrunPort;
  return meeting;
}

Environment rank_environment(const Job& job, const Meeting& meeting, int local_rank, int restarts) {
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
      {"MASTER_PORT", meeting.port},
      {"TORCHELASTIC_RESTART_COUNT", restarts},
      {"TORCHELASTIC_MAX_RESTARTS", job.max_restarts},
  };
  for (const auto& [name, value] : numbers) variables[name] = std::to_string(value);
  variables["MASTER_ADDR"] = meeting.address;
  variables["ROLE_NAME"] = "default";
  variables["TORCHELASTIC_RUN_ID"] = meeting.run_id;
  variables["TORCHELASTIC_USE_AGENT_STORE"] = "False";

  // Defaults, which the user's own values override.
  variables.try_emplace("PYTHONUNBUFFERED", "1");
  if (job.nproc > 1) variables.try_emplace("OMP_NUM_THREADS", "1");
  if (!meeting.token.empty() && variables["LOCKSTEP_TOKEN"].empty()) {
    variables["LOCKSTEP_TOKEN"] = meeting.token;
  }

  variables.erase("LOCKSTEP_LISTEN_FD");
  if (job.isolate_gpus) isolate_gpu(variables, local_rank);
  return variables;
}

}  // namespace lockstep::dist::launcher
