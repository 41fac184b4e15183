#include "lockstep/dist/ddp.h"

#include "lockstep/dist/ddp/reducer.h"
#include "lockstep/dist/ddp/replicas.h"

namespace lockstep::dist {

Replica::Replica(nn::Module& model, const ProcessGroup& group) : model_(model), group_(group) {
  detail::replicate(model, group);
  reducer_ = std::make_unique<detail::Reducer>(model, group);
}

Replica::~Replica() = default;

// The phase is the training thread's: passes under NoGrad may come from any.
Replica::ForwardPass::ForwardPass(Replica& replica) {
  if (is_grad_enabled()) phase_ = std::make_unique<activity::PhaseScope>(activity::Phase::forward);
  replica.reducer_->note_forward();
}

Replica::ForwardPass::~ForwardPass() = default;

Tensor Replica::end_forward(Tensor output) {
  reducer_->note_output(output);
  return output;
}

Tensor Replica::admit(const Tensor& input) {
  if (!input.defined()) return input;
  if (input.dim() > 0) reducer_->note_rows(input.size(0));
  return input.to(group_.device());
}

nn::Batch Replica::admit(const nn::Batch& batch) {
  if (batch.rows > 0) reducer_->note_rows(batch.rows);
  nn::Batch moved = batch;  // One that was made by hand may leave its rows to its tensors.
  for (const auto& [name, value] : batch) moved.set(name, admit(value));
  reducer_->note_rows(0);
  return moved;
}

void Replica::backward(const Tensor& mean_loss, double weight) {
  reducer_->backward(mean_loss, weight);
}

Replica::NoSync::NoSync(Replica& replica)
    : reducer_(*replica.reducer_), outer_(std::exchange(reducer_.syncs, false)) {}

Replica::NoSync::~NoSync() { reducer_.syncs = outer_; }

// A rank that has joined says so with its vote in each reduction.
void Replica::join(const std::function<void()>& update) {
  LOCKSTEP_REQUIRE(reducer_->syncs, "ddp.join must be called outside ddp.no_sync()");
  while (true) {
    reducer_->set_vote(1);
    reducer_->follow();
    reducer_->set_vote(0);
    const Tensor summary = reducer_->total().summary();
    const bool all_joined =
        summary[detail::GradientBuffer::kVotes].item<int>() == group_.world_size();
    // Micro-batches that were left unreduced still count.
    if (!all_joined || summary[detail::GradientBuffer::kWeight].item() > 0) update();
    if (all_joined) break;
  }
  reducer_->forget_gradients();
}

void Replica::check_replicas() { detail::check_replicas(model_, group_); }

}  // namespace lockstep::dist
