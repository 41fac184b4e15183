#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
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

// Parameters that share a rate and other settings.
struct ParamGroup {
  std::vector<Tensor> parameters;
  double base_lr = 1e-3;
  std::string rule = "custom", settings = {};  // Such as "sgd" and "momentum=0.9".
  double lr_factor = 1;
};

// Keeps groups of parameters, their rates and their state. A parameter without a gradient is left
// alone: no decay, no momentum, no step counted. A frozen one has no state either. For a rule of
// your own, see custom_optim.h.
class Optimizer {
 public:
  virtual ~Optimizer();
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;

  void zero_grad();
  // `gradient_scale`, one f32 on the parameters' device, multiplies each gradient as it is read.
  // If it is not finite, the step changes nothing.
  virtual void step(const Tensor& gradient_scale = {}) = 0;
  // Whether a step never waits for the GPU, so that a CUDA graph can record it.
  virtual bool is_capturable() const { return false; }

  // Every group's parameters, in order.
  const std::vector<Tensor>& parameters() const;
  size_t group_count() const;
  const ParamGroup& param_group(size_t group) const;
  double lr(size_t group = 0) const;
  // lr is the product of these two, which set_lr and set_lr_factor set.
  double base_lr(size_t group = 0) const { return param_group(group).base_lr; }
  double lr_factor() const { return param_group(0).lr_factor; }
  void set_lr(double lr);  // Of every group.
  void set_lr(double lr, size_t group);
  // Multiplies every group's rate, in place of the last factor given:
  // set_lr_factor(schedule(step)). A new rate reaches the device at once, so a recorded step
  // follows it.
  void set_lr_factor(double factor);

  // Per parameter, the live "N.momentum", or "N.exp_avg" and "N.exp_avg_sq", and each one's count
  // of "steps". While a rate differs from what its group was made with, also "rates": the bits of
  // each group's base_lr and lr_factor, as i64.
  NamedTensors state_dict();
  // What a saved state is loaded into. It always has "rates", its "steps" are a copy on the CPU,
  // and the parameters at these positions have state even if they are frozen.
  NamedTensors state_with_room_for(const std::vector<int64_t>& positions);
  // The optimizer must have the groups of the one that saved it. Without "rates" it keeps its own.
  void load_state_dict(const NamedTensors& state);
  // Makes `value` a part of state_dict, and so of checkpoints, and returns it. The name has no dot.
  Tensor add_state(const std::string& name, Tensor value);
  // The rule and each group's settings, such as "sgd(lr=0.05, momentum=0.9, ...)".
  std::string describe() const;

 protected:
  struct Slot {
    Tensor parameter;
    size_t group;
    std::optional<NamedTensors> state = {};
  };

  Optimizer();
  explicit Optimizer(const std::vector<Tensor>& parameters);
  // One that speaks for the groups of others.
  explicit Optimizer(const std::vector<Optimizer*>& parts);

  void add_group(ParamGroup group);
  // What a parameter's state is before its first step. The names have no dot.
  virtual NamedTensors initial_state(const Tensor& parameter, size_t group) const;
  virtual void rates_changed() {}
  // Makes the state, or moves it to where the parameters now are, and checks the scale. That waits
  // for first use, since a model is often wrapped, and so moved, after its optimizer is built.
  void settle(const Tensor& gradient_scale = {});

  std::vector<Slot> slots_;
  Tensor steps_;  // By slot, on the parameters' device.

 private:
  std::pair<Optimizer*, size_t> owner_of(size_t group) const;
  bool has_first_rates() const;
  void require_fit(const NamedTensors& state, const NamedTensors& own) const;

  std::vector<Optimizer*> parts_{this};
  std::vector<ParamGroup> groups_;
  std::vector<double> first_rates_;  // By group.
  NamedTensors added_state_;
  mutable std::vector<Tensor> listed_;
  bool has_noticed_ = false;
};

// PyTorch's rules that one kernel applies to all parameters, in one sweep.
class FusedOptimizer : public Optimizer {
 public:
  ~FusedOptimizer() override;
  void step(const Tensor& gradient_scale = {}) override;
  bool is_capturable() const override { return true; }

 protected:
  struct State;
  explicit FusedOptimizer(std::unique_ptr<State> state);
  void add_sgd_group(const std::vector<Tensor>& parameters, const SGDOptions& options);
  void add_adam_group(const std::vector<Tensor>& parameters, const AdamOptions& options);

 private:
  NamedTensors initial_state(const Tensor& parameter, size_t group) const override;
  void rates_changed() override;
  void refresh_segments();

  std::unique_ptr<State> state_;
};

class SGD : public FusedOptimizer {
 public:
  explicit SGD(const std::vector<Tensor>& parameters, const SGDOptions& options = {});
  void add_param_group(const std::vector<Tensor>& parameters, const SGDOptions& options);
};

class Adam : public FusedOptimizer {
 public:
  explicit Adam(const std::vector<Tensor>& parameters, const AdamOptions& options = {});
  void add_param_group(const std::vector<Tensor>& parameters, const AdamOptions& options);
};

class AdamW : public FusedOptimizer {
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
