#include "lockstep/autograd/ops.h"
#include "lockstep/nn/optim.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep::nn {

Tensor grad_norm(const std::vector<Tensor>& parameters) {
  const Tensor total =
      zeros({}, DType::f32, parameters.empty() ? Device::cpu : parameters[0].device());
  for (const Tensor& parameter : parameters) {
    const Tensor gradient = parameter.grad();
    if (!gradient.defined() || gradient.numel() == 0) continue;
    raw::require_same_device("grad_norm", parameters[0], gradient);
    kernels::run(total.device(), &kernels::Table::sum_squares, gradient.numel(),
                 gradient.data<float>(), {total.data<float>(), true});
  }
  return sqrt(total);
}

Tensor clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm) {
  if (!(max_norm >= 0))
    fail<InputError>("clip_grad_norm_: max_norm must be 0 or more, but is {}", max_norm);
  Tensor norm = grad_norm(parameters);
  const Tensor factor = minimum(max_norm / (norm + 1e-6), 1);
  for (const Tensor& parameter : parameters) {
    if (parameter.grad().defined()) parameter.grad().mul_(factor);
  }
  return norm;
}

}  // namespace lockstep::nn
