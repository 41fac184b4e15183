#pragma once

#include <functional>
#include <optional>
#include <type_traits>
#include <vector>

#include "lockstep/autograd/autograd.h"
#include "lockstep/nn/module.h"

namespace lockstep::nn {

namespace detail {
// Runs `first` now, and `again` when the backward pass reaches one of its ops.
void run_forgetting(const std::function<void()>& first, std::function<void()> again,
                    const std::vector<Tensor>& inputs);
}  // namespace detail

// Gradient checkpointing. Returns function(inputs...), but keeps nothing that it computed for the
// backward pass, which calls it once more. The gradients have the same bits as without it:
//
//   for (Block* block : blocks) x = nn::recompute(*block, x);
//
// The second call sees the same Autocast and the same random numbers. The inputs are copied, and so
// is the function unless it is a module. What it captures by reference must last until backward.
template <class Function, class... Inputs>
auto recompute(Function&& function, const Inputs&... inputs) {
  using Plain = std::remove_cvref_t<Function>;
  if (!is_grad_enabled()) return function(inputs...);
  std::vector<Tensor> tensors;
  [[maybe_unused]] const auto note = [&]<class Input>(const Input& input) {
    if constexpr (std::is_same_v<Input, Tensor>) tensors.push_back(input);
  };
  (note(inputs), ...);

  std::conditional_t<std::is_base_of_v<Module, Plain>,
                     std::reference_wrapper<std::remove_reference_t<Function>>,
                     std::decay_t<Function>>
      kept = function;
  std::optional<std::decay_t<decltype(function(inputs...))>> result;
  detail::run_forgetting([&] { result.emplace(function(inputs...)); },
                         [kept, inputs...]() mutable { kept(inputs...); }, tensors);
  return std::move(*result);
}

// True during the second call. Code that counts, or updates a buffer, must then leave that out.
bool is_recomputing();

}  // namespace lockstep::nn
