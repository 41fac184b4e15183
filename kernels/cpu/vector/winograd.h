#pragma once

#include "lockstep/kernels/cpu/vector/simd.h"

namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {

// The plain method of conv.cpp, for one group of one image. Both use this thread's task memory.
void direct_forward(const Conv& shape, int64_t item, const float* x, const float* weight,
                    const float* bias, Activation activation, float* y);
void direct_input_gradient(const Conv& shape, int64_t item, const float* weight, const float* dy,
                           Output dx);

namespace winograd {

// From the layer's shape alone, so that an image's result does not depend on its batch.
bool suits(const Conv& shape);
void forward(const Conv& shape, const float* x, const float* weight, const float* bias,
             Activation activation, float* y);
void backward(const Conv& shape, const float* x, const float* weight, const float* dy, Output dx,
              Output dweight);

// What those two call for many channels.
void wide_forward(const Conv& shape, const float* x, const float* weight, const float* bias,
                  Activation activation, float* y);
void wide_backward(const Conv& shape, const float* x, const float* weight, const float* dy,
                   Output dx, Output dweight);

}  // namespace winograd
}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
