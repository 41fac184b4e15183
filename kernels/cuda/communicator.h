#pragma once

#include "lockstep/kernels/detail/gpu_runtime.h"

namespace lockstep::kernels::cuda {

Communicator::Id make_nccl_id();
// Operations go to `stream`, a cudaStream_t.
std::unique_ptr<Communicator> connect_nccl(const Communicator::Id& id, int rank, int ranks,
                                           void* stream, std::function<void()> check);

}  // namespace lockstep::kernels::cuda
