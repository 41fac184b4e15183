// An optimizer keeps a table with one segment per parameter, and a step hands that table to one
// kernel. The table is sent to the device only when it has changed.
#include "lockstep/nn/optim.h"

#include <cmath>
#include <unordered_set>

#include "lockstep/autograd/detail/node.h"
#include "lockstep/kernels/detail/activity.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep::nn {
namespace {

using kernels::GroupSettings;
using kernels::Segment;
using kernels::UpdateRule;

template <class T>
void upload_table(const std::vector<T>& rows, Device device, Tensor& table) {
  const auto bytes = static_cast<int64_t>(rows.size() * sizeof(T));
  if (!table.defined() || table.numel() != bytes || table.device() != device)
    table = empty({bytes}, DType::u8, device);
  kernels::backend(device).runtime.upload(table.raw_data(), rows.data(), bytes);
}

float* data_or_null(const Tensor& tensor) {
  return tensor.defined() ? tensor.data<float>() : nullptr;
}

float not_negative(const char* name, double value) {
  if (!(value >= 0) || !std::isfinite(static_cast<float>(value))) {
    fail<InputError>("optimizer: {} must be a finite number, 0 or more, but is {}", name, value);
  }
  return static_cast<float>(value);
}

GroupSettings sgd_settings(const SGDOptions& options) {
  if (options.nesterov && (options.momentum <= 0 || options.dampening != 0)) {
    fail<InputError>(
        "SGD: nesterov needs a momentum above 0 and no dampening, but they are {} and {}",
        options.momentum, options.dampening);
  }
  return {.weight_decay = not_negative("weight_decay", options.weight_decay),
          .momentum = not_negative("momentum", options.momentum),
          .dampening = not_negative("dampening", options.dampening),
          .nesterov = options.nesterov};
}

template <class Options>
GroupSettings adam_settings(const Options& options) {
  const auto [beta1, beta2] = options.betas;
  if (!(beta1 >= 0 && beta1 < 1 && beta2 >= 0 && beta2 < 1)) {
    fail<InputError>("Adam: the betas must be in [0, 1), but are {} and {}", beta1, beta2);
  }
  return {.beta1 = beta1,
          .beta2 = beta2,
          .weight_decay = not_negative("weight_decay", options.weight_decay),
          .eps = not_negative("eps", options.eps)};
}

}  // namespace

struct Optimizer::State {
  struct Slot {
    int64_t group;
    Tensor first, second;
  };

  explicit State(UpdateRule chosen) : rule(chosen) {}

  void add_group(const std::vector<Tensor>& added, double lr, const GroupSettings& settings) {
    not_negative("lr", lr);
    std::unordered_set<const void*> seen;
    for (const Tensor& parameter : parameters) seen.insert(&parameter.state());
    for (const Tensor& parameter : added) {
      const auto& node = parameter.state().node;
      LOCKSTEP_REQUIRE(node != nullptr && node->is_leaf() && parameter.is_contiguous(),
                       "optimizer: {} is no parameter: it must be contiguous, made by no recorded "
                       "op, and marked with requires_grad_",
                       raw::describe(parameter));
      LOCKSTEP_REQUIRE(seen.insert(&parameter.state()).second,
                       "optimizer: the parameter {} is listed twice. Give each to one group, once",
                       raw::describe(parameter));
    }
    parameters.insert(parameters.end(), added.begin(), added.end());
    slots.resize(parameters.size(), {static_cast<int64_t>(groups.size())});
    rates.push_back(lr);
    groups.push_back(settings);
    send_settings();
  }

  void send_settings() {
    for (size_t i = 0; i < groups.size(); ++i)
      groups[i].lr = static_cast<float>(rates[i] * rate_factor);
    if (steps.defined()) upload_table(groups, steps.device(), group_table);
  }

