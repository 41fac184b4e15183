#include "lockstep/dist/ddp.h"

#include "lockstep/dist/ddp/loss_weight.h"
#include "lockstep/dist/ddp/replicas.h"

namespace lockstep::dist {

Replica::Replica(nn::Module& model, const ProcessGroup& group) : model_(model), group_(group) {
  detail::replicate(model, group);
  weight_ = std::make_unique<detail::LossWeight>(model.named_parameters(), group);
}

Replica::~Replica() = default;

// The phase is the training thread's: passes under NoGrad may come from any.
Replica::ForwardPass::ForwardPass(Replica& replica) {
  if (is_grad_enabled()) phase_ = std::make_unique<activity::PhaseScope>(activity::Phase::forward);
  replica.weight_->note_forward();
}

Replica::ForwardPass::~ForwardPass() = default;

Tensor Replica::end_forward(Tensor output) {
  weight_->note_output(output);
  return output;
}

Tensor Replica::admit(const Tensor& input) {
  if (!input.defined()) return input;
  if (input.dim() > 0) weight_->note_rows(input.size(0));
  return input.to(group_.device());
}

nn::Batch Replica::admit(const nn::Batch& batch) {
  if (batch.rows > 0) weight_->note_rows(batch.rows);
  nn::Batch moved = batch;  // One that was made by hand may leave its rows to its tensors.
  for (const auto& [name, value] : batch) moved.set(name, admit(value));
  weight_->note_rows(0);
  return moved;
}

void Replica::backward(const Tensor& mean_loss, double weight) {
  weight_->backward(mean_loss, weight);
}

Replica::NoSync::NoSync(Replica& replica)
    : weight_(*replica.weight_), outer_(std::exchange(weight_.syncs, false)) {}

Replica::NoSync::~NoSync() { weight_.syncs = outer_; }

void Replica::join(const std::function<void()>& update) { weight_->join(update); }

void Replica::check_replicas() { detail::check_replicas(model_, group_); }

}  // namespace lockstep::dist
