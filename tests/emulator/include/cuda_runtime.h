#pragma once

// The part of the CUDA runtime and language that Lockstep uses, for an ordinary C++ compiler. The
// real build checks the same calls against the toolkit's own declarations.

#include <math.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <type_traits>

#define CUDART_VERSION 13000
#define __CUDA_ARCH_LIST__ 750, 900

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorMemoryAllocation,
  cudaErrorCudartUnloading,
  cudaErrorInvalidConfiguration,
  cudaErrorInsufficientDriver,
  cudaErrorNoDevice,
  cudaErrorInvalidDevice,
  cudaErrorNoKernelImageForDevice,
  cudaErrorInvalidResourceHandle,
  cudaErrorNotReady,
  cudaErrorIllegalAddress,
  cudaErrorStreamCaptureUnsupported,
  cudaErrorStreamCaptureUnjoined,
  cudaErrorStreamCaptureIsolation,
  cudaErrorCapturedEvent,
};
enum cudaMemcpyKind { cudaMemcpyDefault };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
constexpr unsigned cudaStreamNonBlocking = 1, cudaEventDisableTiming = 2, cudaHostAllocMapped = 2;
constexpr unsigned cudaGraphInstantiateFlagUseNodePriority = 8;

using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = struct CUevent_st*;
using cudaGraph_t = struct CUgraph_st*;
using cudaGraphExec_t = struct CUgraphExec_st*;

struct cudaUUID_t {
  char bytes[16];
};
struct cudaDeviceProp {
  char name[256];
  cudaUUID_t uuid;
  size_t totalGlobalMem;
  int major, minor;
};
struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned width = 1, unsigned height = 1, unsigned depth = 1)
      : x(width), y(height), z(depth) {}
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};
struct cudaFuncAttributes {
  int ptxVersion;
};

const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetLastError();
cudaError_t cudaDriverGetVersion(int* version);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);

cudaError_t cudaMalloc(void** memory, size_t bytes);
cudaError_t cudaFree(void* memory);
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned flags);
cudaError_t cudaFreeHost(void* memory);
cudaError_t cudaHostRegister(void* memory, size_t bytes, unsigned flags);
cudaError_t cudaHostUnregister(void* memory);
cudaError_t cudaMemGetInfo(size_t* available, size_t* total);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t);

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest);
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventQuery(cudaEvent_t event);
cudaError_t cudaEventSynchronize(cudaEvent_t event);

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph);
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t*, cudaGraph_t, unsigned long long flags);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable);
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream);

namespace emulator {

// Null passes. Anything else must be device or pinned memory.
void require_reachable(const void* pointer, size_t bytes, const char* role);
// No word of the struct may be an address in ordinary host memory.
void refuse_host_pointers(const void* members, size_t bytes);
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   std::function<void()> thread);
cudaError_t allow_shared_bytes(const void* kernel, int bytes);
int code_version();
void block_barrier(int line);
// Every lane of the warp gives a word, and gets all 32.
const uint32_t* share_in_warp(unsigned mask, uint32_t word);

}  // namespace emulator

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096 &&
                (std::is_trivially_copyable_v<Parameters> && ...));
  const auto check = []<class Argument>([[maybe_unused]] Argument argument) {
    if constexpr (std::is_pointer_v<Argument>) {
      emulator::require_reachable(argument, 0, "a kernel's argument");
    } else if constexpr (requires { argument.stride[0][0]; }) {
      // A Walk has no pointers, and its unused dimensions hold whatever was on the stack.
    } else if constexpr (alignof(Argument) == alignof(void*) && std::is_class_v<Argument>) {
#if __has_builtin(__builtin_clear_padding)  // Padding may hold what is left of an old pointer.
      __builtin_clear_padding(&argument);
      emulator::refuse_host_pointers(&argument, sizeof argument);
#endif
    }
  };
  (check(arguments), ...);
  return emulator::launch(*config, reinterpret_cast<const void*>(kernel),
                          [=] { kernel(arguments...); });
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int value) {
  return emulator::allow_shared_bytes(reinterpret_cast<const void*>(kernel), value);
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  attributes->ptxVersion = emulator::code_version();
  return cudaSuccess;
}

// ---- Device code. One block runs at a time, and its threads take turns.

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

inline dim3 threadIdx, blockIdx, gridDim;

inline void __syncthreads(int line = __builtin_LINE()) { emulator::block_barrier(line); }

inline uint32_t __shfl_xor_sync(unsigned mask, uint32_t word, int distance) {
  return emulator::share_in_warp(mask, word)[threadIdx.x % 32 ^ distance];
}

inline uint32_t __shfl_sync(unsigned mask, uint32_t word, int lane) {
  return emulator::share_in_warp(mask, word)[lane];
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const uint32_t* votes = emulator::share_in_warp(mask, vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= votes[lane] << lane;
  return bits;
}

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
template <class Vector>
void __stwb(Vector* address, Vector value) {
  *address = value;
}

inline int __ffs(unsigned bits) { return __builtin_ffs(static_cast<int>(bits)); }
inline float __fmaf_rn(float a, float b, float c) { return a * b + c; }

inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * 0 : a / b; }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }

inline int atomicCAS(int* address, int expected, int desired) {
  const int old = *address;
  if (old == expected) *address = desired;
  return old;
}
