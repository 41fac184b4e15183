#pragma once

#include <string>

#include "lockstep/tensor/named_tensors.h"

namespace lockstep::autograd {

// The graph that output.backward() would walk, in Graphviz's language: `dot -Tsvg` draws it. Boxes
// are ops and ellipses are leaves, each with its shape, and arrows follow the forward pass.
// `names`, such as a model's named_parameters(), labels the tensors that it holds. Call it before
// the backward pass, which frees the graph.
std::string to_graphviz(const Tensor& output, const NamedTensors& names = {});

}  // namespace lockstep::autograd
