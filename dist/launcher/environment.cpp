#include "lockstep/dist/launcher/environment.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <charconv>
#include <random>

#include "lockstep/kernels/gpu.h"

extern char** environ;

namespace lockstep::dist::launcher {
namespace {

constexpr int kTorchrunPort = 29500;

std::string random_hex(int words) {
  std::random_device source("/dev/urandom");
  std::string text;
  for (int i = 0; i < words; ++i) text += fmt::format("{:08x}", source());
  return text;
}

// Bound but not listening, so a program that knows nothing of us can still bind it too.
void reserve_loopback_port(Meeting& meeting) {
  meeting.socket = Descriptor(socket(AF_INET, SOCK_STREAM, 0));
  const int descriptor = meeting.socket.get();
  const int on = 1;
  setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  address.sin_port = htons(static_cast<uint16_t>(meeting.port));
  socklen_t size = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (bind(descriptor, generic, size) != 0 || getsockname(descriptor, generic, &size) != 0) {
    if (meeting.port == 0) fail("cannot take a free port on 127.0.0.1: {}", std::strerror(errno));
    fail("cannot use port {}: {}. Choose another --master-port, or leave it out for a free one.",
         meeting.port, std::strerror(errno));
  }
  meeting.port = ntohs(address.sin_port);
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
  size_t position = 0;
  const auto [stop, error] = std::from_chars(item.data(), item.data() + item.size(), position);
  if (error != std::errc() || *stop != '\0' || (visible > 0 && position >= visible)) {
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
  Meeting meeting{.address = job.master_addr, .port = job.master_port, .run_id = "none"};
  if (job.nnodes == 1) {
    meeting.run_id = random_hex(2);
    meeting.token = random_hex(4);
    if (meeting.address.empty() || meeting.address == "localhost") meeting.address = "127.0.0.1";
    if (meeting.address == "127.0.0.1") reserve_loopback_port(meeting);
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
