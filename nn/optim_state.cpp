// What all optimizers have: groups of parameters, their rates, and state that can be saved.
#include <bit>
#include <cstdlib>
#include <unordered_set>

#include "lockstep/autograd/detail/node.h"
#include "lockstep/kernels/log.h"
#include "lockstep/nn/detail/settings.h"
#include "lockstep/nn/optim.h"
#include "lockstep/tensor/detail/raw.h"
#include "lockstep/tensor/detail/storage.h"

namespace lockstep::nn {
namespace {

void require_listed_once(const std::vector<Tensor>& parameters) {
  std::unordered_set<const void*> seen;
  for (const Tensor& parameter : parameters) {
    LOCKSTEP_REQUIRE(seen.insert(&parameter.state()).second,
                     "optimizer: the parameter {} is listed twice. Give each to one group, once",
                     raw::describe(parameter));
  }
}

// A checkpoint tells a parameter's name from its state's by the last dot.
void require_state_name(const std::string& name, bool is_taken) {
  LOCKSTEP_REQUIRE(!name.empty() && name.find('.') == name.npos && !is_taken,
                   "optimizer: state needs a name of its own, with no dot, and \"{}\" is not one",
                   name);
}

// True if it gave the notice.
bool notice_unshared(const Tensor& parameter, size_t position) {
  const lockstep::detail::Node& node = *parameter.state().node;
  if (!node.has_grad || !node.grad.state().storage->is_one_ranks) return false;
  log_notice(fmt::format(
      "the optimizer's parameter {}, {}, is no part of the wrapped model, so each rank updates it "
      "from its own rows, and they drift apart. Give it to the wrapper in extra_parameters, or add "
      "it to the model and call refresh()",
      position, raw::describe(parameter)));
  return true;
}

}  // namespace

Optimizer::Optimizer() = default;
Optimizer::~Optimizer() = default;
Optimizer::Optimizer(const std::vector<Tensor>& parameters) { add_group({parameters}); }

Optimizer::Optimizer(const std::vector<Optimizer*>& parts) {
  for (const Optimizer* part : parts)
    parts_.insert(parts_.end(), part->parts_.begin(), part->parts_.end());
  parameters();
}

void Optimizer::add_group(ParamGroup group) {
  detail::not_negative("lr", group.base_lr);
  std::vector<Tensor> all = parameters();
  for (const Tensor& parameter : group.parameters) {
    const auto& node = parameter.state().node;
    LOCKSTEP_REQUIRE(node != nullptr && node->is_leaf() && parameter.is_contiguous(),
                     "optimizer: {} is no parameter: it must be contiguous, made by no recorded "
                     "op, and marked with requires_grad_",
                     raw::describe(parameter));
    all.push_back(parameter);
  }
  require_listed_once(all);
  listed_ = std::move(all);
  for (const Tensor& parameter : group.parameters) slots_.push_back({parameter, groups_.size()});
  if (!groups_.empty()) group.lr_factor = groups_[0].lr_factor;
  first_rates_.push_back(group.base_lr);
  groups_.push_back(std::move(group));
}

// A part may have gained a group since the last call.
const std::vector<Tensor>& Optimizer::parameters() const {
  size_t count = 0;
  for (const Optimizer* part : parts_) count += part->slots_.size();
  if (count == listed_.size()) return listed_;
  std::vector<Tensor> all;
  for (const Optimizer* part : parts_) {
    for (const Slot& slot : part->slots_) all.push_back(slot.parameter);
  }
  require_listed_once(all);
  return listed_ = std::move(all);
}

void Optimizer::zero_grad() {
  for (const Tensor& parameter : parameters()) parameter.zero_grad();
}

// ---- Groups and rates

size_t Optimizer::group_count() const {
  size_t count = 0;
  for (const Optimizer* part : parts_) count += part->groups_.size();
  return count;
}

std::pair<Optimizer*, size_t> Optimizer::owner_of(size_t group) const {
  size_t left = group;
  for (Optimizer* part : parts_) {
    if (left < part->groups_.size()) return {part, left};
    left -= part->groups_.size();
  }
  fail("optimizer: there is no group {}, as it has {}", group, group_count());
}

const ParamGroup& Optimizer::param_group(size_t group) const {
  const auto [owner, index] = owner_of(group);
  return owner->groups_[index];
}

double Optimizer::lr(size_t group) const { return base_lr(group) * param_group(group).lr_factor; }

void Optimizer::set_lr(double lr) {
  for (size_t group = 0; group < group_count(); ++group) set_lr(lr, group);
}

void Optimizer::set_lr(double lr, size_t group) {
  detail::not_negative("lr", lr);
  const auto [owner, index] = owner_of(group);
  owner->groups_[index].base_lr = lr;
  owner->rates_changed();
}

void Optimizer::set_lr_factor(double factor) {
  detail::not_negative("the schedule's factor", factor);
  for (Optimizer* part : parts_) {
    bool changed = false;
    for (ParamGroup& group : part->groups_)
      changed |= std::exchange(group.lr_factor, factor) != factor;
    if (changed) part->rates_changed();
  }
}

bool Optimizer::has_first_rates() const {
  for (size_t i = 0; i < group_count(); ++i) {
    const auto [owner, index] = owner_of(i);
    if (base_lr(i) != owner->first_rates_[index] || param_group(i).lr_factor != 1) return false;
  }
  return true;
}

std::string Optimizer::describe() const {
  std::string text;
  for (size_t i = 0; i < group_count(); ++i) {
    const ParamGroup& group = param_group(i);
    text += fmt::format("{}{}(lr={}{}{})", i > 0 ? ", " : "", group.rule, group.base_lr,
                        group.settings.empty() ? "" : ", ", group.settings);
  }
  return text;
}

// ---- State

NamedTensors Optimizer::initial_state(const Tensor&, size_t) const { return {}; }

Tensor Optimizer::add_state(const std::string& name, Tensor value) {
  require_state_name(name, name == "steps" || name == "rates" || added_state_.contains(name));
  added_state_.set(name, value);
  return value;
}

void Optimizer::settle(const Tensor& gradient_scale) {
  LOCKSTEP_REQUIRE(!slots_.empty(), "optimizer: it was given no parameters");
  const Device device = slots_[0].parameter.device();
  if (!steps_.defined() || steps_.device() != device || steps_.numel() != std::ssize(slots_)) {
    const Tensor earlier = std::exchange(steps_, zeros({std::ssize(slots_)}, DType::i64, device));
    if (earlier.defined()) raw::copy(raw::slice(steps_, 0, 0, earlier.numel()), earlier);
    for (Slot& slot : slots_) {
      if (!slot.state) continue;
      for (const auto& [name, value] : *slot.state) raw::rebind(value, raw::to(value, device));
    }
    rates_changed();
  }
  for (size_t i = 0; i < slots_.size(); ++i) {
    auto& [parameter, group, state] = slots_[i];
    raw::require_same_device("optimizer", slots_[0].parameter, parameter);
    has_noticed_ = has_noticed_ || notice_unshared(parameter, i);
    if (state || !parameter.requires_grad()) continue;
    const NoGrad no_grad;
    NamedTensors made = initial_state(parameter, group);
    for (const auto& entry : made) require_state_name(entry.first, entry.first == "step");
    state = std::move(made);
  }
  if (!gradient_scale.defined()) return;
  raw::require_same_device("optimizer step", steps_, gradient_scale);
  LOCKSTEP_REQUIRE(gradient_scale.numel() == 1,
                   "optimizer step: the gradient scale must be one number, but is {}",
                   raw::describe(gradient_scale));
}

// A frozen parameter has no state, but the run may have trained it earlier or be about to thaw it.
NamedTensors Optimizer::state_with_room_for(const std::vector<int64_t>& positions) {
  const std::unordered_set<int64_t> wanted(positions.begin(), positions.end());
  const NoGrad no_grad;
  const Tensor all_steps = empty({std::ssize(parameters())}, DType::i64);
  NamedTensors tensors{{"steps", all_steps}};
  std::vector<int64_t> rates;
  int64_t position = 0;
  for (size_t index = 0; index < parts_.size(); ++index) {
    Optimizer& part = *parts_[index];
    for (const auto& [name, value] : part.added_state_)
      tensors.set(index == 0 ? name : fmt::format("{}/{}", index, name), value);
    if (part.groups_.empty()) continue;
    part.settle();
    raw::copy(raw::slice(all_steps, 0, position, position + part.steps_.numel()), part.steps_);
    for (Slot& slot : part.slots_) {
      if (!slot.state && wanted.contains(position))
        slot.state = part.initial_state(slot.parameter, slot.group);
      for (const auto& [name, value] : slot.state.value_or(NamedTensors()))
        tensors.set(fmt::format("{}.{}", position, name), value);
      ++position;
    }
    for (const ParamGroup& group : part.groups_) {
      for (const double rate : {group.base_lr, group.lr_factor})
        rates.push_back(std::bit_cast<int64_t>(rate));
    }
  }
  tensors.set("rates", tensor(rates, {std::ssize(rates) / 2, 2}));
  return tensors;
}

// A program may look each of these names up in a file, and older files have no rates.
NamedTensors Optimizer::state_dict() {
  NamedTensors tensors;
  for (const auto& [name, value] : state_with_room_for({})) {
    if (name != "rates" || !has_first_rates()) tensors.set(name, value);
  }
  if (parts_.size() == 1 && steps_.defined()) tensors.set("steps", steps_);
  return tensors;
}

void Optimizer::require_fit(const NamedTensors& state, const NamedTensors& own) const {
  for (const auto& [name, target] : own) {
    const Tensor* source = state.find(name);
    if (source == nullptr ? name == "rates"
                          : source->shape() == target.shape() && source->dtype() == target.dtype())
      continue;
    fail<InputError>(
        "the saved optimizer state does not fit {}: \"{}\" should be {}, but is {}. Use the model "
        "and optimizer that saved it, with every group that it had by then",
        describe(), name, raw::describe(target),
        source != nullptr ? raw::describe(*source) : "missing");
  }
  for (const auto& entry : state) {
    if (own.contains(entry.first)) continue;
    fail<InputError>(
        "the saved optimizer state holds \"{}\", which {} has no place for. Use the optimizer that "
        "saved it",
        entry.first, describe());
  }
}

void Optimizer::load_state_dict(const NamedTensors& state) {
  std::vector<int64_t> positions;
  for (const auto& entry : state) {
    if (entry.first.find('.') != std::string::npos)
      positions.push_back(std::strtoll(entry.first.c_str(), nullptr, 10));
  }
  const NamedTensors own = state_with_room_for(positions);
  require_fit(state, own);
  std::vector<double> rates;
  if (const Tensor* saved = state.find("rates")) {
    for (const int64_t bits : saved->to_vector<int64_t>()) {
      rates.push_back(std::bit_cast<double>(bits));
      detail::not_negative("a saved rate", rates.back());
    }
  }

  for (const auto& [name, source] : state) raw::copy(own[name], source);
  int64_t position = 0;
  auto rate = rates.begin();
  for (Optimizer* part : parts_) {
    if (part->groups_.empty()) continue;
    const int64_t first = std::exchange(position, position + part->steps_.numel());
    raw::copy(part->steps_, raw::slice(state["steps"], 0, first, position));
    if (rates.empty()) continue;
    for (ParamGroup& group : part->groups_) {
      group.base_lr = *rate++;
      group.lr_factor = *rate++;
    }
    part->rates_changed();
  }
}

}  // namespace lockstep::nn
