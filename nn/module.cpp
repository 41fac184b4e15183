#include "lockstep/nn/module.h"

#include <unordered_set>

#include "lockstep/autograd/detail/node.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep::nn {
namespace {

// One line of an error, naming the first few items.
std::string listed(const char* heading, const std::vector<std::string>& items) {
  constexpr size_t kShown = 12;
  std::string line;
  for (size_t i = 0; i < std::min(items.size(), kShown); ++i) {
    line += (i == 0 ? fmt::format("\n  {}: ", heading) : "; ") + items[i];
  }
  return items.size() > kShown ? fmt::format("{}; and {} more", line, items.size() - kShown) : line;
}

// PyTorch's DistributedDataParallel puts "module." before every name.
NamedTensors without_wrapper_prefix(const NamedTensors& state, const NamedTensors& own) {
  constexpr std::string_view kPrefix = "module.";
  NamedTensors result;
  for (const auto& [name, tensor] : state) {
    const bool is_wrapped = name.starts_with(kPrefix) && !own.contains(name) &&
                            !state.contains(name.substr(kPrefix.size()));
    result.set(is_wrapped ? name.substr(kPrefix.size()) : name, tensor);
  }
  return result;
}

}  // namespace

void Module::require_new_name(const std::string& name) const {
  const bool is_taken = parameters_.contains(name) || buffers_.contains(name) ||
                        std::any_of(children_.begin(), children_.end(),
                                    [&](const auto& child) { return child->name_ == name; });
  LOCKSTEP_REQUIRE(
      !name.empty() && !is_taken,
      "a module's children, parameters and buffers each need a name of their own, but \"{}\" is {}",
      name, name.empty() ? "empty" : "taken");
}

void Module::adopt(std::string name, std::unique_ptr<Module> child) {
  require_new_name(name);
  child->parent_ = this;
  child->name_ = std::move(name);
  children_.push_back(std::move(child));
}

Tensor Module::add_parameter(std::string name, Tensor value) {
  require_new_name(name);
  const lockstep::detail::Node* node = value.state().node.get();
  if (node == nullptr || !node->is_leaf()) {
    value = node == nullptr ? raw::contiguous(value) : raw::clone(value);
    value.requires_grad_();
  }
  parameters_.set(std::move(name), value);
  return value;
}

Tensor Module::add_buffer(std::string name, Tensor value) {
  require_new_name(name);
  LOCKSTEP_REQUIRE(!value.requires_grad(),
                   "the buffer \"{}\" requires a gradient. Detach it, or make it a parameter",
                   name);
  value = raw::contiguous(value);
  buffers_.set(std::move(name), value);
  return value;
}

void Module::collect(int kinds, const std::string& prefix, NamedTensors& found) const {
  for (const int kind : {kParameters, kBuffers}) {
    if ((kinds & kind) == 0) continue;
    for (const auto& [name, tensor] : kind == kParameters ? parameters_ : buffers_) {
      LOCKSTEP_REQUIRE(!found.contains(prefix + name),
                       "two of the model's tensors have the name \"{}\", once the names of their "
                       "modules are put in front. Rename one",
                       prefix + name);
      found.set(prefix + name, tensor);
    }
  }
  for (const auto& child : children_) child->collect(kinds, prefix + child->name_ + ".", found);
}

NamedTensors Module::distinct(int kinds) const {
  NamedTensors all, result;
  collect(kinds, "", all);
  std::unordered_set<const void*> seen;
  for (const auto& [name, tensor] : all) {
    if (seen.insert(&tensor.state()).second) result.set(name, tensor);
  }
  return result;
}

NamedTensors Module::named_parameters() const { return distinct(kParameters); }
NamedTensors Module::named_buffers() const { return distinct(kBuffers); }

std::vector<Module*> Module::modules() {
  std::vector<Module*> found{this};
  for (size_t i = 0; i < found.size(); ++i) {
    for (const auto& child : found[i]->children_) found.push_back(child.get());
  }
  return found;
}

NamedTensors Module::state_dict() const { return distinct(kParameters | kBuffers); }

std::vector<Tensor> Module::parameters() const {
  std::vector<Tensor> result;
  for (const auto& entry : named_parameters()) result.push_back(entry.second);
  return result;
}

void Module::load_state_dict(const NamedTensors& given, bool strict) {
  NamedTensors own;  // Under every name, as a tied tensor may have been saved under any.
  collect(kParameters | kBuffers, "", own);
  const NamedTensors state = without_wrapper_prefix(given, own);
  std::vector<std::string> missing, extra, misshapen;
  std::unordered_set<const void*> supplied;
  for (const auto& [name, source] : state) {
    const Tensor* target = own.find(name);
    if (target == nullptr) {
      if (strict) extra.push_back(name);
      continue;
    }
    supplied.insert(&target->state());
    if (source.shape() != target->shape() ||
        is_floating(source.dtype()) != is_floating(target->dtype())) {
      misshapen.push_back(
          fmt::format("{} is {}, not {}", name, raw::describe(source), raw::describe(*target)));
    }
  }
  for (const auto& [name, target] : state_dict()) {
    if (strict && !supplied.contains(&target.state())) missing.push_back(name);
  }
  if (!missing.empty() || !extra.empty() || !misshapen.empty()) {
    fail<InputError>(
        "the weights do not fit the model:{}{}{}\nCheck that they are for this model, at this "
        "size.",
        listed("missing", missing), listed("not in the model", extra),
        listed("misshapen", misshapen));
  }
  for (const auto& [name, source] : state) {
    if (const Tensor* target = own.find(name)) raw::copy(*target, source);
  }
}

void Module::to(Device device) {
  for (const auto& [name, tensor] : state_dict()) {
    if (tensor.device() == device) continue;
    lockstep::detail::Node* node = tensor.state().node.get();
    LOCKSTEP_REQUIRE(node == nullptr || node->listener == nullptr,
                     "\"{}\" cannot move to {} while DistributedDataParallel wraps its model. Move "
                     "a copy of its state_dict",
                     name, to_string(device));
    raw::rebind(tensor, raw::to(tensor, device));
    if (node == nullptr) continue;
    node->device = device;
    node->grad = node->has_grad ? raw::to(node->grad, device) : Tensor();
  }
}

void Module::zero_grad() {
  for (const auto& entry : parameters_) entry.second.zero_grad();
  for (const auto& child : children_) child->zero_grad();
}

void Module::train(bool training) {
  training_ = training;
  for (const auto& child : children_) child->train(training);
}

std::string Module::path() const {
  return parent_ == nullptr || parent_->parent_ == nullptr ? name_ : parent_->path() + "." + name_;
}

Tensor Sequential::operator()(const Tensor& x) {
  Tensor value = x;
  for (Layer* layer : layers_) value = (*layer)(value);
  return value;
}

}  // namespace lockstep::nn
