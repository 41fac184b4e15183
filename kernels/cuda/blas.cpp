#include "lockstep/kernels/cuda/blas.h"

#include <cublas_v2.h>

#include <climits>
#include <mutex>

#include "lockstep/kernels/cuda/gate.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/os/shared_library.h"

namespace lockstep::kernels::cuda {
namespace {

// The header overloads this one, so its type is spelled out, and checked.
using BatchedGemm = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int,
                                   int, const void*, const void*, cudaDataType, int, long long,
                                   const void*, cudaDataType, int, long long, const void*, void*,
                                   cudaDataType, int, long long, int, cublasComputeType_t,
                                   cublasGemmAlgo_t);
static_assert(sizeof(static_cast<BatchedGemm*>(&cublasGemmStridedBatchedEx)) > 0);

struct CublasApi {
  SharedLibrary library{"cuBLAS", fmt::format("libcublas.so.{}", CUBLAS_VER_MAJOR)};
  LOCKSTEP_IMPORT(cublasGetProperty);
  LOCKSTEP_IMPORT(cublasGetStatusString);
  LOCKSTEP_IMPORT(cublasCreate);
  LOCKSTEP_IMPORT(cublasSetStream);
  LOCKSTEP_IMPORT(cublasSetWorkspace);
  BatchedGemm* gemm = library.function<BatchedGemm>("cublasGemmStridedBatchedEx");
};

const CublasApi& cublas_api() {
  static const CublasApi api;
  return api;
}

void check_cublas(cublasStatus_t status, const char* call) {
  LOCKSTEP_REQUIRE(status == CUBLAS_STATUS_SUCCESS, "{} failed: {}", call,
                   cublas_api().cublasGetStatusString(status));
}

// With a workspace of its own, cuBLAS repeats its bits and allocates nothing in a recorded graph.
cublasHandle_t make_cublas_handle(const Context& context) {
  const CublasApi& api = cublas_api();
  cublasHandle_t handle = nullptr;
  check_cublas(api.cublasCreate(&handle), "cublasCreate");
  check_cublas(api.cublasSetStream(handle, static_cast<cudaStream_t>(context.stream)),
               "cublasSetStream");
  const size_t bytes = (card().capability >= 90 ? 32 : 4) << 20;  // As its manual advises.
  void* workspace = nullptr;
  LOCKSTEP_CUDA(cudaMalloc, &workspace, bytes);
  // In this order, since setting the stream discards the workspace.
  check_cublas(api.cublasSetWorkspace(handle, workspace, bytes), "cublasSetWorkspace");
  return handle;
}

int cublas_size(int64_t size) {
  require_at_most(INT_MAX, size, "matmul: a size or stride");
  return static_cast<int>(size);
}

cublasOperation_t cublas_operation(const Matrix& matrix) {
  return matrix.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

}  // namespace

void multiply_in_cublas(const Context& context, const Product& p) {
  enter();
  const bool halves = p.operands == DType::bf16;
  LOCKSTEP_REQUIRE(!halves || card().capability >= 80,
                   "bf16 needs a GPU of compute capability 8.0 or newer, which the {} is not: "
                   "train in f32",
                   card().name);
  static const cublasHandle_t handle = make_cublas_handle(context);
  const cudaDataType type = halves ? CUDA_R_16BF : CUDA_R_32F;
  const cublasComputeType_t precision =
      !halves && tf32_allowed() ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  const float one = 1, kept = p.c.accumulate ? 1 : 0;
  static std::mutex workspace_mutex;
  const std::lock_guard lock(workspace_mutex);
  // cuBLAS is column-major, so it is asked for c' = b' a'.
  check_cublas(cublas_api().gemm(handle, cublas_operation(p.b), cublas_operation(p.a),
                                 cublas_size(p.n), cublas_size(p.m), cublas_size(p.k), &one,
                                 p.b.data, type, cublas_size(p.b.leading), p.b.batch_stride,
                                 p.a.data, type, cublas_size(p.a.leading), p.a.batch_stride, &kept,
                                 p.c.data, CUDA_R_32F, cublas_size(p.c_leading), p.c_batch_stride,
                                 cublas_size(p.batch), precision, CUBLAS_GEMM_DEFAULT),
               "cublasGemmStridedBatchedEx");
}

}  // namespace lockstep::kernels::cuda

lockstep::gpu::Library lockstep::gpu::cublas() {
  const auto part = [](libraryPropertyType property) {
    int value = 0;
    kernels::cuda::check_cublas(kernels::cuda::cublas_api().cublasGetProperty(property, &value),
                                "cublasGetProperty");
    return value;
  };
  try {
    return {fmt::format("{}.{}.{}", part(MAJOR_VERSION), part(MINOR_VERSION), part(PATCH_LEVEL))};
  } catch (const Error& error) {
    return {.problem = error.what()};
  }
}