  // Makes the state, or moves it to where the parameters now are. That waits for first use, since
  // a model is often wrapped, and so moved, after its optimizer is built.
  void settle() {
    LOCKSTEP_REQUIRE(!parameters.empty(), "optimizer: it was given no parameters");
    const Device device = parameters[0].device();
    const auto count = static_cast<int64_t>(parameters.size());
    if (!steps.defined() || steps.device() != device || steps.numel() != count) {
      const Tensor earlier = std::exchange(steps, zeros({count}, DType::i64, device));
      if (earlier.defined()) raw::copy(raw::slice(steps, 0, 0, earlier.numel()), earlier);
      send_settings();
    }
    for (size_t i = 0; i < parameters.size(); ++i) {
      raw::require_same_device("optimizer", parameters[0], parameters[i]);
      const auto settle_moment = [&](Tensor& moment, bool is_needed) {
        if (moment.defined() && moment.device() != device) moment = raw::to(moment, device);
        if (!moment.defined() && is_needed && parameters[i].requires_grad())
          moment = zeros_like(parameters[i]);
      };
      settle_moment(slots[i].first,
                    rule != UpdateRule::sgd || groups[slots[i].group].momentum != 0);
      settle_moment(slots[i].second, rule != UpdateRule::sgd);
    }
  }

  void refresh_segments() {
    bool changed = segments.size() != parameters.size();
    segments.resize(parameters.size());
    longest = 0;
    for (size_t i = 0; i < parameters.size(); ++i) {
      const lockstep::detail::Node& node = *parameters[i].state().node;
      const bool moves = node.has_grad && !node.frozen;
      const Segment segment{parameters[i].data<float>(),
                            moves ? node.grad.data<float>() : nullptr,
                            data_or_null(node.used),
                            data_or_null(slots[i].first),
                            data_or_null(slots[i].second),
                            parameters[i].numel(),
                            slots[i].group};
      changed |= std::exchange(segments[i], segment) != segment;
      longest = std::max(longest, segment.count);
      if (moves) raw::mark_written(parameters[i]);
    }
    if (changed) upload_table(segments, steps.device(), segment_table);
  }

  size_t checked(size_t group) const {
    LOCKSTEP_REQUIRE(group < groups.size(), "optimizer: there is no group {}, as it has {}", group,
                     groups.size());
    return group;
  }

  const UpdateRule rule;
  std::vector<Tensor> parameters;
  std::vector<Slot> slots;
  std::vector<double> rates;
  double rate_factor = 1;
  std::vector<GroupSettings> groups;
  std::vector<Segment> segments;
  int64_t longest = 0;
  Tensor steps, group_table, segment_table;  // On the device.
};

Optimizer::Optimizer(std::unique_ptr<State> state) : state_(std::move(state)) {}
Optimizer::~Optimizer() = default;

void Optimizer::zero_grad() {
  for (const Tensor& parameter : state_->parameters) parameter.zero_grad();
}

void Optimizer::step(const Tensor& gradient_scale) {
  const activity::PhaseScope phase(activity::Phase::optimizer);
  State& state = *state_;
  state.settle();
  if (gradient_scale.defined()) {
    raw::require_same_device("optimizer step", state.steps, gradient_scale);
    LOCKSTEP_REQUIRE(gradient_scale.numel() == 1,
                     "optimizer step: the gradient scale must be one number, but is {}",
                     raw::describe(gradient_scale));
  }
  state.refresh_segments();
  kernels::run(state.steps.device(), &kernels::Table::update,
               {state.rule, state.steps.numel(), state.longest,
                static_cast<const Segment*>(state.segment_table.raw_data()),
                static_cast<const GroupSettings*>(state.group_table.raw_data()),
                state.steps.data<int64_t>(), data_or_null(gradient_scale)});
}

const std::vector<Tensor>& Optimizer::parameters() const { return state_->parameters; }
size_t Optimizer::group_count() const { return state_->groups.size(); }
double Optimizer::lr(size_t group) const { return base_lr(group) * lr_factor(); }
double Optimizer::base_lr(size_t group) const { return state_->rates[state_->checked(group)]; }
double Optimizer::lr_factor() const { return state_->rate_factor; }

