#pragma once

#include <memory>
#include <vector>

#include "lockstep/nn/data/dataset.h"

namespace lockstep::apps {

inline constexpr double kUsualHoldout = 0.2;

// Moves a random share of `rows` to the result. Both stay in order.
std::vector<int64_t> hold_out(std::vector<int64_t>& rows, double share, uint64_t seed);
// The same for a dataset's samples. The result is null if the share is less than one sample.
std::shared_ptr<const nn::Dataset> hold_out(std::shared_ptr<const nn::Dataset>& samples,
                                            double share, uint64_t seed);

}  // namespace lockstep::apps
