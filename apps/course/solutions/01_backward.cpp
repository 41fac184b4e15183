// 1. A backward function. The task is in 01_backward.md.

#include "checks/exercises.h"

namespace course {

// x is [rows, inputs], weight is [inputs, outputs], and bias is [outputs].
Tensor layer_forward(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const Tensor z = matmul(x, weight) + bias;
  return relu(z);
}

// dy is the loss's gradient for the layer's result. Returns those for x, weight and bias.
LayerGradients layer_backward(const Tensor& x, const Tensor& weight, const Tensor& bias,
                              const Tensor& dy) {
  // BEGIN SOLUTION
  const Tensor dz = where(gt(matmul(x, weight) + bias, 0), dy, 0);
  return {.x = matmul(dz, weight.transpose(0, 1)),
          .weight = matmul(x.transpose(0, 1), dz),
          .bias = sum(dz, 0)};
  // END SOLUTION
}

}  // namespace course