void Optimizer::set_lr(double lr) {
  for (size_t group = 0; group < group_count(); ++group) set_lr(lr, group);
}

void Optimizer::set_lr(double lr, size_t group) {
  not_negative("lr", lr);
  state_->rates[state_->checked(group)] = lr;
  state_->send_settings();
}

void Optimizer::set_lr_factor(double factor) {
  not_negative("the schedule's factor", factor);
  if (std::exchange(state_->rate_factor, factor) != factor) state_->send_settings();
}

NamedTensors Optimizer::state_dict() {
  state_->settle();
  NamedTensors tensors{{"steps", state_->steps}};
  const char* first_name = state_->rule == UpdateRule::sgd ? "momentum" : "exp_avg";
  for (size_t i = 0; i < state_->slots.size(); ++i) {
    const State::Slot& slot = state_->slots[i];
    if (slot.first.defined()) tensors.set(fmt::format("{}.{}", i, first_name), slot.first);
    if (slot.second.defined()) tensors.set(fmt::format("{}.exp_avg_sq", i), slot.second);
  }
  return tensors;
}

void Optimizer::load_state_dict(const NamedTensors& state) {
  const NamedTensors own = state_dict();
  for (const auto& [name, target] : own) {
    const Tensor* source = state.find(name);
    if (source != nullptr && source->shape() == target.shape() && source->dtype() == target.dtype())
      continue;
    fail<InputError>(
        "the saved optimizer state does not fit {}: \"{}\" should be {}, but is {}. Use the model "
        "and optimizer that saved it",
        describe(), name, raw::describe(target),
        source != nullptr ? raw::describe(*source) : "missing");
  }
  for (const auto& entry : state) {
    if (own.contains(entry.first)) continue;
    fail<InputError>(
        "the saved optimizer state holds \"{}\", which {} has no place for. Use the optimizer that "
        "saved it, and freeze the same parameters",
        entry.first, describe());
  }
  for (const auto& [name, target] : own) raw::copy(target, state[name]);
}

std::string Optimizer::describe() const {
  std::string text;
  for (size_t i = 0; i < group_count(); ++i) {
    const GroupSettings& group = state_->groups[i];
    if (i > 0) text += ", ";
    text += state_->rule == UpdateRule::sgd
                ? fmt::format("sgd(lr={}, momentum={}, dampening={}, weight_decay={}, nesterov={})",
                              state_->rates[i], group.momentum, group.dampening, group.weight_decay,
                              group.nesterov != 0)
                : fmt::format("{}(lr={}, betas=({}, {}), eps={}, weight_decay={})",
                              state_->rule == UpdateRule::adam ? "adam" : "adamw", state_->rates[i],
                              group.beta1, group.beta2, group.eps, group.weight_decay);
  }
  return text;
}

SGD::SGD(const std::vector<Tensor>& parameters, const SGDOptions& options)
    : Optimizer(std::make_unique<State>(UpdateRule::sgd)) {
  add_param_group(parameters, options);
}

void SGD::add_param_group(const std::vector<Tensor>& parameters, const SGDOptions& options) {
  state_->add_group(parameters, options.lr, sgd_settings(options));
}

Adam::Adam(const std::vector<Tensor>& parameters, const AdamOptions& options)
    : Optimizer(std::make_unique<State>(UpdateRule::adam)) {
  add_param_group(parameters, options);
}

void Adam::add_param_group(const std::vector<Tensor>& parameters, const AdamOptions& options) {
  state_->add_group(parameters, options.lr, adam_settings(options));
}

AdamW::AdamW(const std::vector<Tensor>& parameters, const AdamWOptions& options)
    : Optimizer(std::make_unique<State>(UpdateRule::adamw)) {
  add_param_group(parameters, options);
}

void AdamW::add_param_group(const std::vector<Tensor>& parameters, const AdamWOptions& options) {
  state_->add_group(parameters, options.lr, adam_settings(options));
}

}  // namespace lockstep::nn
