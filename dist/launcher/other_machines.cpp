#include "lockstep/dist/launcher/other_machines.h"

#include <fmt/format.h>

#include "lockstep/dist/os/text.h"
#include "lockstep/dist/rendezvous/variables.h"
#include "lockstep/dist/rendezvous/withdrawal.h"
#include "lockstep/kernels/error.h"

namespace lockstep::dist::detail {

// Ranks that had met saw the failure themselves, and wait again only if they are restarted. A
// program that never tells of its meeting, such as PyTorch, has had one if it ran for long.
void OtherMachines::tell_of(const Verdict& verdict) const {
  const double seconds = 1e-9 * static_cast<double>(activity::now_ns() - start_ns_);
  const bool may_be_awaited =
      job_.max_restarts > 0 || (verdict.went_unnoticed && seconds < Settings().rendezvous_timeout);
  if (!verdict.cause.empty() && may_be_awaited)
    withdraw(verdict.cause, verdict.code == kBadInputCode);
}

void OtherMachines::tell_of(const std::exception& error) const {
  withdraw(error.what(), dynamic_cast<const InputError*>(&error) != nullptr);
}

void OtherMachines::withdraw(const std::string& cause, bool is_bad_input) const {
  if (job_.nnodes == 1) return;
  const MasterAddress master = choose_master_address(job_);
  announce_withdrawal({.token = environment("LOCKSTEP_TOKEN"),
                       .world_size = job_.nnodes * job_.nproc,
                       .machine = job_.node_rank,
                       .ranks_per_machine = job_.nproc,
                       .is_bad_input = is_bad_input,
                       .cause = printable(fmt::format("machine {} ({}) has given up: {}",
                                                      job_.node_rank, host_name(), cause),
                                          kLongestCause)},
                      {.host = without_brackets(master.address), .port = master.port});
}

}  // namespace lockstep::dist::detail
