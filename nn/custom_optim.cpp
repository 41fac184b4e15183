#include "lockstep/nn/custom_optim.h"

#include <algorithm>
#include <cmath>

#include "lockstep/autograd/detail/node.h"
#include "lockstep/autograd/ops.h"
#include "lockstep/kernels/detail/activity.h"
#include "lockstep/nn/detail/settings.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep::nn {
namespace {

// On a GPU, a parameter that no rank used has a gradient of zeros, and a flag that says so.
bool takes_a_step(const Tensor& parameter) {
  const lockstep::detail::Node& node = *parameter.state().node;
  return node.has_grad && !node.frozen && (!node.used.defined() || node.used.item() != 0);
}

std::vector<Optimizer*> as_parts(const std::vector<std::reference_wrapper<Optimizer>>& optimizers) {
  LOCKSTEP_REQUIRE(!optimizers.empty(), "CombinedOptimizer: it was given no optimizers");
  std::vector<Optimizer*> parts;
  for (Optimizer& optimizer : optimizers) parts.push_back(&optimizer);
  return parts;
}

}  // namespace

void CustomOptimizer::step(const Tensor& gradient_scale) {
  const activity::PhaseScope phase(activity::Phase::optimizer);
  const NoGrad no_grad;
  settle(gradient_scale);
  const float scale = gradient_scale.defined() ? gradient_scale.item() : 1;
  if (!std::isfinite(scale)) return;

  // All reads come first, so that the device is waited for only while it has nothing to do.
  std::vector<int64_t> steps = steps_.to_vector<int64_t>();
  std::vector<size_t> moving;
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (takes_a_step(slots_[i].parameter)) moving.push_back(i);
  }
  for (const size_t i : moving) {
    const auto& [parameter, group, state] = slots_[i];
    update(parameter, scale == 1 ? parameter.grad() : parameter.grad() * scale,
           {*state, ++steps[i], lr(group), group});
  }
  raw::copy(steps_, tensor(steps));
}

RMSprop::RMSprop(const std::vector<Tensor>& parameters, const RMSpropOptions& options) {
  add_param_group(parameters, options);
}

void RMSprop::add_param_group(const std::vector<Tensor>& parameters,
                              const RMSpropOptions& options) {
  using detail::not_negative;
  if (!(options.alpha >= 0 && options.alpha <= 1))
    fail<InputError>("RMSprop: alpha must be in [0, 1], but is {}", options.alpha);
  add_group({parameters, options.lr, "rmsprop",
             fmt::format("alpha={}, eps={}, weight_decay={}, momentum={}, centered={}",
                         options.alpha, not_negative("eps", options.eps),
                         not_negative("weight_decay", options.weight_decay),
                         not_negative("momentum", options.momentum), options.centered)});
  options_.push_back(options);
}

NamedTensors RMSprop::initial_state(const Tensor& parameter, size_t group) const {
  NamedTensors state{{"square_avg", zeros_like(parameter)}};
  if (options_[group].momentum > 0) state.set("momentum_buffer", zeros_like(parameter));
  if (options_[group].centered) state.set("grad_avg", zeros_like(parameter));
  return state;
}

void RMSprop::update(const Tensor& parameter, const Tensor& gradient, const State& state) {
  const RMSpropOptions& options = options_[state.group];
  const auto average = [&](const char* name, const Tensor& fresh) {
    return state[name].mul_(options.alpha).add_((1 - options.alpha) * fresh);
  };
  const Tensor g =
      options.weight_decay > 0 ? gradient + options.weight_decay * parameter : gradient;
  Tensor variance = average("square_avg", g * g);
  if (options.centered) {
    const Tensor centre = average("grad_avg", g);
    variance = variance - centre * centre;
  }
  Tensor direction = g / (sqrt(variance) + options.eps);
  if (options.momentum > 0)
    direction = state["momentum_buffer"].mul_(options.momentum).add_(direction);
  parameter.sub_(state.lr * direction);
}

CombinedOptimizer::CombinedOptimizer(
    const std::vector<std::reference_wrapper<Optimizer>>& optimizers)
    : Optimizer(as_parts(optimizers)), optimizers_(optimizers) {}

void CombinedOptimizer::step(const Tensor& gradient_scale) {
  parameters();  // Throws if a new group holds another optimizer's parameter.
  for (Optimizer& optimizer : optimizers_) optimizer.step(gradient_scale);
}

bool CombinedOptimizer::is_capturable() const {
  return std::all_of(optimizers_.begin(), optimizers_.end(),
                     [](const Optimizer& optimizer) { return optimizer.is_capturable(); });
}

}  // namespace lockstep::nn
