#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "lockstep/tensor/tensor.h"

namespace lockstep {

// Tensors by name, in the order in which they were added: a state dict, a batch, a file's contents.
class NamedTensors {
 public:
  using Entry = std::pair<std::string, Tensor>;

  NamedTensors() = default;
  NamedTensors(std::initializer_list<Entry> entries);

  // Adds the tensor, or replaces the one of that name.
  void set(std::string name, Tensor tensor);
  bool contains(std::string_view name) const { return find(name) != nullptr; }
  // Null if there is none of that name.
  const Tensor* find(std::string_view name) const;
  // Throws, listing the names, if there is none of that name.
  const Tensor& operator[](std::string_view name) const;

  size_t size() const { return entries_.size(); }
  bool empty() const { return entries_.empty(); }
  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

 private:
  std::vector<Entry> entries_;
  std::unordered_map<std::string, size_t> positions_;  // Empty while a scan is faster.
};

}  // namespace lockstep
