#pragma once

#include "lockstep/tensor/tensor.h"

namespace lockstep::detail {

// layer_norm's kernel without the centring, for nn::functional.
Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps);

}  // namespace lockstep::detail
