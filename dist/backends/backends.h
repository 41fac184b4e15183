#pragma once

#include <functional>

#include "lockstep/dist/collectives/data_backend.h"
#include "lockstep/dist/rendezvous/address_store.h"

namespace lockstep::dist::detail {

// What setup knows when it chooses the device.
struct SetupContext {
  // Complete but for `device`, its reason and the ranks' devices. If a back end moves the data,
  // setup also overwrites `backend`, `backend_reason` and `reduces_on`.
  GroupInfo& info;
  // For gather_values. Exceptions that leave setup reach the other ranks as the job's failure.
  std::function<std::vector<std::string>(const std::string&, CallSite)> all_gather_text;
  // Throws the job's failure, if it has failed. Any thread may call it while the back end lives.
  std::function<void()> check;
};

// Chooses this rank's device, the same kind on every rank, and returns the back end for GPU
// tensors: null on the CPU. The monitor's heartbeats are already running, and a world of one calls
// it too.
std::unique_ptr<DataBackend> set_up_device(const SetupContext& context);

// ---- The three ways in which GPU tensors take part in a collective

// In a world of one, where a collective is at most a copy.
std::unique_ptr<DataBackend> make_lone_gpu_backend();
// Through pinned host memory and our own transports. Ranks may share a GPU.
std::unique_ptr<DataBackend> make_staged_backend();
// Collective. Each rank needs a GPU of its own. Null on all ranks, with the cause in `obstacle`,
// if NCCL fails on any.
std::unique_ptr<DataBackend> make_nccl_backend(const SetupContext& context, std::string& obstacle);

// ---- MPI is optional at build time, and its library is loaded only when one of these needs it

// Loads and starts MPI, or throws an InputError that says why it cannot serve this job.
void require_mpi(const Settings& settings);
std::unique_ptr<DataBackend> make_mpi_backend(const Settings& settings);
std::unique_ptr<AddressStore> make_mpi_store(const Settings& settings);
// After a failure, MPI_Finalize would wait for ranks that will never call it.
void abandon_mpi();

}  // namespace lockstep::dist::detail
