#include "lockstep/dist/rendezvous/decisions.h"

#include <algorithm>
#include <map>

#include "lockstep/dist/os/process.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/kernels/cpu/rounding.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/log.h"

namespace lockstep::dist::detail {

Peer describe_self(const Settings& settings) {
  return {.host = host_name(),
          .machine = machine_identity(),
          .pid = process_id(),
          .affinity = core_affinity(),
          .cpu_variant = kernels::cpu::fuses() ? "fused" : "baseline",
          .choices = fmt::format("back end {}, algorithm {}", to_string(settings.backend),
                                 to_string(settings.algorithm))};
}

void require_same_choices(const std::vector<Peer>& peers) {
  const auto differs = [&](const Peer& peer) { return peer.choices != peers[0].choices; };
  if (std::none_of(peers.begin(), peers.end(), differs)) return;
  std::vector<std::vector<std::string>> rows;
  for (const Peer& peer : peers) rows.push_back({printable(peer.choices)});
  fail<InputError>(
      "the ranks' settings differ:\n{}\nGive all the same --backend and --algorithm, or "
      "LOCKSTEP_BACKEND and LOCKSTEP_ALGORITHM.",
      rank_table(rows));
}

void describe_layout(const std::vector<Peer>& peers, GroupInfo& info) {
  struct Machine {
    int number, ranks = 0;
  };
  std::map<std::string, Machine> machines;
  for (const Peer& peer : peers) {
    const Machine next{static_cast<int>(machines.size())};
    Machine& machine = machines.emplace(peer.machine, next).first->second;
    info.ranks.push_back({printable(peer.host), machine.number, peer.pid, machine.ranks++, "cpu"});
  }
  const Settings& settings = info.settings;
  info.local_world_size = machines[peers[settings.rank].machine].ranks;

  const Backend asked = settings.backend;
  const bool no_pairs = machines.size() == peers.size() && peers.size() > 1;
  info.backend = asked == Backend::mpi               ? Backend::mpi
                 : asked == Backend::tcp || no_pairs ? Backend::tcp
                                                     : Backend::shm;
  info.backend_reason = asked == info.backend  ? "it was asked for"
                        : peers.size() == 1    ? "there is only one rank"
                        : machines.size() == 1 ? "all ranks are on one machine"
                        : no_pairs             ? "each rank is on a machine of its own"
                                   : fmt::format("the ranks are on {} machines", machines.size());
  const char* route = info.backend == Backend::mpi   ? "MPI"
                      : info.backend == Backend::tcp ? "TCP"
                      : machines.size() == 1
                          ? "shared memory"
                          : "shared memory within a machine and TCP between machines";
  info.reduces_on = peers.size() == 1 ? "nothing: one rank needs none"
                                      : fmt::format("the CPU, through {}", route);
}

void agree_on_cpu_variant(const std::vector<Peer>& peers, int rank) {
  const auto is_baseline = [](const Peer& peer) { return peer.cpu_variant == "baseline"; };
  const auto first = std::find_if(peers.begin(), peers.end(), is_baseline);
  if (first == peers.end() || std::all_of(peers.begin(), peers.end(), is_baseline)) return;
  kernels::cpu::fall_back_to_baseline();
  if (rank != 0) return;
  log_notice(fmt::format(
      "outside exact mode, all ranks use the baseline CPU code, as rank {} does, to round alike",
      first - peers.begin()));
}

double cores_per_rank(const std::vector<Peer>& peers, int rank) {
  const auto sharers = std::count_if(peers.begin(), peers.end(), [&](const Peer& peer) {
    return peer.machine == peers[rank].machine && peer.affinity == peers[rank].affinity;
  });
  return usable_cores() / static_cast<double>(sharers);
}

Progress choose_progress(const GroupInfo& info, double cores, int threads) {
  if (info.settings.progress != Progress::automatic) return info.settings.progress;
  const int busy = info.device == Device::cuda ? 1 : threads;
  // Between machines the thread mostly waits for the wire, which would idle during each long op.
  const bool crosses_network = info.local_world_size < info.settings.world_size;
  return cores >= busy + 1 || crosses_network ? Progress::thread : Progress::caller;
}

}  // namespace lockstep::dist::detail
