// Stands in for the CUDA back end in a build without the toolkit.
#include "lockstep/kernels/detail/backend.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::kernels {

const Backend& cuda_backend() {
  fail("this build has no CUDA support: use the CPU, or install the CUDA Toolkit and build again");
}

}  // namespace lockstep::kernels
