#pragma once

#include <string>

#include "lockstep/dist/launch.h"
#include "lockstep/dist/os/process.h"
#include "lockstep/dist/os/socket.h"

namespace lockstep::dist::detail {

// Where the ranks of one attempt meet. On one machine the launcher binds the port itself and rank 0
// inherits the socket, so that no other job can take the port in between.
struct MasterAddress {
  std::string address;
  int port = 0;
  Handle socket;                // Empty if rank 0 binds the port by itself.
  std::string run_id = "none";  // Fresh on one machine; on several, as under torchrun.
  std::string token;            // Fresh on one machine; on several it can only come from the user.
};
MasterAddress choose_master_address(const Job& job);

inline int global_rank(const Job& job, int local_rank) {
  return job.node_rank * job.nproc + local_rank;
}

// The launcher's own variables, with torchrun's and ours added.
Environment rank_environment(const Job& job, const MasterAddress& master, int local_rank,
                             int restarts);

}  // namespace lockstep::dist::detail
