#pragma once

#include <optional>

#include "lockstep/dist/ddp/replicated.h"
#include "lockstep/dist/trainer/step.h"
#include "lockstep/kernels/detail/gpu_runtime.h"
#include "lockstep/tensor/detail/allocator.h"

namespace lockstep::dist::detail {

// Runs steps by replaying a CUDA graph, which costs the host one launch. The second of two steps
// of the same form in a row is recorded, the first having made all lasting state. A step of another
// form on any rank, such as an epoch's short last batch, runs eagerly on all.
class StepGraph {
 public:
  // Throws InputError if steps cannot be recorded in this group.
  StepGraph(TrainingStep& step, const Replicated& shared, const nn::Optimizer& optimizer,
            const ProcessGroup& group);

  // Collective. The batches may be on the CPU.
  void run(std::span<const nn::Batch> share);

 private:
  // In this order, the least of the ranks' plans suits them all.
  enum class Plan : int32_t { eager, record, replay };
  struct Weight {
    Tensor value;
    bool keeps_copy;  // The graph leaves its bf16 copy current.
  };
  // All that a recording freezes about the batches: names, dtypes, shapes and rows.
  using Form = std::vector<int64_t>;

  Plan agree_on(Plan own) const;
  void forget_if_model_changed();
  void record(std::span<const nn::Batch> share);
  void replay(std::span<const nn::Batch> share);

  TrainingStep& step_;
  const std::vector<nn::Module*> modules_;
  const nn::Optimizer& optimizer_;
  const ProcessGroup group_;
  std::vector<Tensor> parameters_;
  const Tensor plan_;

  std::vector<size_t> model_state_;
  Form form_, last_form_, recorded_form_;
  std::vector<Weight> weights_;
  std::vector<nn::Batch> inputs_;  // Where the graph reads its batches.
  std::optional<lockstep::detail::Reservation> memory_;
  std::unique_ptr<kernels::GpuGraph> graph_;
};

}  // namespace lockstep::dist::detail
