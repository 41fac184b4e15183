#pragma once

#include "lockstep/dist/trainer.h"

namespace lockstep::dist::detail {

// Collective. Checks the GPU's fast kernels that this run will use. If a rank cannot use one, none
// does, so that it makes no difference which rank computes a row. In exact mode on a GPU,
// returns a description of the choice, since the last bits depend on it.
std::string agree_on_fast_kernels(const NamedTensors& parameters, const ProcessGroup& group,
                                  const TrainerOptions& options);

}  // namespace lockstep::dist::detail
