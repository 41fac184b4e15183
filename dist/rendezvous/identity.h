#pragma once

#include "lockstep/dist/settings.h"

namespace lockstep::dist::detail {

constexpr int kMostRanks = 4096;

// Sets the launcher, the ranks and the sizes, with their entries.
void read_identity(const Options& options, Settings& settings);

}  // namespace lockstep::dist::detail
