#include "apps/commands/explain/excerpts.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

namespace lockstep::apps::explain {
namespace {

constexpr size_t kMostSlicesWithoutStep = 4000;

struct KeptStep {
  int64_t number = 0, ranks = 0, expected_slices = 0;
  double duration = 0;
  std::vector<const Slice*> slices;

  bool is_whole() const { return std::ssize(slices) == expected_slices; }
};

std::map<int64_t, KeptStep> group_by_step(const Trace& trace) {
  std::map<int64_t, KeptStep> steps;
  for (const Slice& slice : trace.slices) {
    KeptStep& step = steps[slice.step];
    step.number = slice.step;
    if (slice.category != "step") {
      step.slices.push_back(&slice);
      continue;
    }
    ++step.ranks;
    step.expected_slices = std::min(step.expected_slices + slice.slices, INT64_MAX / 2);
    step.duration = std::max(step.duration, slice.duration);
  }
  return steps;
}

Excerpt ending(std::string label, std::vector<const Slice*> slices) {
  std::stable_sort(slices.begin(), slices.end(),
                   [](const Slice* a, const Slice* b) { return a->begin < b->begin; });
  const bool fits = slices.size() <= kMostSlicesWithoutStep;
  if (!fits) slices.erase(slices.begin(), slices.end() - kMostSlicesWithoutStep);
  return {std::move(label), fits, std::move(slices)};
}

}  // namespace

std::vector<Excerpt> choose_excerpts(const Trace& trace) {
  const auto steps = group_by_step(trace);
  if (steps.empty()) return {};
  const auto traced = std::count_if(trace.ranks.begin(), trace.ranks.end(),
                                    [](const TracedRank& rank) { return rank.traced; });
  std::vector<const KeptStep*> finished;
  for (const auto& [number, step] : steps) {
    if (step.ranks == traced && !step.slices.empty()) finished.push_back(&step);
  }
  const auto is_whole = [](const KeptStep* step) { return step->is_whole(); };
  if (std::any_of(finished.begin(), finished.end(), is_whole)) {
    std::erase_if(finished, [](const KeptStep* step) { return !step->is_whole(); });
  }
  const KeptStep& last = steps.rbegin()->second;
  if (finished.empty()) return {ending("The end of the run", last.slices)};

  const KeptStep* first = finished.front();
  std::stable_sort(finished.begin(), finished.end(),
                   [](const KeptStep* a, const KeptStep* b) { return a->duration < b->duration; });
  std::vector<Excerpt> excerpts;
  std::vector<const KeptStep*> chosen;
  const auto choose = [&](const KeptStep* step, const char* why) {
    if (std::find(chosen.begin(), chosen.end(), step) != chosen.end()) return;
    chosen.push_back(step);
    excerpts.push_back(
        {fmt::format("Step {}: {}", step->number, why), step->is_whole(), step->slices});
  };
  choose(finished[(finished.size() - 1) / 2], "typical");
  choose(finished.back(), "the slowest kept");
  choose(first, "the first");
  if (!trace.failure.empty() && last.ranks < traced) {
    excerpts.push_back(ending(fmt::format("Step {}: the failure", last.number), last.slices));
  }
  return excerpts;
}

std::vector<Band> thin_out(const std::vector<Metrics::Point>& points, size_t most) {
  const size_t width = (points.size() + most - 1) / most;
  std::vector<Band> bands;
  for (size_t first = 0; first < points.size(); first += width) {
    const size_t end = std::min(first + width, points.size());
    const auto count = static_cast<double>(end - first);
    Band band{0, 0, points[first].value, points[first].value};
    for (size_t i = first; i < end; ++i) {
      band.step += static_cast<double>(points[i].step) / count;
      band.mean += points[i].value / count;
      band.low = std::min(band.low, points[i].value);
      band.high = std::max(band.high, points[i].value);
    }
    bands.push_back(band);
  }
  return bands;
}

}  // namespace lockstep::apps::explain
