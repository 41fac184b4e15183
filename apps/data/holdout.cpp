#include "apps/data/holdout.h"

#include <numeric>

#include "apps/cli/refuse.h"

namespace lockstep::apps {

std::vector<int64_t> hold_out(std::vector<int64_t>& rows, double share, uint64_t seed) {
  constexpr uint64_t kHoldoutStream = 0x686F6C646F7574;
  if (!(share >= 0 && share < 1))
    refuse("--holdout is {}, but must be at least 0 and below 1", share);
  Generator random(seed, kHoldoutStream);
  auto wanted = static_cast<uint64_t>(share * static_cast<double>(rows.size()));
  std::vector<int64_t> kept, held;
  for (size_t i = 0; i < rows.size(); ++i) {
    const bool holds = random.next() % (rows.size() - i) < wanted;
    (holds ? held : kept).push_back(rows[i]);
    wanted -= holds;
  }
  rows = std::move(kept);
  return held;
}

std::shared_ptr<const nn::Dataset> hold_out(std::shared_ptr<const nn::Dataset>& samples,
                                            double share, uint64_t seed) {
  const std::shared_ptr<const nn::Dataset> all = samples;
  std::vector<int64_t> kept(all->size());
  std::iota(kept.begin(), kept.end(), 0);
  std::vector<int64_t> held = hold_out(kept, share, seed);
  samples = nn::subset(all, std::move(kept));
  return held.empty() ? nullptr : nn::subset(all, std::move(held));
}

}  // namespace lockstep::apps
