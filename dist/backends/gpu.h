#pragma once

#include "lockstep/dist/collectives/data_backend.h"

// The three ways in which GPU tensors take part in a collective.
namespace lockstep::dist::detail {

// In a world of one, where a collective is at most a copy.
std::unique_ptr<Engine> make_lone_gpu_engine();
// Through pinned host memory and our own transports. Ranks may share a GPU.
std::unique_ptr<Engine> make_staged_engine();
// Collective. Each rank needs a GPU of its own.
std::unique_ptr<Engine> make_nccl_engine(const SetupContext& context);

}  // namespace lockstep::dist::detail
