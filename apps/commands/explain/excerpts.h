#pragma once

#include "apps/commands/explain/inputs.h"

// The parts of a long run that fit on a page.
namespace lockstep::apps::explain {

struct Excerpt {
  std::string label;
  bool is_whole = true;  // False if the trace had to drop some of its slices.
  std::vector<const Slice*> slices;
};

// A typical step first, then the slowest, the first, and the one that a failure cut short. For a
// program that took no step, the end of the run.
std::vector<Excerpt> choose_excerpts(const Trace& trace);

// Neighbouring steps, merged.
struct Band {
  double step, mean, low, high;
};
std::vector<Band> thin_out(const std::vector<Metrics::Point>& points, size_t most);

}  // namespace lockstep::apps::explain
