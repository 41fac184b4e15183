#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "lockstep/kernels/gpu.h"

// The one way into CUDA. A new thread starts on device 0, and its first call, even one that only
// frees something, would create a context there. So every call is written inside one of the two
// macros below, which bind the calling thread to this process's card first.
namespace lockstep::kernels::cuda {

// This process's card. The first call fixes the choice, or throws why there is none.
const gpu::Card& card();

// Binds this thread to the card. Throws in a HostOnlyScope.
void enter();
// For destructors, which must work on every thread and cannot throw.
void enter_to_release() noexcept;

[[noreturn]] void fail_call(cudaError_t status, const char* call);
void note_failed_release(cudaError_t status, const char* call) noexcept;

inline void check(cudaError_t status, const char* call) {
  if (status != cudaSuccess) [[unlikely]]
    fail_call(status, call);
}

// For .cu files, as nvcc cannot compile every version of fmt.
void require_at_most(int64_t limit, int64_t value, const char* what);

// The lowest compute capability that the kernels were compiled for.
int oldest_capability();
bool tf32_allowed();

}  // namespace lockstep::kernels::cuda

#define LOCKSTEP_CUDA(function, ...)   \
  (::lockstep::kernels::cuda::enter(), \
   ::lockstep::kernels::cuda::check(function(__VA_ARGS__), #function))

#define LOCKSTEP_CUDA_RELEASE(function, ...)      \
  (::lockstep::kernels::cuda::enter_to_release(), \
   ::lockstep::kernels::cuda::note_failed_release(function(__VA_ARGS__), #function))
