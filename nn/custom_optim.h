#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "lockstep/nn/optim.h"

namespace lockstep::nn {

// The base for a rule of your own, written with ordinary ops:
//
//   struct SignSGD : nn::CustomOptimizer {
//     SignSGD(const std::vector<Tensor>& parameters, double lr) { add_group({parameters, lr}); }
//     void update(const Tensor& parameter, const Tensor& gradient, const State& state) override {
//       parameter.sub_(state.lr * where(gt(gradient, 0), 1, -1));
//     }
//   };
//
// Declare what it remembers in initial_state, and checkpoints hold it. On a GPU a step waits for
// the device, to see whether it is dropped and which parameters were used.
class CustomOptimizer : public Optimizer {
 public:
  void step(const Tensor& gradient_scale = {}) override;

 protected:
  struct State {
    // One of initial_state's tensors, to be written in place.
    const Tensor& operator[](std::string_view name) const { return tensors[name]; }

    const NamedTensors& tensors;
    int64_t step;  // This parameter's, from 1.
    double lr;     // With the schedule's factor.
    size_t group;
  };

  // Runs under NoGrad, for each parameter that has a gradient. Under Trainer that is the global
  // batch's, after clipping. It must not be written to.
  virtual void update(const Tensor& parameter, const Tensor& gradient, const State& state) = 0;
};

struct RMSpropOptions {
  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;
};

class RMSprop : public CustomOptimizer {
 public:
  explicit RMSprop(const std::vector<Tensor>& parameters, const RMSpropOptions& options = {});
  void add_param_group(const std::vector<Tensor>& parameters, const RMSpropOptions& options);

 private:
  NamedTensors initial_state(const Tensor& parameter, size_t group) const override;
  void update(const Tensor& parameter, const Tensor& gradient, const State& state) override;

  std::vector<RMSpropOptions> options_;
};

// Several optimizers as one, such as one for the matrices and another for the rest:
//
//   nn::CombinedOptimizer optimizer({muon, adamw});
//
// Its groups and parameters are theirs, in order. They must outlive it.
class CombinedOptimizer : public Optimizer {
 public:
  explicit CombinedOptimizer(const std::vector<std::reference_wrapper<Optimizer>>& optimizers);
  void step(const Tensor& gradient_scale = {}) override;
  bool is_capturable() const override;

 private:
  std::vector<std::reference_wrapper<Optimizer>> optimizers_;
};

}  // namespace lockstep::nn
