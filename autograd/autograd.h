#pragma once

#include <functional>
#include <span>

#include "lockstep/tensor/tensor.h"

namespace lockstep {

// While one lives, this thread records no graph.
class NoGrad {
 public:
  [[nodiscard]] NoGrad();
  ~NoGrad();
  NoGrad(const NoGrad&) = delete;
  NoGrad& operator=(const NoGrad&) = delete;

 private:
  bool outer_;
};

bool is_grad_enabled();

// What it takes to define an op:
//
//   Tensor cube(const Tensor& x) {
//     const Tensor plain = x.detach();
//     return autograd::record("cube", plain * plain * plain, {x},
//                             [x = autograd::Saved(x)](const Tensor& dy, autograd::Gradients& dx) {
//                               dx.add(0, 3 * *x * *x * dy);
//                             });
//   }
namespace autograd {

// A tensor kept for the backward pass. Reading it throws if it was written in place meanwhile.
class Saved {
 public:
  explicit Saved(const Tensor& tensor);  // It may be undefined.
  const Tensor& operator*() const;
  const Tensor* operator->() const { return &**this; }

 private:
  Tensor tensor_;
  uint32_t version_ = 0;
};

// Where an op's backward function puts the gradients of its inputs, which go by position.
class Gradients {
 public:
  bool wanted(int input) const;
  // Ignored if it is not wanted. It has the input's shape, or one that the input broadcasts to.
  void add(int input, Tensor gradient);

  // Contiguous memory for a kernel to write the gradient into, with no copy afterwards. The kernel
  // adds to it if `accumulate`, and else overwrites all of it. Null if it is not wanted.
  struct Target {
    float* data = nullptr;
    bool accumulate = false;
  };
  Target target(int input);

  // For the library's own layers.
  explicit Gradients(detail::Node& node) : node_(node) {}

 private:
  detail::Node& node_;
};

// `dy` is the gradient of the output. It may be a strided view, and must not be written to.
using Backward = std::function<void(const Tensor& dy, Gradients& dx)>;

// Whether an op on these inputs would be recorded. Undefined inputs are allowed.
bool is_recorded(std::span<const Tensor> inputs);

// Enters `output`, a new f32 tensor or view, into the graph as computed from `inputs`, and returns
// it. `name` must outlive the graph, as a literal does.
Tensor record(const char* name, Tensor output, std::span<const Tensor> inputs, Backward backward);
inline Tensor record(const char* name, Tensor output, std::initializer_list<Tensor> inputs,
                     Backward backward) {
  return record(name, std::move(output), std::span(inputs.begin(), inputs.size()),
                std::move(backward));
}

struct GradcheckOptions {
  double step = 1e-2;  // Large, since the arithmetic is f32.
  double tolerance = 1e-2;
};

// Compares the gradient of each input that requires one with central differences, and throws at
// the first element that disagrees.
void gradcheck(const std::function<Tensor(const std::vector<Tensor>&)>& function,
               const std::vector<Tensor>& inputs, const GradcheckOptions& options = {});

}  // namespace autograd
}  // namespace lockstep
