#pragma once

#include "apps/commands/explain/inputs.h"

namespace lockstep::apps::explain {

// What the run shows, in plain sentences, the most important first.
std::vector<std::string> findings_of(const Run& run);

}  // namespace lockstep::apps::explain
