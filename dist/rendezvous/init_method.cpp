// How the ranks find rank 0, as each launcher has it.
#include "lockstep/dist/os/process.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/rendezvous/variables.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/os.h"

namespace lockstep::dist::detail {
namespace {

// Below the ports that Linux hands out by itself.
constexpr int kFirstDerivedPort = 20000, kDerivedPorts = 9000;

std::string without_brackets(const std::string& host) {
  return host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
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
  const auto host = SettingValue::variable("MASTER_ADDR"),
             port = SettingValue::variable("MASTER_PORT");
  if (settings.local_world_size == settings.world_size && !port) return private_file_method(name);

  InitMethod method{.job = printable(name)};
  const std::string nodes = environment("SLURM_STEP_NODELIST");
  method.host = host ? without_brackets(host->text) : first_slurm_host(nodes);
  if (method.host.empty()) {
    fail<InputError>("SLURM_STEP_NODELIST={} names no first host. Set MASTER_ADDR to rank 0's",
                     printable(nodes));
  }
  const auto number = [](const std::string& id) { return uint64_t(parse_integer(id).value_or(0)); };
  const auto derived = static_cast<int>((number(job) * 37 + number(step)) % kDerivedPorts);
  method.port = port ? port->integer(1, 65535) : kFirstDerivedPort + derived;
  return method;
}

InitMethod mpi_method(const Settings& settings) {
  if (settings.local_world_size != settings.world_size) return {.kind = InitMethod::Kind::mpi};
  // On one machine a file is far quicker than starting MPI. MPICH names no job, but one process
  // of its own is the parent of all ranks.
  const std::string job = environment("PMIX_NAMESPACE") + environment("PMIX_SERVER_TMPDIR");
  return private_file_method(job.empty() ? fmt::format("parent {}", parent_process_id()) : job);
}

InitMethod environment_method(const Settings& settings) {
  if (settings.launcher == "srun") return slurm_method(settings);
  const auto host = SettingValue::variable("MASTER_ADDR"),
             port = SettingValue::variable("MASTER_PORT");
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

std::optional<InitMethod> parse_init_method(const std::string& url) {
  const std::string_view file = "file://", tcp = "tcp://";
  if (url.starts_with(file) && url.size() > file.size()) {
    return InitMethod{.kind = InitMethod::Kind::file, .path = url.substr(file.size())};
  }
  const size_t colon = url.rfind(':');
  if (!url.starts_with(tcp) || colon <= tcp.size()) return std::nullopt;
  const std::string written = url.substr(tcp.size(), colon - tcp.size());
  const std::string host = without_brackets(written);
  const auto port = parse_integer(std::string_view(url).substr(colon + 1));
  const bool plain = host.find_first_of(host == written ? ":/[] " : "/[] ") == std::string::npos;
  if (host.empty() || !plain || !port || *port < 1 || *port > 65535) return std::nullopt;
  return InitMethod{.host = host, .port = static_cast<int>(*port)};
}

std::string first_slurm_host(const std::string& list) {
  std::string host;
  for (size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    const size_t first_end = list.find_first_of("-,]", at), close = list.find(']', at);
    if (close == std::string::npos || first_end == at + 1) return "";
    host += list.substr(at + 1, first_end - at - 1);
    at = close;
  }
  return host;
}

InitMethod choose_init_method(const Settings& settings) {
  InitMethod method = settings.init_method == "env://" ? environment_method(settings)
                                                       : *parse_init_method(settings.init_method);
  // torchrun's own store is listening there, so rank 0 cannot.
  if (method.kind == InitMethod::Kind::address &&
      environment("TORCHELASTIC_USE_AGENT_STORE") == "True" &&
      environment("MASTER_PORT") == std::to_string(method.port) &&
      environment("LOCKSTEP_LISTEN_FD").empty()) {
    method.kind = InitMethod::Kind::torch_store;
  }
  return method;
}

}  // namespace lockstep::dist::detail
