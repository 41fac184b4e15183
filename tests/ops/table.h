#pragma once

#include <string>
#include <vector>

#include "lockstep/tensor/tensor.h"

namespace lockstep::test {

using Inputs = std::vector<Tensor>;

// The shapes on which a row runs, and what PyTorch makes of them, stand under the same name in
// tests/fixtures/make_ops.py.
struct OpRow {
  const char* name;
  Tensor (*function)(const Inputs&);
  bool is_smooth = true;    // Whether finite differences can check its gradient.
  bool keeps_bf16 = false;  // It runs with bf16 activations, and PyTorch's numbers are f32.
};

const std::vector<OpRow>& op_table();

}  // namespace lockstep::test
