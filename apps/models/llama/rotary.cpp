#include <algorithm>
#include <numbers>

#include "apps/models/llama/model.h"
#include "lockstep/kernels/portable.h"

namespace lockstep::apps {

// Rounded where Transformers rounds, since a far position magnifies the last bit.
std::vector<float> rotary_frequencies(const RotaryConfig& rotary, int64_t depth) {
  std::vector<float> frequencies;
  for (int64_t i = 0; i < depth; i += 2) {
    const float exponent = static_cast<float>(i) / static_cast<float>(depth);
    const double plain = 1 / static_cast<float>(portable::pow(rotary.theta, exponent));
    double kept = 0;  // The share of it that is not slowed.
    if (rotary.original_context > 0) {
      const double turns = rotary.original_context * plain / (2 * std::numbers::pi);
      kept =
          std::clamp((turns - rotary.low_turns) / (rotary.high_turns - rotary.low_turns), 0., 1.);
    }
    frequencies.push_back(static_cast<float>(plain * (kept + (1 - kept) / rotary.factor)));
  }
  return frequencies;
}

}  // namespace lockstep::apps
