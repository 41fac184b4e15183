#include "lockstep/dist/ddp/gathers.h"

#include <utility>

namespace lockstep::dist::detail {

Gathers& Gathers::of_this_thread() {
  thread_local Gathers gathers;
  return gathers;
}

void Gathers::add(const Tensor& gathered) {
  std::erase_if(alive_, [](const auto& node) { return node.expired(); });
  recent_.push_back(gathered);
  alive_.push_back(gathered.state().node);
}

// A loss of weight 0 is left out and not seeded with 0, since it may be NaN.
Tensor Gathers::root_for(const Tensor& loss, double weight) {
  if (recent_.empty()) return weight > 0 ? loss : Tensor();
  unseeded_ = weight > 0 ? static_cast<float>(weight) : 1;
  std::vector<Tensor> inputs = std::exchange(recent_, {});
  std::vector<std::pair<Shape, Device>> forms;
  for (const Tensor& gathered : inputs) forms.emplace_back(gathered.shape(), gathered.device());
  inputs.push_back(weight > 0 ? loss : Tensor());
  return autograd::record("gathers", zeros_like(weight > 0 ? loss : empty({})), inputs,
                          [forms](const Tensor& seed, autograd::Gradients& dx) {
                            int input = 0;
                            for (const auto& [shape, device] : forms)
                              dx.add(input++, zeros(shape, DType::f32, device));
                            dx.add(input, seed);
                          });
}

void Gathers::begin_pass(float unseeded) {
  unseeded_ = unseeded;
  to_come_ = 0;
  for (const auto& gather : alive_) {
    if (const auto node = gather.lock()) to_come_ += node->pending_uses > 0;
  }
}

// Without a wrapper, nothing else would let go of the gathers.
void Gathers::note_backward() {
  recent_.clear();
  if (to_come_ > 0) --to_come_;
}

void Gathers::end_pass() {
  recent_.clear();
  to_come_ = 0;
  unseeded_ = 1;
}

}  // namespace lockstep::dist::detail
