#include "lockstep/dist/trainer/step_graph.h"

#include "lockstep/autograd/fast/rounded_weights.h"

namespace lockstep::dist::detail {
namespace {

void describe_form(std::span<const nn::Batch> share, std::vector<int64_t>& form) {
  form.clear();
  for (const nn::Batch& batch : share) {
    form.insert(form.end(), {batch.rows, batch.first_row, batch.global_rows});
    for (const auto& [name, value] : batch) {
      form.insert(form.end(), name.begin(), name.end());
      form.insert(form.end(), {-1, static_cast<int64_t>(value.dtype()), value.dim()});
      form.insert(form.end(), value.shape().begin(), value.shape().end());
    }
  }
}

}  // namespace

StepGraph::StepGraph(TrainingStep& step, const Replicated& shared, const nn::Optimizer& optimizer,
                     const ProcessGroup& group)
    : step_(step),
      modules_(shared.model.modules()),
      optimizer_(optimizer),
      group_(group),
      plan_(zeros({}, DType::i32)) {
  for (const auto& entry : shared.parameters()) parameters_.push_back(entry.second);
  if (!optimizer.is_capturable()) {
    fail<InputError>("a CUDA graph cannot record the optimizer {}, whose step waits for the GPU",
                     optimizer.describe());
  }
  const GroupInfo& info = group.info();
  if (info.device != Device::cuda) {
    fail<InputError>("a CUDA graph needs a GPU, but this run is on the CPU: {}",
                     info.device_reason);
  }
  if (group.world_size() > 1 && info.backend != Backend::nccl) {
    fail<InputError>("a CUDA graph needs the nccl back end, but this run uses {}: {}",
                     to_string(info.backend), info.backend_reason);
  }
}

void StepGraph::run(std::span<const nn::Batch> share) {
  forget_if_model_changed();
  describe_form(share, form_);
  const Plan plan = agree_on(graph_ && form_ == recorded_form_ ? Plan::replay
                             : form_ == last_form_             ? Plan::record
                                                               : Plan::eager);
  last_form_ = form_;
  if (plan == Plan::eager) {
    std::vector<nn::Batch> moved;
    for (const nn::Batch& batch : share) moved.push_back(batch.to(Device::cuda));
    return step_.run(moved);
  }
  if (plan == Plan::record) record(share);
  replay(share);
}

// A collective on the host, so a replayed step too has a sequence number and a signature, and
// throws if the job has failed.
StepGraph::Plan StepGraph::agree_on(Plan own) const {
  if (group_.world_size() == 1) return own;
  int32_t& plan = *plan_.data<int32_t>();
  plan = static_cast<int32_t>(own);
  group_.all_reduce(plan_, ReduceOp::min);
  return static_cast<Plan>(plan);
}

// Freezing a parameter moves the gradients, a new group moves the optimizer's tables, and a
// module's mode changes the work.
void StepGraph::forget_if_model_changed() {
  std::vector<size_t> state{optimizer_.group_count()};
  for (const nn::Module* module : modules_) state.push_back(module->is_training());
  for (const Tensor& parameter : parameters_) state.push_back(parameter.requires_grad());
  if (state == model_state_) return;
  model_state_ = std::move(state);
  graph_.reset();
  memory_.reset();
  last_form_.clear();
}

void StepGraph::record(std::span<const nn::Batch> share) {
  graph_.reset();
  memory_.reset();
  inputs_.clear();
  for (const nn::Batch& batch : share) {
    nn::Batch& input = inputs_.emplace_back(batch);
    for (const auto& [name, value] : batch) {
      input.set(name, empty(value.shape(), value.dtype(), Device::cuda));
    }
  }
  // Beside the model's, the step may read the weights of another, such as a teacher.
  std::vector<Tensor> weights = parameters_;
  fast::rounded_log = &weights;
  const std::shared_ptr<void> log_ends(nullptr, [](void*) { fast::rounded_log = nullptr; });
  memory_.emplace(
      [this] { graph_ = kernels::gpu_runtime().capture([this] { step_.run(inputs_); }); });
  recorded_form_ = form_;
  weights_.clear();
  for (const Tensor& weight : weights) weights_.push_back({weight, fast::has_current_copy(weight)});
}

void StepGraph::replay(std::span<const nn::Batch> share) {
  for (size_t i = 0; i < share.size(); ++i) {
    for (const auto& [name, value] : share[i]) raw::copy(inputs_[i][name], value);
  }
  // The graph reads the weights' bf16 copies, and the program may have written to the weights.
  for (const Weight& weight : weights_) {
    if (fast::rounded_data(weight.value) != nullptr) fast::rounded(weight.value);
  }
  graph_->launch();
  for (const auto& [value, keeps_copy] : weights_)
    (keeps_copy ? fast::mark_written_with_copy : raw::mark_written)(value);
}

}  // namespace lockstep::dist::detail
