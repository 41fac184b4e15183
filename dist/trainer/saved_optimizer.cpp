#include "lockstep/dist/trainer/saved_optimizer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>
#include <sstream>
#include <unordered_map>

#include "lockstep/dist/ddp/replicas.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/wire/gather.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep::dist::detail {
namespace {

using Names = std::vector<std::string>;

class NameFinder {
 public:
  explicit NameFinder(const NamedTensors& parameters) {
    for (const auto& [name, value] : parameters) names_[&value.state()] = name;
  }
  Names of(const std::vector<Tensor>& tensors) const {
    Names names;
    for (const Tensor& value : tensors) names.push_back(names_.at(&value.state()));
    return names;
  }
  // Empty for an empty group, which is not saved.
  std::string of(const nn::ParamGroup& group) const {
    const Names names = of(group.parameters);
    return names.empty() ? "" : *std::min_element(names.begin(), names.end());
  }

 private:
  std::unordered_map<const void*, std::string> names_;
};

// Of "3.exp_avg". Nothing for state that belongs to no parameter.
std::optional<int64_t> position_in(const std::string& key) {
  const size_t dot = key.find('.');
  return dot == key.npos ? std::nullopt : parse_integer(key.substr(0, dot));
}

// Views of the same memory, without the rates.
NamedTensors state_by_name(const NamedTensors& state, const Names& names) {
  NamedTensors named;
  for (int64_t i = 0; i < std::ssize(names); ++i)
    named.set(names[i] + ".step", raw::view(state["steps"], {}, {}, i));
  for (const auto& [key, value] : state) {
    if (key == "steps" || key == "rates") continue;
    const int64_t position = position_in(key).value_or(-1);
    const bool is_known = position >= 0 && position < std::ssize(names);
    named.set(is_known ? names[position] + key.substr(key.find('.')) : key, value);
  }
  return named;
}

std::string rule_of(const nn::ParamGroup& group) {
  return fmt::format("{}({})", group.rule, group.settings);
}

std::istringstream numbers_in(const std::string& text) {
  std::istringstream stream(text);
  stream.imbue(std::locale::classic());
  return stream;
}

double read_rate(std::istringstream& text) {
  double rate = 0;
  if (text >> rate && rate >= 0 && std::isfinite(static_cast<float>(rate))) return rate;
  fail<InputError>("it is damaged: '{}' lacks a rate that the optimizer needs",
                   printable(text.str()));
}

// Of "fc.weight.exp_avg". Empty for state that belongs to no parameter.
std::string parameter_in(const std::string& key) {
  const size_t dot = key.rfind('.');
  return dot == key.npos ? "" : key.substr(0, dot);
}

std::vector<int64_t> positions_with_state(const NamedTensors& saved, const Names& names) {
  std::set<std::string> owners;
  for (const auto& entry : saved) {
    if (!entry.first.ends_with(".step")) owners.insert(parameter_in(entry.first));
  }
  std::vector<int64_t> positions;
  for (int64_t i = 0; i < std::ssize(names); ++i) {
    if (owners.contains(names[i])) positions.push_back(i);
  }
  return positions;
}

bool has_taken_no_step(const NamedTensors& state, const std::string& parameter) {
  const Tensor* step = state.find(parameter + ".step");
  return step != nullptr && step->numel() == 1 && step->item<int64_t>() == 0;
}

}  // namespace

std::string tensor_differences(const NamedTensors& saved, const NamedTensors& live,
                               std::string_view prefix) {
  std::string lines;
  const auto add = [&](const std::string& name, const Tensor* was, const Tensor* is) {
    if (was != nullptr && is != nullptr && raw::describe(*was) == raw::describe(*is)) return;
    lines += fmt::format("\n  {}{} was {}, and is now {}", prefix, printable(name),
                         was != nullptr ? raw::describe(*was) : "absent",
                         is != nullptr ? raw::describe(*is) : "absent");
  };
  for (const auto& [name, value] : saved) add(name, &value, live.find(name));
  for (const auto& [name, value] : live) {
    if (!saved.contains(name)) add(name, nullptr, &value);
  }
  return lines;
}

