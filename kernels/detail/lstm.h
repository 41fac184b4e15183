#pragma once

#include "lockstep/kernels/detail/elementwise.h"

namespace lockstep::kernels {

// The arithmetic of an LSTM's cell, for both back ends. The gates are in PyTorch's order.
template <class T>
struct LstmGates {
  T input, forget, candidate, output;

  // Activates the gates and advances the cell. Returns the hidden state.
  LOCKSTEP_INLINE T forward(T& cell) {
    input = op::Sigmoid::value(input, 0);
    forget = op::Sigmoid::value(forget, 0);
    candidate = tanh_of(candidate);
    output = op::Sigmoid::value(output, 0);
    cell = forget * cell + input * candidate;
    return output * tanh_of(cell);
  }

  // Replaces each activation by the gradient of its input. Returns the gradient of `old_cell`.
  LOCKSTEP_INLINE T backward(T old_cell, T cell, T dhidden, T dcell) {
    const T squashed = tanh_of(cell);
    dcell = dcell + op::Tanh::gradient(dhidden * output, squashed, 0);
    const T dold_cell = dcell * forget, dcandidate = dcell * input;
    input = op::Sigmoid::gradient(dcell * candidate, input, 0);
    forget = op::Sigmoid::gradient(dcell * old_cell, forget, 0);
    candidate = op::Tanh::gradient(dcandidate, candidate, 0);
    output = op::Sigmoid::gradient(dhidden * squashed, output, 0);
    return dold_cell;
  }
};

}  // namespace lockstep::kernels
