#pragma once

#include "lockstep/dist/process_group.h"
#include "lockstep/nn/module.h"

namespace lockstep::dist::detail {

// The tensors that all ranks keep alike: a model's, and extra ones from outside it.
class Replicated {
 public:
  // Collective. Checks that all ranks built the same, moves it to the device, and broadcasts rank
  // 0's values.
  Replicated(nn::Module& shared, const NamedTensors& extra_parameters, const ProcessGroup& ranks,
             const NamedTensors& extra_buffers = {});
  // Collective. The same for what was added to the model since.
  void refresh();
  // Takes what was added as shared, where the ranks are made alike in another way.
  void adopt();
  bool has_grown() const { return model.revision() != revision_; }
  // Names, once, what was added and is not shared.
  void notice_growth();

  NamedTensors parameters() const;

  nn::Module& model;
  nn::Module extras;
  const ProcessGroup group;

 private:
  NamedTensors added() const;

  std::vector<Tensor> known_;
  uint64_t revision_ = 0, noticed_revision_ = 0;
};

// Collective. `state` without the frozen parameters that all ranks already have alike, which is
// what remains to be broadcast.
NamedTensors unless_frozen_alike(const NamedTensors& state, const ProcessGroup& group);

}  // namespace lockstep::dist::detail
