#pragma once

#include "lockstep/tensor/tensor.h"

// PyTorch's initializers. Each overwrites a tensor on any device, a parameter too, and returns it.
// Random values come from the default generator. A weight is [out, in, ...].
namespace lockstep::nn::init {

enum class Nonlinearity : uint8_t { linear, sigmoid, tanh, relu, leaky_relu, selu };
enum class FanMode : uint8_t { fan_in, fan_out };

double calculate_gain(Nonlinearity nonlinearity, double negative_slope = 0.01);

Tensor constant_(const Tensor& x, double value);
Tensor zeros_(const Tensor& x);
Tensor ones_(const Tensor& x);

Tensor uniform_(const Tensor& x, double a = 0, double b = 1);
Tensor normal_(const Tensor& x, double mean = 0, double std = 1);
// Within [a, b], which are values and not multiples of `std`.
Tensor trunc_normal_(const Tensor& x, double mean = 0, double std = 1, double a = -2, double b = 2);

Tensor xavier_uniform_(const Tensor& weight, double gain = 1);
Tensor xavier_normal_(const Tensor& weight, double gain = 1);

struct KaimingOptions {
  double a = 0;  // The negative slope, for leaky_relu.
  FanMode mode = FanMode::fan_in;
  Nonlinearity nonlinearity = Nonlinearity::leaky_relu;
};

Tensor kaiming_uniform_(const Tensor& weight, const KaimingOptions& options = {});
Tensor kaiming_normal_(const Tensor& weight, const KaimingOptions& options = {});

// As [out, the rest], the weight gets orthonormal rows, or columns if they are fewer.
Tensor orthogonal_(const Tensor& weight, double gain = 1);

}  // namespace lockstep::nn::init
