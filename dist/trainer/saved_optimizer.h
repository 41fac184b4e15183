#pragma once

#include <map>
#include <string>
#include <string_view>

#include "lockstep/dist/process_group.h"
#include "lockstep/nn/optim.h"
#include "lockstep/tensor/safetensors.h"

namespace lockstep::dist::detail {

// An optimizer's part of a checkpoint. The optimizer knows its parameters by position, and the file
// by name, so that the order in which layers are declared does not matter. A group goes by the
// first of its parameters' names in the alphabet. `parameters` gives the names.
struct SavedOptimizer {
  static SavedOptimizer of(nn::Optimizer& optimizer, const NamedTensors& parameters);
  // Format 1 knew only positions, which are taken to be those of this optimizer.
  static SavedOptimizer of_version_1(const NamedTensors& tensors, const Metadata& metadata,
                                     const nn::Optimizer& optimizer,
                                     const NamedTensors& parameters);

  // The optimizer must have the same groups. Throws InputError before changing anything.
  void load_into(nn::Optimizer& optimizer, const NamedTensors& parameters) const;

  NamedTensors tensors;                       // "NAME.step", "NAME.exp_avg", "plateau"
  std::map<std::string, std::string> groups;  // "RATE FACTOR rule(settings)"
};

inline constexpr std::string_view kAddBeforeResume =
    "\nIf the run added layers or optimizer groups on its way, add them again before resume(). "
    "Trainer::saved_steps() tells how far it came";

// Collective. Gives every rank the state and rates of rank 0.
void broadcast_optimizer(nn::Optimizer& optimizer, const ProcessGroup& group);

// A line for each tensor that is on one side only, or has another dtype or shape.
std::string tensor_differences(const NamedTensors& saved, const NamedTensors& live,
                               std::string_view prefix);

}  // namespace lockstep::dist::detail
