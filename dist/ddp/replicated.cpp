#include "lockstep/dist/ddp/replicated.h"

#include <algorithm>
#include <unordered_set>

#include "lockstep/autograd/detail/node.h"
#include "lockstep/dist/ddp/replicas.h"
#include "lockstep/dist/wire/gather.h"
#include "lockstep/kernels/log.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep::dist::detail {

Replicated::Replicated(nn::Module& shared, const NamedTensors& extra_parameters,
                       const ProcessGroup& ranks, const NamedTensors& extra_buffers)
    : model(shared), group(ranks) {
  for (const auto& [name, value] : extra_parameters) {
    const auto& node = value.state().node;
    LOCKSTEP_REQUIRE(node != nullptr && node->is_leaf() && value.is_contiguous(),
                     "the extra parameter '{}' must be contiguous, made by no recorded op, and "
                     "marked with requires_grad_",
                     name);
    extras.add_parameter(name, value);
  }
  for (const auto& [name, value] : extra_buffers) extras.add_buffer(name, value);
  refresh();
}

NamedTensors Replicated::parameters() const {
  NamedTensors all = model.named_parameters();
  for (const auto& extra : extras.named_parameters()) {
    const bool is_new = std::none_of(all.begin(), all.end(), [&](const auto& entry) {
      return entry.first == extra.first || entry.second.is_same(extra.second);
    });
    LOCKSTEP_REQUIRE(
        is_new,
        "the model already has the extra parameter '{}', or its name. Leave it out, or "
        "rename it",
        extra.first);
    all.set(extra.first, extra.second);
  }
  return all;
}

NamedTensors Replicated::added() const {
  std::unordered_set<const void*> known;
  for (const Tensor& value : known_) known.insert(&value.state());
  NamedTensors found;
  for (const NamedTensors& tensors :
       {parameters(), model.named_buffers(), extras.named_buffers()}) {
    for (const auto& [name, value] : tensors) {
      if (!known.contains(&value.state())) found.set(name, value);
    }
  }
  return found;
}

void Replicated::refresh() {
  const NamedTensors fresh = added();
  for (const auto& [name, value] : fresh) {
    const auto* node = lockstep::detail::node_of(value);
    LOCKSTEP_REQUIRE(node == nullptr || !node->used.defined(),
                     "'{}' already belongs to a DistributedDataParallel or a Trainer. A Trainer "
                     "takes the plain model, and only one of them may hold it at a time.",
                     name);
  }
  require_same_model(parameters(), model.named_buffers(), group);
  model.to(group.device());
  extras.to(group.device());
  broadcast_state(unless_frozen_alike(fresh, group), group);
  adopt();
}

void Replicated::adopt() {
  model.to(group.device());
  extras.to(group.device());
  for (const auto& entry : added()) known_.push_back(entry.second);
  revision_ = noticed_revision_ = model.revision();
}

void Replicated::notice_growth() {
  if (model.revision() == noticed_revision_ || group.world_size() == 1 || group.rank() != 0) return;
  noticed_revision_ = model.revision();
  const NamedTensors fresh = added();
  if (fresh.empty()) return;
  log_notice(fmt::format(
      "'{}'{} joined the model after it was wrapped, so the ranks share neither values nor "
      "gradients there, and will drift apart. Call ddp.refresh() on every rank after adding",
      fresh.begin()->first, fresh.size() > 1 ? fmt::format(" and {} more", fresh.size() - 1) : ""));
}

NamedTensors unless_frozen_alike(const NamedTensors& state, const ProcessGroup& group) {
  if (group.world_size() == 1) return state;
  std::vector<int64_t> sums;  // -1 unless it is frozen.
  for (const auto& [name, value] : state) {
    const auto& node = value.state().node;
    sums.push_back(node != nullptr && node->frozen ? int64_t{checksum(value)} : -1);
  }
  if (std::count(sums.begin(), sums.end(), -1) == std::ssize(sums)) return state;
  for (const std::vector<int64_t>& theirs : gather_values(group, sums)) {
    for (size_t i = 0; i < sums.size(); ++i) {
      if (i >= theirs.size() || theirs[i] != sums[i]) sums[i] = -1;
    }
  }
  NamedTensors rest;
  auto sum = sums.begin();
  for (const auto& [name, value] : state) {
    if (*sum++ == -1) rest.set(name, value);
  }
  return rest;
}

}  // namespace lockstep::dist::detail
