#include "lockstep/tensor/named_tensors.h"

#include "lockstep/kernels/detail/check.h"

namespace lockstep {
namespace {
constexpr size_t kScannedEntries = 16;
}

NamedTensors::NamedTensors(std::initializer_list<Entry> entries) {
  entries_.reserve(entries.size());
  for (const auto& [name, tensor] : entries) set(name, tensor);
}

void NamedTensors::set(std::string name, Tensor tensor) {
  if (const Tensor* existing = find(name)) {
    *const_cast<Tensor*>(existing) = std::move(tensor);
    return;
  }
  entries_.emplace_back(std::move(name), std::move(tensor));
  if (entries_.size() <= kScannedEntries) return;
  for (size_t i = positions_.size(); i < entries_.size(); ++i) positions_[entries_[i].first] = i;
}

const Tensor* NamedTensors::find(std::string_view name) const {
  if (!positions_.empty()) {
    const auto found = positions_.find(std::string(name));
    return found == positions_.end() ? nullptr : &entries_[found->second].second;
  }
  for (const Entry& entry : entries_) {
    if (entry.first == name) return &entry.second;
  }
  return nullptr;
}

const Tensor& NamedTensors::operator[](std::string_view name) const {
  if (const Tensor* found = find(name)) return *found;
  std::string known;
  for (size_t i = 0; i < std::min(size(), kScannedEntries); ++i) {
    known += (i > 0 ? ", " : "") + entries_[i].first;
  }
  fail<InputError>("there is no tensor named \"{}\" among these {}: {}{}", name, size(), known,
                   size() > kScannedEntries ? ", ..." : "");
}

}  // namespace lockstep
