// cuBLAS's batched product, column-major and with its argument checks.
#include <cublas_v2.h>

#include <algorithm>
#include <bit>
#include <vector>

#include "lockstep/kernels/detail/scalar.h"
#include "tests/emulator/emulator.h"
#include "tests/emulator/matrices.h"

struct cublasContext {
  cudaStream_t stream = nullptr;
  bool has_workspace = false;
};

namespace emulator {

using lockstep::kernels::BFloat16;
using lockstep::kernels::convert;

float read_element(const void* data, bool is_bf16, int64_t index, bool tf32) {
  if (is_bf16) return convert<float>(static_cast<const BFloat16*>(data)[index]);
  const float value = static_cast<const float*>(data)[index];
  return tf32 ? std::bit_cast<float>((std::bit_cast<uint32_t>(value) + 0x1000) & ~0x1FFFu) : value;
}

void write_element(void* data, bool is_bf16, int64_t index, float value) {
  if (is_bf16) {
    static_cast<BFloat16*>(data)[index] = convert<BFloat16>(value);
  } else {
    static_cast<float*>(data)[index] = value;
  }
}

bool BlasOperand::is_valid(int64_t batch) const {
  require_reachable(data, (offset(batch - 1, rows - 1, columns - 1) + 1) * element_bytes(),
                    "a cuBLAS operand");
  return leading >= (op == CUBLAS_OP_T ? columns : rows) && stride >= 0 &&
         reinterpret_cast<uintptr_t>(data) % element_bytes() == 0;
}

std::vector<float> BlasOperand::read(int64_t item, bool tf32) const {
  std::vector<float> values(rows * columns);
  for (int64_t column = 0; column < columns; ++column) {
    for (int64_t row = 0; row < rows; ++row)
      values[column * rows + row] = read_element(data, is_bf16(), offset(item, row, column), tf32);
  }
  return values;
}

void BlasProduct::compute(int64_t item) const {
  const std::vector<float> left = a.read(item, tf32), right = b.read(item, tf32);
  std::vector<float> sums(c.rows);
  for (int64_t column = 0; column < c.columns; ++column) {
    std::fill(sums.begin(), sums.end(), 0.f);
    for (int64_t k = 0; k < a.columns; ++k) {
      const float factor = right[column * b.rows + k];
      for (int64_t row = 0; row < c.rows; ++row) sums[row] += left[k * a.rows + row] * factor;
    }
    for (int64_t row = 0; row < c.rows; ++row) {
      const int64_t at = c.offset(item, row, column);
      float value = alpha * sums[row];
      if (beta != 0) value += beta * read_element(c.data, c.is_bf16(), at);
      if (bias != nullptr) value += read_element(bias, c.is_bf16(), row);
      write_element(const_cast<void*>(c.data), c.is_bf16(), at, value);
    }
  }
}

}  // namespace emulator

cublasStatus_t cublasGetProperty(libraryPropertyType property, int* value) {
  *value = property == MAJOR_VERSION ? CUBLAS_VER_MAJOR : 0;
  return CUBLAS_STATUS_SUCCESS;
}

const char* cublasGetStatusString(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return "the requested functionality is not supported";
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
  emulator::note_launch("cublas");
  const emulator::BlasProduct product{left,
                                      right,
                                      out,
                                      *static_cast<const float*>(alpha),
                                      *static_cast<const float*>(beta),
                                      precision == CUBLAS_COMPUTE_32F_FAST_TF32};
  const cudaError_t status = emulator::enqueue(handle->stream, [=] {
    for (int item = 0; item < batch; ++item) product.compute(item);
    return true;
  });
  return status == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
