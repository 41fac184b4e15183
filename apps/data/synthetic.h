#pragma once

#include "apps/data/source.h"

namespace lockstep::apps {

// Made-up data that a model can learn. Classes are noisy copies of one pattern each; numbers are a
// linear function of the input.
Source make_synthetic(const Problem& problem, uint64_t seed);

}  // namespace lockstep::apps
