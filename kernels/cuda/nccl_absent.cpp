// Stands in for NCCL in a build that found the toolkit but no nccl.h.
#include "lockstep/kernels/cuda/communicator.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/gpu.h"

namespace lockstep {

gpu::Library gpu::nccl() {
  return {.problem = "this build has no NCCL support: install NCCL's headers and build again"};
}

namespace kernels::cuda {

Communicator::Id make_nccl_id() { fail("{}", gpu::nccl().problem); }

std::unique_ptr<Communicator> connect_nccl(const Communicator::Id&, int, int, void*,
                                           std::function<void()>) {
  fail("{}", gpu::nccl().problem);
}

}  // namespace kernels::cuda
}  // namespace lockstep
