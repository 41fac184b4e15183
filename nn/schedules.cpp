#include <numbers>

#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/portable.h"
#include "lockstep/nn/optim.h"

namespace lockstep::nn {

Schedule warmup_schedule(int64_t warmup_steps) {
  if (warmup_steps < 0)
    fail<InputError>("the warm-up must last 0 steps or more, not {}", warmup_steps);
  return [=](int64_t step) {
    return step < warmup_steps ? static_cast<double>(step + 1) / static_cast<double>(warmup_steps)
                               : 1;
  };
}

Schedule cosine_schedule(int64_t total_steps, int64_t warmup_steps, double final_factor) {
  if (total_steps < 1)
    fail<InputError>("a cosine schedule must last 1 step or more, not {}", total_steps);
  return [=, warmup = warmup_schedule(warmup_steps)](int64_t step) {
    if (step < warmup_steps) return warmup(step);
    if (step >= total_steps) return final_factor;
    const double progress =
        static_cast<double>(step - warmup_steps) / static_cast<double>(total_steps - warmup_steps);
    return final_factor + (1 - final_factor) * (1 + portable::cos(std::numbers::pi * progress)) / 2;
  };
}

}  // namespace lockstep::nn
