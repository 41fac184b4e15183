#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "lockstep/tensor/named_tensors.h"

namespace lockstep::nn {

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

struct AdamOptions {
  double lr = 1e-3;
  std::pair<double, double> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
};

struct AdamWOptions {
  double lr = 1e-3;
  std::pair<double, double> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0.01;
};

// Updates parameters as PyTorch's optimizers do, in one sweep. A parameter without a gradient is
// left alone: no decay, no momentum, no step counted. A frozen one has no state either.
class Optimizer {
 public:
  virtual ~Optimizer();
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;

  void zero_grad();
  // `gradient_scale`, one f32 on the parameters' device, multiplies each gradient as it is read.
  // If it is not finite, the step changes nothing.
  void step(const Tensor& gradient_scale = {});

  // Every group's parameters, in order.
  const std::vector<Tensor>& parameters() const;
  size_t group_count() const;
  double lr(size_t group = 0) const;
  // lr is the product of these two, which set_lr and set_lr_factor set.
  double base_lr(size_t group = 0) const;
  double lr_factor() const;
  void set_lr(double lr);  // Of every group.
  void set_lr(double lr, size_t group);
  // Multiplies every group's rate, in place of the last factor given:
  // set_lr_factor(schedule(step)). A new rate reaches the device at once, so a recorded step
  // follows it.
  void set_lr_factor(double factor);

  // The live state: "steps", and per parameter "N.momentum", or "N.exp_avg" and "N.exp_avg_sq".
  NamedTensors state_dict();
  void load_state_dict(const NamedTensors& state);
  // The rule and each group's settings, such as "sgd(lr=0.05, momentum=0.9, ...)".
  std::string describe() const;

 protected:
  struct State;
  explicit Optimizer(std::unique_ptr<State> state);
  std::unique_ptr<State> state_;
};

class SGD : public Optimizer {
 public:
  explicit SGD(const std::vector<Tensor>& parameters, const SGDOptions& options = {});
  void add_param_group(const std::vector<Tensor>& parameters, const SGDOptions& options);
};

class Adam : public Optimizer {
 public:
  explicit Adam(const std::vector<Tensor>& parameters, const AdamOptions& options = {});
  void add_param_group(const std::vector<Tensor>& parameters, const AdamOptions& options);
};

class AdamW : public Optimizer {
 public:
  explicit AdamW(const std::vector<Tensor>& parameters, const AdamWOptions& options = {});
  void add_param_group(const std::vector<Tensor>& parameters, const AdamWOptions& options);
};

// The L2 norm of all gradients together, as one f32 on their device. Its bits do not depend on how
// the gradients lie in memory.
Tensor grad_norm(const std::vector<Tensor>& parameters);
// Scales the gradients down to at most `max_norm`, and returns the norm that they had.
Tensor clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm);

// From the number of steps taken to a factor for the learning rate. It has no state to save.
using Schedule = std::function<double(int64_t step)>;
// (step + 1) / warmup_steps, and then 1.
Schedule warmup_schedule(int64_t warmup_steps);
// The same warm-up, and then half a cosine wave down to `final_factor` at `total_steps`.
Schedule cosine_schedule(int64_t total_steps, int64_t warmup_steps = 0, double final_factor = 0);

}  // namespace lockstep::nn
