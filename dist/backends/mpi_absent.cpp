// Stands in for the MPI back end in a build without MPI.
#include "lockstep/dist/backends/backends.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {

void require_mpi(const Settings&) {
  fail<InputError>(
      "this build has no MPI. Install it (libopenmpi-dev) and build again, or use another back end "
      "and, across machines, set MASTER_ADDR and MASTER_PORT");
}

std::unique_ptr<AddressStore> make_mpi_store(const Settings& settings) {
  require_mpi(settings);
  return nullptr;
}

std::unique_ptr<DataBackend> make_mpi_backend(const Settings&) { return nullptr; }
void abandon_mpi() {}

}  // namespace lockstep::dist::detail
