#include <cmath>

#include "lockstep/autograd/autograd.h"
#include "lockstep/tensor/detail/raw.h"
#include "lockstep/tensor/random.h"

namespace lockstep::autograd {

void gradcheck(const std::function<Tensor(const std::vector<Tensor>&)>& function,
               const std::vector<Tensor>& inputs, const GradcheckOptions& options) {
  // New leaves on the same memory, so that the caller's gradients stay as they are.
  std::vector<Tensor> leaves;
  for (const Tensor& input : inputs) {
    leaves.push_back(input.defined() ? input.detach().requires_grad_(input.requires_grad())
                                     : input);
  }
  // Random weights make one number of the output. Equal ones would hide, say, a wrong softmax.
  const Tensor output = function(leaves);
  Generator generator;
  const std::vector<float> weights = randn(output.shape(), generator).to_vector();
  output.backward(tensor(weights, output.shape()).to(output.device()));

  const NoGrad no_grad;
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (!leaves[i].defined() || !leaves[i].requires_grad()) continue;
    const Tensor leaf = leaves[i];
    const std::vector<float> claimed =
        (leaf.grad().defined() ? leaf.grad() : zeros_like(leaf)).to_vector();
    std::vector<float> values = leaf.to_vector();
    const auto value_at = [&](size_t element, double shift) {
      const float original = values[element];
      values[element] = static_cast<float>(original + shift);
      leaves[i] = tensor(values, leaf.shape()).to(leaf.device());
      values[element] = original;
      const std::vector<float> result = function(leaves).to_vector();
      double sum = 0;
      for (size_t j = 0; j < result.size(); ++j) sum += double{weights[j]} * result[j];
      return sum;
    };
    for (size_t j = 0; j < values.size(); ++j) {
      const double measured =
          (value_at(j, options.step) - value_at(j, -options.step)) / (2 * options.step);
      LOCKSTEP_REQUIRE(
          std::abs(claimed[j] - measured) <= options.tolerance * (1 + std::abs(measured)),
          "gradcheck: element {} of input {} ({}) has the gradient {:.6g}, but finite "
          "differences give {:.6g}",
          j, i, raw::describe(leaf), claimed[j], measured);
    }
    leaves[i] = leaf;
  }
}

}  // namespace lockstep::autograd
