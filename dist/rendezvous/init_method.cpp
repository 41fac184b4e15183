// How the ranks find rank 0, as each launcher has it.
#include <utility>

#include "lockstep/dist/os/process.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/rendezvous/variables.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/os.h"

namespace lockstep::dist::detail {
namespace {

// Below the ports that Linux hands out by itself.
constexpr int kFirstDerivedPort = 20000, kDerivedPorts = 9000;

std::optional<SettingValue> address_variable(const char* name) {
  const std::string text = unwrapped(environment(name));
  return text.empty() ? std::nullopt : std::optional(SettingValue{text, name});
}

// "08-10,12" gives 08, 09, 10 and 12. None if it is malformed.
std::vector<std::string> numbers_in_ranges(const std::string& ranges) {
  std::vector<std::string> numbers;
  for (const std::string& range : split_at_commas(ranges)) {
    const std::string low = range.substr(0, range.find('-'));
    const auto first = parse_integer(low), last = parse_integer(range.substr(range.find('-') + 1));
    if (!first || !last || *last < *first) return {};
    for (int64_t i = 0; i <= *last - *first && std::ssize(numbers) < kMostRanks; ++i)
      numbers.push_back(fmt::format("{:0{}}", *first + i, low.size()));
  }
  return numbers;
}

// A URL has slashes to spare before a drive or a server: file:///C:/job, file://////server/job.
std::string path_in_url(std::string path) {
  while (path.starts_with("///")) path.erase(0, 1);
  const bool is_before_drive =
      path.starts_with('/') && std::filesystem::path(path.substr(1, 2)).has_root_name();
  return path.substr(is_before_drive ? 1 : 0);
}

// A file that only this user can reach, named after the job.
InitMethod private_file_method(const std::string& job) {
  const std::string folder =
      (os::temp_folder() / fmt::format("lockstep-{}", os::user_id())).string();
  if (const std::string cause = make_private_folder(folder); !cause.empty()) {
    fail<InputError>("the ranks cannot meet in {}: {}. Set TMPDIR, or MASTER_ADDR and MASTER_PORT",
                     folder, cause);
  }
  return {.kind = InitMethod::Kind::file,
          .path = fmt::format("{}/job-{:016x}", folder, std::hash<std::string>()(job))};
}

InitMethod slurm_method(const Settings& settings) {
  const std::string job = environment("SLURM_JOB_ID"), step = environment("SLURM_STEP_ID");
  const std::string name = fmt::format("{}.{}", job, step);
  const auto host = address_variable("MASTER_ADDR"), port = address_variable("MASTER_PORT");
  if (settings.local_world_size == settings.world_size && !port) return private_file_method(name);

  InitMethod method{.job = printable(name)};
  const std::string nodes = environment("SLURM_STEP_NODELIST");
  method.host = host ? without_brackets(host->text) : first_slurm_host(nodes);
  if (method.host.empty()) {
    fail<InputError>("SLURM_STEP_NODELIST={} names no first host. Set MASTER_ADDR to rank 0's",
                     printable(nodes));
  }
  // The list is sorted, and with --distribution=arbitrary rank 0 may be anywhere in it.
  if (!host) {
    method.other_hosts = slurm_hosts(nodes);
    method.other_hosts.erase(method.other_hosts.begin());
  }
  const auto number = [](const std::string& id) { return uint64_t(parse_integer(id).value_or(0)); };
  const auto derived = static_cast<int>((number(job) * 37 + number(step)) % kDerivedPorts);
  method.port = port ? port->integer(1, 65535) : kFirstDerivedPort + derived;
  return method;
}

InitMethod mpi_method(const Settings& settings) {
  if (settings.local_world_size != settings.world_size) return {.kind = InitMethod::Kind::mpi};
  // On one machine a file is far quicker than starting MPI. MPICH names no job, but one process
  // of its own starts all ranks, perhaps through scripts, which have the ranks' variables.
  const std::string job = environment("PMIX_NAMESPACE") + environment("PMIX_SERVER_TMPDIR");
  if (!job.empty()) return private_file_method(job);
  InitMethod method =
      private_file_method(fmt::format("parent {}", ancestor_without("MPI_LOCALNRANKS")));
  method.advice = ". If a script starts the ranks, have it `exec` them";
  return method;
}

InitMethod environment_method(const Settings& settings) {
  if (settings.launcher == "srun") return slurm_method(settings);
  const auto host = address_variable("MASTER_ADDR"), port = address_variable("MASTER_PORT");
  if (host && port) return {.host = without_brackets(host->text), .port = port->integer(1, 65535)};
  if (settings.launcher == "mpirun" || settings.launcher == "mpiexec") return mpi_method(settings);
  fail<InputError>(
      "rank {} of {} cannot find rank 0: {} not set. Set MASTER_ADDR and MASTER_PORT to an address "
      "of rank 0's machine and a free port, or start the job with `lockstep run`",
      settings.rank, settings.world_size,
      host   ? "MASTER_PORT is"
      : port ? "MASTER_ADDR is"
             : "MASTER_ADDR and MASTER_PORT are");
}

}  // namespace

std::string without_brackets(const std::string& host) {
  return host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
}

std::optional<InitMethod> parse_init_method(const std::string& url) {
  const std::string_view file = "file://", tcp = "tcp://";
  if (url.starts_with(file) && url.size() > file.size()) {
    return InitMethod{.kind = InitMethod::Kind::file, .path = path_in_url(url.substr(file.size()))};
  }
  const size_t colon = url.rfind(':');
  if (!url.starts_with(tcp) || colon <= tcp.size()) return std::nullopt;
  const std::string written = unwrapped(url.substr(tcp.size(), colon - tcp.size()));
  const std::string host = without_brackets(written);
  const auto port = parse_integer(unwrapped(url.substr(colon + 1)));
  const bool plain = host.find_first_of(host == written ? ":/[] " : "/[] ") == std::string::npos;
  if (host.empty() || !plain || !port || *port < 1 || *port > 65535) return std::nullopt;
  return InitMethod{.host = host, .port = static_cast<int>(*port)};
}

std::vector<std::string> slurm_hosts(const std::string& list) {
  std::vector<std::string> hosts, stems{""};
  for (size_t at = 0; at <= list.size() && std::ssize(hosts) < kMostRanks; ++at) {
    if (at == list.size() || list[at] == ',') {
      if (stems[0].empty()) return {};
      hosts.insert(hosts.end(), stems.begin(), stems.end());
      stems = {""};
      continue;
    }
    std::vector<std::string> endings{list.substr(at, 1)};
    if (list[at] == '[') {
      const size_t close = list.find(']', at);
      if (close == std::string::npos) return {};
      endings = numbers_in_ranges(list.substr(at + 1, close - at - 1));
      if (endings.empty()) return {};
      at = close;
    }
    for (const std::string& stem : std::exchange(stems, {})) {
      for (size_t i = 0; i < endings.size() && std::ssize(stems) < kMostRanks; ++i)
        stems.push_back(stem + endings[i]);
    }
  }
  return hosts;
}

std::string first_slurm_host(const std::string& list) {
  const std::vector<std::string> hosts = slurm_hosts(list);
  return hosts.empty() ? "" : hosts[0];
}

InitMethod choose_init_method(const Settings& settings) {
  InitMethod method = settings.init_method == "env://" ? environment_method(settings)
                                                       : *parse_init_method(settings.init_method);
  // torchrun's own store is listening there, so rank 0 cannot.
  if (method.kind == InitMethod::Kind::address &&
      environment("TORCHELASTIC_USE_AGENT_STORE") == "True" &&
      unwrapped(environment("MASTER_PORT")) == std::to_string(method.port) &&
      environment("LOCKSTEP_LISTEN_FD").empty()) {
    method.kind = InitMethod::Kind::torch_store;
  }
  return method;
}

}  // namespace lockstep::dist::detail
