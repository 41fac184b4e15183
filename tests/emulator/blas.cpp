// cuBLAS's batched product, column-major and with its argument checks.
#include <cublas_v2.h>

#include <algorithm>
#include <bit>
#include <vector>

#include "lockstep/kernels/detail/scalar.h"
#include "tests/emulator/emulator.h"

struct cublasContext {
  cudaStream_t stream = nullptr;
  bool has_workspace = false;
};

namespace emulator {
namespace {

using lockstep::kernels::BFloat16;

// A batch of matrices that are [rows, columns] once `op` has been applied.
struct BlasOperand {
  const void* data;
  cudaDataType type;
  cublasOperation_t op;
  int64_t rows, columns, leading, stride;

  size_t element_bytes() const { return type == CUDA_R_16BF ? 2 : 4; }
  int64_t offset(int64_t item, int64_t row, int64_t column) const {
    return item * stride + (op == CUBLAS_OP_T ? column + row * leading : row + column * leading);
  }

  bool is_valid(int64_t batch) const {
    require_reachable(data, (offset(batch - 1, rows - 1, columns - 1) + 1) * element_bytes(),
                      "a cuBLAS operand");
    return leading >= (op == CUBLAS_OP_T ? columns : rows) && stride >= 0 &&
           reinterpret_cast<uintptr_t>(data) % element_bytes() == 0;
  }

  // Column after column. TF32 keeps ten bits of the fraction.
  std::vector<float> read(int64_t item, bool tf32) const {
    std::vector<float> values(rows * columns);
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t at = offset(item, row, column);
        float value =
            type == CUDA_R_16BF
                ? lockstep::kernels::convert<float>(static_cast<const BFloat16*>(data)[at])
                : static_cast<const float*>(data)[at];
        if (tf32)
          value = std::bit_cast<float>((std::bit_cast<uint32_t>(value) + 0x1000) & ~0x1FFFu);
        values[column * rows + row] = value;
      }
    }
    return values;
  }
};

void multiply_item(const BlasOperand& a, const BlasOperand& b, const BlasOperand& c, int64_t item,
                   float alpha, float beta, bool tf32) {
  const std::vector<float> left = a.read(item, tf32), right = b.read(item, tf32);
  std::vector<float> sums(c.rows);
  for (int64_t column = 0; column < c.columns; ++column) {
    std::fill(sums.begin(), sums.end(), 0.f);
    for (int64_t k = 0; k < a.columns; ++k) {
      const float factor = right[column * b.rows + k];
      for (int64_t row = 0; row < c.rows; ++row) sums[row] += left[k * a.rows + row] * factor;
    }
    float* out = static_cast<float*>(const_cast<void*>(c.data)) + c.offset(item, 0, column);
    for (int64_t row = 0; row < c.rows; ++row) {
      out[row] = beta == 0 ? alpha * sums[row] : alpha * sums[row] + beta * out[row];
    }
  }
}

}  // namespace
}  // namespace emulator

cublasStatus_t cublasGetProperty(libraryPropertyType property, int* value) {
  *value = property == MAJOR_VERSION ? CUBLAS_VER_MAJOR : 0;
  return CUBLAS_STATUS_SUCCESS;
}

const char* cublasGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_INVALID_VALUE ? "an unsupported value or parameter was passed"
                                               : "the function failed to launch on the GPU";
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  auto lock = emulator::begin_call();
  if (emulator::finish_all_streams(lock) != cudaSuccess) return CUBLAS_STATUS_EXECUTION_FAILED;
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  *handle = {stream, false};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, size_t bytes) {
  emulator::require_reachable(workspace, bytes, "cuBLAS's workspace");
  handle->has_workspace = reinterpret_cast<uintptr_t>(workspace) % 256 == 0;
  return handle->has_workspace ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t op_a,
                                          cublasOperation_t op_b, int m, int n, int k,
                                          const void* alpha, const void* a, cudaDataType a_type,
                                          int lda, long long a_stride, const void* b,
                                          cudaDataType b_type, int ldb, long long b_stride,
                                          const void* beta, void* c, cudaDataType c_type, int ldc,
                                          long long c_stride, int batch,
                                          cublasComputeType_t precision, cublasGemmAlgo_t) {
  if (!emulator::thread_has_context()) emulator::die("cuBLAS was called with no current context");
  const emulator::BlasOperand left{a, a_type, op_a, m, k, lda, a_stride};
  const emulator::BlasOperand right{b, b_type, op_b, k, n, ldb, b_stride};
  const emulator::BlasOperand out{c, c_type, CUBLAS_OP_N, m, n, ldc, c_stride};
  if (std::min({m, n, k, batch}) < 1 || a_type != b_type || c_type != CUDA_R_32F ||
      !left.is_valid(batch) || !right.is_valid(batch) || !out.is_valid(batch)) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  if (batch > 1 && c_stride <= out.offset(0, m - 1, n - 1))
    emulator::die("a batch's outputs overlap");
  const auto lock = emulator::begin_call();
  if (!handle->has_workspace && emulator::is_capturing(handle->stream)) {
    emulator::die("cuBLAS would allocate inside a graph, as it has no workspace");
  }
  const float scale = *static_cast<const float*>(alpha), kept = *static_cast<const float*>(beta);
  const cudaError_t status = emulator::enqueue(handle->stream, [=] {
    for (int item = 0; item < batch; ++item) {
      emulator::multiply_item(left, right, out, item, scale, kept,
                              precision == CUBLAS_COMPUTE_32F_FAST_TF32);
    }
    return true;
  });
  return status == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
