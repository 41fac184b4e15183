#pragma once

#include "lockstep/autograd/ops.h"
#include "lockstep/nn/custom_optim.h"

namespace lockstep::test {

// An optimizer as a user would write one.
struct Lion : nn::CustomOptimizer {
  Lion(const std::vector<Tensor>& parameters, double lr) { add_group({parameters, lr, "lion"}); }

  NamedTensors initial_state(const Tensor& parameter, size_t) const override {
    return {{"average", zeros_like(parameter)}};
  }
  void update(const Tensor& parameter, const Tensor& gradient, const State& state) override {
    const Tensor blend = 0.9 * state["average"] + 0.1 * gradient;
    parameter.sub_(state.lr * where(gt(blend, 0), 1, where(lt(blend, 0), -1, 0)));
    state["average"].mul_(0.99).add_(0.01 * gradient);
  }
};

}  // namespace lockstep::test
