#include "lockstep/dist/ddp.h"

#include "lockstep/dist/ddp/loss_weight.h"
#include "lockstep/dist/ddp/replicas.h"
#include "lockstep/dist/ddp/replicated.h"

namespace lockstep::dist {

Replica::Replica(nn::Module& model, const ProcessGroup& group, const NamedTensors& extra_parameters)
    : shared_(std::make_unique<detail::Replicated>(model, extra_parameters, group)),
      weight_(std::make_unique<detail::LossWeight>(*shared_, group)) {}

Replica::~Replica() = default;

// The phase is the training thread's: passes under NoGrad may come from any.
Replica::ForwardPass::ForwardPass(Replica& replica) {
  if (!is_grad_enabled()) return;
  phase_ = std::make_unique<activity::PhaseScope>(activity::Phase::forward);
  replica.shared_->notice_growth();
  replica.weight_->note_forward();
}

Replica::ForwardPass::~ForwardPass() = default;

Tensor Replica::end_forward(Tensor output) {
  weight_->note_output(output);
  return output;
}

Tensor Replica::admit(const Tensor& input) {
  if (!input.defined()) return input;
  if (input.dim() > 0) weight_->note_rows(input.size(0), input.numel());
  return input.to(shared_->group.device());
}

nn::Batch Replica::admit(const nn::Batch& batch) {
  if (batch.rows > 0) weight_->note_rows(batch.rows);
  nn::Batch moved = batch;  // One that was made by hand may leave its rows to its tensors.
  for (const auto& [name, value] : batch) moved.set(name, admit(value));
  weight_->note_rows(0);
  return moved;
}

void Replica::backward(const Tensor& mean_loss, double weight) {
  shared_->notice_growth();
  weight_->backward(mean_loss, weight);
}

Replica::NoSync::NoSync(Replica& replica)
    : weight_(*replica.weight_), outer_(std::exchange(weight_.syncs, false)) {}

Replica::NoSync::~NoSync() { weight_.syncs = outer_; }

void Replica::join(const std::function<void()>& update) { weight_->join(update); }

void Replica::refresh() {
  shared_->refresh();
  weight_->follow(*shared_);
}

void Replica::check_replicas() { detail::check_replicas(shared_->parameters(), shared_->group); }

}  // namespace lockstep::dist
