#pragma once

#include <functional>
#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>

#include "lockstep/dist/process_group.h"
#include "lockstep/nn/data/loader.h"
#include "lockstep/nn/module.h"

namespace lockstep::activity {
class PhaseScope;
}

namespace lockstep::dist {

namespace detail {
class LossWeight;
class Replicated;
}  // namespace detail

// The part of DistributedDataParallel that does not depend on the model's type.
class Replica {
 public:
  Replica(const Replica&) = delete;
  Replica& operator=(const Replica&) = delete;

  // `mean_loss` is a mean over `weight` things, such as rows or valid tokens. The gradient comes
  // out as that of the mean over all such things on all ranks. With weight 0 the loss is not looked
  // at, and may be undefined; the rank still takes part in the reduction.
  void backward(const Tensor& mean_loss, double weight);

  // While one lives, backward(loss, weight) only accumulates. The first call after it reduces all.
  class [[nodiscard]] NoSync {
   public:
    explicit NoSync(Replica& replica);
    ~NoSync();
    NoSync(const NoSync&) = delete;
    NoSync& operator=(const NoSync&) = delete;

   private:
    detail::LossWeight& weight_;
    bool outer_;
  };
  NoSync no_sync() { return NoSync(*this); }

  // For ranks that run out of data at different times. Each calls this when its own has run out,
  // and then follows the others' steps with weight 0 until all have called it. `update` is what
  // the loop does after backward: ddp.join([&] { optimizer.step(); }).
  void join(const std::function<void()>& update);

  // Collective, between steps. Shares what was added to the model since it was wrapped.
  void refresh();
  // Collective. Throws on every rank, naming the tensor and the rank, unless all ranks' parameters
  // have the same bits.
  void check_replicas();

 protected:
  Replica(nn::Module& model, const ProcessGroup& group, const NamedTensors& extra_parameters = {});
  ~Replica();

  // Arguments of a forward pass: tensors and batches move to the device, and tell their rows.
  Tensor admit(const Tensor& input);
  nn::Batch admit(const nn::Batch& batch);
  Tensor end_forward(Tensor output);

  // Lives as long as a forward pass.
  class ForwardPass {
   public:
    explicit ForwardPass(Replica& replica);
    ~ForwardPass();

   private:
    std::unique_ptr<activity::PhaseScope> phase_;
  };

 private:
  std::unique_ptr<detail::Replicated> shared_;
  std::unique_ptr<detail::LossWeight> weight_;
};

// Keeps one model the same on all ranks. Wrapping is collective: it checks that the ranks built the
// same model, moves it to the group's device and gives all ranks the values of rank 0. After that,
// each backward pass leaves on every rank the gradient of the whole global batch:
//
//   dist::DistributedDataParallel ddp(model, group);
//   optimizer.zero_grad();
//   mse_loss(ddp(inputs), labels).backward();  // Counts for as many rows as `inputs` has.
//   optimizer.step();
//
// A forward pass never communicates. The model must outlive the wrapper.
template <class Model>
class DistributedDataParallel : public Replica {
 public:
  // `extra_parameters` are trained with the model, but are no part of it.
  DistributedDataParallel(Model& model, const ProcessGroup& group,
                          const NamedTensors& extra_parameters = {})
      : Replica(model, group, extra_parameters), module(model) {}

  template <class... Args>
  auto operator()(Args&&... args) {
    const ForwardPass under_way(*this);
    // Braces make the arguments arrive in order: the first tensor tells the rows.
    std::tuple<decltype(pass(std::forward<Args>(args)))...> passed{
        pass(std::forward<Args>(args))...};
    const auto forward = [&] { return std::apply(module, std::move(passed)); };
    if constexpr (std::is_same_v<decltype(forward()), Tensor>) {
      return end_forward(forward());
    } else {
      return forward();
    }
  }

  Model& module;

 private:
  template <class Arg>
  decltype(auto) pass(Arg&& arg) {
    using Plain = std::remove_cvref_t<Arg>;
    if constexpr (std::is_same_v<Plain, Tensor> || std::is_same_v<Plain, nn::Batch>) {
      return admit(arg);
    } else {
      return std::forward<Arg>(arg);
    }
  }
};

}  // namespace lockstep::dist
