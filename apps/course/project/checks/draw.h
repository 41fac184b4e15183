#pragma once

// Turns the journals of an all-reduce into a trace that `lockstep explain` can draw.

#include "checks/check.h"

namespace course {

constexpr int kMostDrawnRanks = 12;

// Numbers from which any sum shows its place in the tensor, and the ranks that are in it.
Tensor traceable_numbers(int64_t length, int rank);
// The case's option that makes an all-reduce's check use those.
constexpr int64_t kTraceable = 2;

std::string trace_of(const Outcome& outcome, const std::string& method);

}  // namespace course
