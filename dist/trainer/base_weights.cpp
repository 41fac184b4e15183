#include "lockstep/dist/trainer/base_weights.h"

#include <fmt/format.h>

#include "lockstep/dist/ddp/replicas.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {
namespace {

constexpr char kBaseWeightsKey[] = "frozen_weights";

}  // namespace

BaseWeights::BaseWeights(const nn::Module& model) {
  for (const auto& [name, value] : model.named_parameters()) {
    if (!value.requires_grad()) checksums_[name] = checksum(value);
  }
}

bool BaseWeights::holds(const std::string& name, const Tensor& value) const {
  const auto found = checksums_.find(name);
  return found != checksums_.end() && found->second == checksum(value);
}

std::string BaseWeights::identity() const {
  if (checksums_.empty()) return "none";
  std::string list;
  for (const auto& [name, sum] : checksums_) list += fmt::format("{}={:08x}\n", name, sum);
  return fmt::format("{} tensors with checksum {:08x}", checksums_.size(),
                     checksum(from_blob(list.data(), {std::ssize(list)}, DType::u8)));
}

NamedTensors BaseWeights::without(const NamedTensors& state) const {
  NamedTensors rest;
  for (const auto& [name, value] : state) {
    if (!holds(name, value)) rest.set(name, value);
  }
  return rest;
}

void BaseWeights::describe(Metadata& checkpoint) const {
  if (!checksums_.empty()) checkpoint[kBaseWeightsKey] = identity();
}

void BaseWeights::require_same(const Metadata& checkpoint) const {
  const auto saved = checkpoint.find(kBaseWeightsKey);
  if (saved == checkpoint.end() || saved->second == identity()) return;
  fail<InputError>(
      "it was trained on other frozen weights, which it does not hold: they were {}, and are now "
      "{}. Start from the same base model, or start a new run",
      printable(saved->second), identity());
}

NamedTensors BaseWeights::completed(NamedTensors saved, const NamedTensors& live) const {
  for (const auto& [name, value] : live) {
    if (!saved.contains(name) && holds(name, value)) saved.set(name, value.detach());
  }
  return saved;
}

}  // namespace lockstep::dist::detail
