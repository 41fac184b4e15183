// Stands in for the MPI back end in a build without MPI.
#include "lockstep/dist/backends/mpi.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {

void require_mpi(const Settings&) {
  fail<InputError>(
      "this build has no MPI. Install it (libopenmpi-dev) and build again, or use another back end "
      "and, across machines, set MASTER_ADDR and MASTER_PORT");
}

std::unique_ptr<Engine> make_mpi_engine(const Settings& settings) {
  require_mpi(settings);
  return nullptr;
}

std::unique_ptr<Noticeboard> make_mpi_board(const Settings& settings) {
  require_mpi(settings);
  return nullptr;
}

void abandon_mpi() {}

}  // namespace lockstep::dist::detail
