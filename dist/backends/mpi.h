#pragma once

#include "lockstep/dist/collectives/data_backend.h"
#include "lockstep/dist/rendezvous/address_store.h"

// MPI is optional at build time, and its library is loaded only when one of these needs it.
namespace lockstep::dist::detail {

// Loads and starts MPI, or throws an InputError that says why it cannot serve this job.
void require_mpi(const Settings& settings);
std::unique_ptr<Engine> make_mpi_engine(const Settings& settings);
std::unique_ptr<Noticeboard> make_mpi_board(const Settings& settings);
// After a failure, MPI_Finalize would wait for ranks that will never call it.
void abandon_mpi();

}  // namespace lockstep::dist::detail