SavedOptimizer SavedOptimizer::of(nn::Optimizer& optimizer, const NamedTensors& parameters) {
  const NameFinder name(parameters);
  SavedOptimizer saved{
      state_by_name(optimizer.state_with_room_for({}), name.of(optimizer.parameters())), {}};
  for (size_t i = 0; i < optimizer.group_count(); ++i) {
    const nn::ParamGroup& group = optimizer.param_group(i);
    saved.groups[name.of(group)] =
        fmt::format("{} {} {}", group.base_lr, group.lr_factor, rule_of(group));
  }
  saved.groups.erase("");
  return saved;
}

SavedOptimizer SavedOptimizer::of_version_1(const NamedTensors& tensors, const Metadata& metadata,
                                            const nn::Optimizer& optimizer,
                                            const NamedTensors& parameters) {
  const NameFinder name(parameters);
  const Names names = name.of(optimizer.parameters());
  if (tensors["steps"].shape() != Shape{std::ssize(names)}) {
    fail<InputError>(
        "its optimizer had {} parameters, and this one has {}. If the run added groups, add them "
        "again between building the Trainer and resume()",
        tensors["steps"].numel(), names.size());
  }
  SavedOptimizer saved{state_by_name(tensors, names), {}};
  const bool has_rates = metadata.contains("rates");
  std::istringstream rates = numbers_in(has_rates ? metadata.at("rates") : "");
  const double factor = has_rates ? read_rate(rates) : optimizer.lr_factor();
  for (size_t i = 0; i < optimizer.group_count(); ++i) {
    const nn::ParamGroup& group = optimizer.param_group(i);
    saved.groups[name.of(group)] = fmt::format(
        "{} {} {}", has_rates ? read_rate(rates) : group.base_lr, factor, rule_of(group));
  }
  saved.groups.erase("");
  return saved;
}

void SavedOptimizer::load_into(nn::Optimizer& optimizer, const NamedTensors& parameters) const {
  const NameFinder name(parameters);
  const Names names = name.of(optimizer.parameters());
  const NamedTensors state = optimizer.state_with_room_for(positions_with_state(tensors, names));
  auto unmatched = groups;
  std::string differences;

  for (size_t i = 0; i < optimizer.group_count(); ++i) {
    const nn::ParamGroup& group = optimizer.param_group(i);
    const auto entry = unmatched.extract(name.of(group));
    if (!entry && group.parameters.empty()) continue;
    std::string rule = "absent";
    if (entry) {
      std::istringstream text = numbers_in(entry.mapped());
      for (const size_t at : {2 * i, 2 * i + 1})
        state["rates"].data<int64_t>()[at] = std::bit_cast<int64_t>(read_rate(text));
      std::getline(text >> std::ws, rule, '\0');
    }
    if (rule != rule_of(group)) {
      differences += fmt::format("\n  the group with '{}' was {}, and is now {}", name.of(group),
                                 printable(rule, 1000), rule_of(group));
    }
  }
  if (!unmatched.empty()) {
    fail<InputError>("its optimizer had a group with '{}', and this one has none.{}{}",
                     printable(unmatched.begin()->first), differences, kAddBeforeResume);
  }

  NamedTensors targets;
  const NamedTensors live = state_by_name(state, names);
  for (const auto& [key, value] : live) {
    const std::string owner = parameter_in(key);
    // It was frozen until the save, and has been thawed since.
    const bool is_fresh = !tensors.contains(key) && has_taken_no_step(tensors, owner) &&
                          has_taken_no_step(live, owner);
    if (!is_fresh) targets.set(key, value);
  }
  differences += tensor_differences(tensors, targets, "optimizer.");
  if (!differences.empty()) fail<InputError>("its optimizer was another:{}", differences);

  for (const auto& [key, value] : tensors) raw::copy(targets[key], value);
  optimizer.load_state_dict(state);
}

void broadcast_optimizer(nn::Optimizer& optimizer, const ProcessGroup& group) {
  if (group.world_size() == 1) return;
  std::vector<int64_t> positions;
  for (const auto& entry : optimizer.state_dict()) {
    if (const auto position = position_in(entry.first)) positions.push_back(*position);
  }
  const NamedTensors state = optimizer.state_with_room_for(gather_values(group, positions).front());
  broadcast_state(state, group);
  optimizer.load_state_dict(state);
}

}  // namespace lockstep::dist::detail
