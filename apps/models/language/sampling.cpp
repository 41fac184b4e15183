#include "apps/models/language/sampling.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "apps/cli/refuse.h"
#include "lockstep/autograd/autograd.h"

namespace lockstep::apps {

std::vector<float> TextReader::read(std::span<const int32_t> tokens) {
  const NoGrad no_grad;
  const int64_t context = model_.config.context;
  seen_.insert(seen_.end(), tokens.begin(), tokens.end());
  if (std::ssize(seen_) > context) {
    const int64_t kept = cache_.length() == 0 ? context : context - context / 4;
    seen_.erase(seen_.begin(), seen_.end() - kept);
    cache_.clear();
  }
  const Tensor unread = tensor(std::vector<int64_t>(seen_.begin() + cache_.length(), seen_.end()))
                            .unsqueeze(0)
                            .to(device_);
  return model_.logits(model_.features(unread, &cache_).select(1, unread.size(1) - 1)).to_vector();
}

int32_t draw_token(std::span<const float> logits, double temperature, int64_t top_k,
                   Generator& random) {
  if (!std::all_of(logits.begin(), logits.end(), [](float x) { return std::isfinite(x); })) {
    refuse("the model's output is not finite: its weights are damaged, or it diverged");
  }
  const auto likeliest = std::max_element(logits.begin(), logits.end());
  if (temperature == 0) return static_cast<int32_t>(likeliest - logits.begin());

  std::vector<int32_t> choices(logits.size());
  std::iota(choices.begin(), choices.end(), 0);
  if (top_k > 0 && top_k < std::ssize(choices)) {
    std::partial_sort(
        choices.begin(), choices.begin() + top_k, choices.end(),
        [&](int32_t a, int32_t b) { return std::pair(-logits[a], a) < std::pair(-logits[b], b); });
    choices.resize(top_k);
  }
  std::vector<double> cumulative;
  double total = 0;
  for (const int32_t token : choices) {
    cumulative.push_back(total += std::exp((logits[token] - *likeliest) / temperature));
  }
  const double target = std::ldexp(static_cast<double>(random.next() >> 11), -53) * total;
  return choices[std::upper_bound(cumulative.begin(), cumulative.end() - 1, target) -
                 cumulative.begin()];
}

}  // namespace lockstep::apps
