#pragma once

#include "lockstep/kernels/detail/scalar.h"
#include "lockstep/tensor/tensor.h"

// A parameter that a fast product has read keeps a bf16 copy, which the optimizer's sweep writes
// along with it. After any other write, which its version shows, the next reader makes it anew.
namespace lockstep::fast {

// Contiguous bf16, with rows of zeros that extend the first dimension to its padded width.
Tensor rounded(const Tensor& weight);

// If set, gets each parameter whose copy this thread reads.
inline thread_local std::vector<Tensor>* rounded_log = nullptr;

// Null if the parameter has no copy.
kernels::BFloat16* rounded_data(const Tensor& parameter);
bool has_current_copy(const Tensor& parameter);
// In place of raw::mark_written, for whoever writes the copy too, or leaves both as they are.
void mark_written_with_copy(const Tensor& parameter);

}  // namespace lockstep::fast
