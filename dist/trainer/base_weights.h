#pragma once

#include <map>
#include <string>

#include "lockstep/nn/module.h"
#include "lockstep/tensor/safetensors.h"

namespace lockstep::dist::detail {

// Frozen parameters that the program loads by itself at every start, so that a checkpoint needs
// only their checksum. By default there are none.
class BaseWeights {
 public:
  BaseWeights() = default;
  // Those that are frozen now.
  explicit BaseWeights(const nn::Module& model);

  // What a checkpoint must hold of `state`. That includes a base weight that has changed since.
  NamedTensors without(const NamedTensors& state) const;
  std::string identity() const;
  void describe(Metadata& checkpoint) const;

  // Throws InputError if the checkpoint left out other weights than these.
  void require_same(const Metadata& checkpoint) const;
  // `saved`, with the base weights that it lacks taken from `live`.
  NamedTensors completed(NamedTensors saved, const NamedTensors& live) const;

 private:
  bool holds(const std::string& name, const Tensor& value) const;

  std::map<std::string, uint32_t> checksums_;
};

}  // namespace lockstep::dist::detail
