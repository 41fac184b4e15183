#pragma once

#include "lockstep/dist/types.h"

// The arithmetic of reductions. It runs on the calling thread, which may be the progress
// thread, and on bytes of any alignment.
namespace lockstep::dist::detail {

// result = left op right, where a mean is a sum. The result may be either operand.
void combine(ReduceOp op, DType dtype, size_t count, std::byte* result, const std::byte* left,
             const std::byte* right);
// What turns a sum into a mean.
void divide(DType dtype, size_t count, std::byte* data, int divisor);

}  // namespace lockstep::dist::detail
