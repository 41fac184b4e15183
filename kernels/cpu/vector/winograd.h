#pragma once

#include "lockstep/kernels/cpu/vector/simd.h"

namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT::winograd {

// From the layer's shape alone, so that an image's result does not depend on its batch.
bool suits(const Conv& shape);
void forward(const Conv& shape, const float* x, const float* weight, const float* bias,
             Activation activation, float* y);
void backward(const Conv& shape, const float* x, const float* weight, const float* dy, Output dx,
              Output dweight);

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT::winograd
