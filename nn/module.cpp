#include "lockstep/nn/module.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "lockstep/autograd/detail/node.h"
#include "lockstep/kernels/log.h"
#include "lockstep/tensor/detail/raw.h"
#include "lockstep/tensor/detail/storage.h"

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

// One past the last byte that the tensor reaches.
const std::byte* end_of_elements(const Tensor& tensor) {
  int64_t last = 0;
  for (int dim = 0; dim < tensor.dim(); ++dim)
    last += (tensor.shape()[dim] - 1) * tensor.strides()[dim];
  return tensor.state().data + (tensor.numel() > 0 ? (last + 1) * size_of(tensor.dtype()) : 0);
}

}  // namespace

void Module::claim_name(const std::string& name) {
  const bool is_taken = parameters_.contains(name) || buffers_.contains(name) ||
                        std::any_of(children_.begin(), children_.end(),
                                    [&](const auto& child) { return child->name_ == name; });
  LOCKSTEP_REQUIRE(
      !name.empty() && !is_taken,
      "a module's children, parameters and buffers each need a name of their own, but \"{}\" is {}",
      name, name.empty() ? "empty" : "taken");
  for (Module* module = this; module != nullptr; module = module->parent_) ++module->revision_;
}

void Module::adopt(std::string name, std::unique_ptr<Module> child) {
  claim_name(name);
  child->parent_ = this;
  child->name_ = std::move(name);
  children_.push_back(std::move(child));
}

Tensor Module::add_parameter(std::string name, Tensor value) {
  claim_name(name);
  const lockstep::detail::Node* node = value.state().node.get();
  if (node == nullptr || !node->is_leaf()) {
    const Tensor given = value;
    value = node == nullptr ? raw::contiguous(given) : raw::clone(given);
    value.requires_grad_();
    if (!value.is_same(given))
      sources_.push_back(
          {value, given.state().storage, given.state().data, end_of_elements(given)});
  }
  parameters_.set(std::move(name), value);
  return value;
}

Tensor Module::add_buffer(std::string name, Tensor value) {
  claim_name(name);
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
  if ((kinds & kParameters) != 0) require_no_views(result);
  return result;
}

void Module::collect_sources(std::vector<Source>& found) const {
  for (const Source& source : sources_) {
    if (!source.storage.expired()) found.push_back(source);
  }
  for (const auto& child : children_) child->collect_sources(found);
}

// A view would be untied in silence: by its copy into contiguous memory, or by a move to the GPU.
void Module::require_no_views(const NamedTensors& tensors) const {
  std::map<const std::byte*, const NamedTensors::Entry*> by_end;
  const auto require_apart = [&](const std::string& name, const std::byte* begin,
                                 const std::byte* end) {
    const auto next = by_end.upper_bound(begin);
    if (begin == end || next == by_end.end() || next->second->second.state().data >= end) return;
    fail(
        "the parameter \"{}\" is a view of the parameter \"{}\", and would not stay tied to it. "
        "To tie them, register only \"{}\" and take the view in the forward pass. To start from "
        "its "
        "values, register a clone",
        name, next->second->first, next->second->first);
  };
  for (const NamedTensors::Entry& entry : tensors) {
    const auto& [name, tensor] = entry;
    if (tensor.state().node == nullptr || tensor.numel() == 0) continue;
    require_apart(name, tensor.state().data, end_of_elements(tensor));
    by_end[end_of_elements(tensor)] = &entry;
  }
  std::vector<Source> sources;
  collect_sources(sources);
  for (const Source& source : sources) {
    if (const auto own = by_end.find(end_of_elements(source.parameter)); own != by_end.end())
      require_apart(own->second->first, source.begin, source.end);
  }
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

LoadResult Module::load_state_dict(const NamedTensors& given, bool strict) {
  NamedTensors own;  // Under every name, as a tied tensor may have been saved under any.
  collect(kParameters | kBuffers, "", own);
  LoadResult left_out;
  NamedTensors fitting;
  std::vector<std::string> shapes;
  std::unordered_set<const void*> supplied;
  for (const auto& [name, source] : without_wrapper_prefix(given, own)) {
    const Tensor* target = own.find(name);
    if (target == nullptr) {
      left_out.unexpected_keys.push_back(name);
      continue;
    }
    supplied.insert(&target->state());
    if (source.shape() == target->shape() &&
        is_floating(source.dtype()) == is_floating(target->dtype())) {
      fitting.set(name, source);
      continue;
    }
    left_out.misshapen_keys.push_back(name);
    shapes.push_back(
        fmt::format("{} is {}, not {}", name, raw::describe(source), raw::describe(*target)));
  }
  for (const auto& [name, target] : state_dict()) {
    if (!supplied.contains(&target.state())) left_out.missing_keys.push_back(name);
  }
  const std::string faults = listed("missing", left_out.missing_keys) +
                             listed("not in the model", left_out.unexpected_keys) +
                             listed("misshapen", shapes);
  if (strict && !faults.empty()) {
    fail<InputError>(
        "the weights do not fit the model:{}\nCheck that they are for this model, at this size.",
        faults);
  }
  if (fitting.empty() && !faults.empty()) {
    log_notice(fmt::format("load_state_dict loaded none of the {} tensors that it was given:{}",
                           given.size(), faults));
  } else if (!shapes.empty()) {
    log_notice("load_state_dict left some tensors as they were:" + listed("misshapen", shapes));
  }
  for (const auto& [name, source] : fitting) raw::copy(own[name], source);
  return left_out;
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
