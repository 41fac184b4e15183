#pragma once

#include "apps/commands/explain/inputs.h"
#include "apps/commands/explain/prediction.h"

namespace lockstep::apps::explain {

constexpr int kBytesThatShowBandwidth = 64 << 10;  // A shorter call mostly shows the latency.

// Throws an InputError, with the remedy, if the run's trace cannot support a prediction.
Measurements measure(const Run& run);

}  // namespace lockstep::apps::explain
