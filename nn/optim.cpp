// A fused optimizer keeps a table with one segment per parameter, and a step hands that table to
// one kernel. The table is sent to the device only when it has changed.
#include "lockstep/nn/optim.h"

#include <algorithm>

#include "lockstep/autograd/detail/node.h"
#include "lockstep/autograd/fast/rounded_weights.h"
#include "lockstep/kernels/detail/activity.h"
#include "lockstep/nn/detail/settings.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep::nn {
namespace {

using detail::not_negative;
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

// Null if the parameter's state has no such moment.
float* moment(const std::optional<NamedTensors>& state, ptrdiff_t which) {
  return state && which < std::ssize(*state) ? state->begin()[which].second.data<float>() : nullptr;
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

GroupSettings adam_settings(const AdamOptions& options) {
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

struct FusedOptimizer::State {
  explicit State(UpdateRule chosen) : rule(chosen) {}

  const UpdateRule rule;
  std::vector<GroupSettings> groups;
  std::vector<Segment> segments;
  int64_t longest = 0;
  Tensor group_table, segment_table;  // On the device.
};

FusedOptimizer::FusedOptimizer(std::unique_ptr<State> state) : state_(std::move(state)) {}
FusedOptimizer::~FusedOptimizer() = default;

void FusedOptimizer::add_sgd_group(const std::vector<Tensor>& parameters,
                                   const SGDOptions& options) {
  const GroupSettings group = sgd_settings(options);
  add_group({parameters, options.lr, "sgd",
             fmt::format("momentum={}, dampening={}, weight_decay={}, nesterov={}", group.momentum,
                         group.dampening, group.weight_decay, options.nesterov)});
  state_->groups.push_back(group);
  rates_changed();
}

void FusedOptimizer::add_adam_group(const std::vector<Tensor>& parameters,
                                    const AdamOptions& options) {
  const GroupSettings group = adam_settings(options);
  add_group({parameters, options.lr, state_->rule == UpdateRule::adam ? "adam" : "adamw",
             fmt::format("betas=({}, {}), eps={}, weight_decay={}", group.beta1, group.beta2,
                         group.eps, group.weight_decay)});
  state_->groups.push_back(group);
  rates_changed();
}

NamedTensors FusedOptimizer::initial_state(const Tensor& parameter, size_t group) const {
  if (state_->rule != UpdateRule::sgd)
    return {{"exp_avg", zeros_like(parameter)}, {"exp_avg_sq", zeros_like(parameter)}};
  if (state_->groups[group].momentum == 0) return {};
  return {{"momentum", zeros_like(parameter)}};
}

void FusedOptimizer::rates_changed() {
  std::vector<GroupSettings>& groups = state_->groups;
  for (size_t i = 0; i < groups.size(); ++i) groups[i].lr = static_cast<float>(lr(i));
  if (steps_.defined()) upload_table(groups, steps_.device(), state_->group_table);
}

void FusedOptimizer::refresh_segments() {
  std::vector<Segment>& segments = state_->segments;
  bool changed = segments.size() != slots_.size();
  segments.resize(slots_.size());
  state_->longest = 0;
  for (size_t i = 0; i < slots_.size(); ++i) {
    const auto& [parameter, group, state] = slots_[i];
    const lockstep::detail::Node& node = *parameter.state().node;
    const bool moves = node.has_grad && !node.frozen;
    const Segment segment{parameter.data<float>(),
                          moves ? node.grad.data<float>() : nullptr,
                          data_or_null(node.used),
                          moment(state, 0),
                          moment(state, 1),
                          parameter.numel(),
                          static_cast<int64_t>(group),
                          node.rounded ? fast::rounded_data(parameter) : nullptr};
    changed |= std::exchange(segments[i], segment) != segment;
    state_->longest = std::max(state_->longest, segment.count);
    if (moves) (node.rounded ? fast::mark_written_with_copy : raw::mark_written)(parameter);
  }
  if (changed) upload_table(segments, steps_.device(), state_->segment_table);
}

void FusedOptimizer::step(const Tensor& gradient_scale) {
  const activity::PhaseScope phase(activity::Phase::optimizer);
  settle(gradient_scale);
  refresh_segments();
  const State& state = *state_;
  kernels::run(steps_.device(), &kernels::Table::update,
               {state.rule, steps_.numel(), state.longest,
                static_cast<const Segment*>(state.segment_table.raw_data()),
                static_cast<const GroupSettings*>(state.group_table.raw_data()),
                steps_.data<int64_t>(), data_or_null(gradient_scale)});
}

SGD::SGD(const std::vector<Tensor>& parameters, const SGDOptions& options)
    : FusedOptimizer(std::make_unique<State>(UpdateRule::sgd)) {
  add_param_group(parameters, options);
}

void SGD::add_param_group(const std::vector<Tensor>& parameters, const SGDOptions& options) {
  add_sgd_group(parameters, options);
}

Adam::Adam(const std::vector<Tensor>& parameters, const AdamOptions& options)
    : FusedOptimizer(std::make_unique<State>(UpdateRule::adam)) {
  add_param_group(parameters, options);
}

void Adam::add_param_group(const std::vector<Tensor>& parameters, const AdamOptions& options) {
  add_adam_group(parameters, options);
}

AdamW::AdamW(const std::vector<Tensor>& parameters, const AdamWOptions& options)
    : FusedOptimizer(std::make_unique<State>(UpdateRule::adamw)) {
  add_param_group(parameters, options);
}

void AdamW::add_param_group(const std::vector<Tensor>& parameters, const AdamWOptions& options) {
  add_adam_group(parameters, {options.lr, options.betas, options.eps, options.weight_decay});
}

}  // namespace lockstep::nn
