#include "lockstep/nn/plateau.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "lockstep/nn/detail/settings.h"

namespace lockstep::nn {
namespace {

// Positions in the state. The best value is kept as the bits of a double.
enum PlateauField { kBest, kBadCalls, kCooldownLeft };

}  // namespace

ReduceLROnPlateau::ReduceLROnPlateau(Optimizer& optimizer, const PlateauOptions& options)
    : optimizer_(optimizer), options_(options) {
  if (!(options.factor >= 0 && options.factor < 1))
    fail<InputError>("ReduceLROnPlateau: factor must be in [0, 1), but is {}", options.factor);
  detail::not_negative("patience", static_cast<double>(options.patience));
  detail::not_negative("cooldown", static_cast<double>(options.cooldown));
  detail::not_negative("threshold", options.threshold);
  detail::not_negative("min_lr", options.min_lr);
  detail::not_negative("eps", options.eps);
  const double worst = options.maximize ? -INFINITY : INFINITY;
  state_ = optimizer.add_state("plateau", tensor<int64_t>({std::bit_cast<int64_t>(worst), 0, 0}));
}

bool ReduceLROnPlateau::step(double metric) {
  auto* state = state_.data<int64_t>();
  const auto best = std::bit_cast<double>(state[kBest]);
  const double margin = options_.maximize ? options_.threshold : -options_.threshold;
  const double bar = options_.relative ? best * (1 + margin) : best + margin;
  const bool is_better = options_.maximize ? metric > bar : metric < bar;
  if (is_better) state[kBest] = std::bit_cast<int64_t>(metric);
  state[kBadCalls] = is_better || state[kCooldownLeft] > 0 ? 0 : state[kBadCalls] + 1;
  if (state[kCooldownLeft] > 0) --state[kCooldownLeft];
  if (state[kBadCalls] <= options_.patience) return false;

  state[kBadCalls] = 0;
  state[kCooldownLeft] = options_.cooldown;
  bool lowered = false;
  for (size_t group = 0; group < optimizer_.group_count(); ++group) {
    const double rate = optimizer_.base_lr(group);
    const double lower = std::max(rate * options_.factor, options_.min_lr);
    if (rate - lower <= options_.eps) continue;
    optimizer_.set_lr(lower, group);
    lowered = true;
  }
  return lowered;
}

}  // namespace lockstep::nn
