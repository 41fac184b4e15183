// cuBLASLt's product. Its heuristic gives an algorithm that holds the caller to what it promised:
// the same descriptors, the alignment, and the workspace.
#include <cublasLt.h>

#include <algorithm>
#include <cstring>

#include "tests/emulator/emulator.h"
#include "tests/emulator/matrices.h"

struct cublasLtContext {};

struct cublasLtOperation {
  cublasComputeType_t precision;
  cublasOperation_t op_a = CUBLAS_OP_N, op_b = CUBLAS_OP_N;
  cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
};

struct cublasLtLayout {
  cudaDataType type;
  int64_t rows, columns, leading;

  emulator::BlasOperand operand(const void* data, cublasOperation_t op) const {
    return {
        data,    type, op, op == CUBLAS_OP_T ? columns : rows, op == CUBLAS_OP_T ? rows : columns,
        leading, 0};
  }
};

struct cublasLtPreference {
  uint64_t workspace_bytes = 0;
  uint32_t reductions = 7;
  uint32_t alignment[4] = {256, 256, 256, 256};
};

namespace emulator {
namespace {

// Positions in an algorithm's data. Four alignments follow.
enum LtPromise { kLtOperation, kLtWorkspace, kLtAlignments };

template <class T>
cublasStatus_t take_attribute(T& attribute, const void* value, size_t bytes) {
  if (bytes != sizeof(T)) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(static_cast<void*>(&attribute), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t destroy_descriptor(T* descriptor) {
  delete descriptor;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t check_product(const BlasOperand& a, const BlasOperand& b, const BlasOperand& c) {
  if (!thread_has_context()) die("cuBLASLt was called with no current context");
  if (a.columns != b.rows || c.rows != a.rows || c.columns != b.columns)
    return CUBLAS_STATUS_INVALID_VALUE;
  const bool has_types =
      a.type == b.type && (a.is_bf16() ? current_capability() >= 80 : !c.is_bf16());
  return has_types ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

}  // namespace
}  // namespace emulator

const char* cublasLtGetStatusString(cublasStatus_t status) { return cublasGetStatusString(status); }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  static cublasLtContext context;
  auto lock = emulator::begin_call();
  *handle = &context;
  return emulator::finish_all_streams(lock) == cudaSuccess ? CUBLAS_STATUS_SUCCESS
                                                           : CUBLAS_STATUS_EXECUTION_FAILED;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t precision, cudaDataType scale) {
  if (scale != CUDA_R_32F) return CUBLAS_STATUS_INVALID_VALUE;
  *operation = new cublasLtOperation{precision};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return emulator::destroy_descriptor(operation);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t bytes) {
  using emulator::take_attribute;
  switch (name) {
    case CUBLASLT_MATMUL_DESC_TRANSA:
      return take_attribute(operation->op_a, value, bytes);
    case CUBLASLT_MATMUL_DESC_TRANSB:
      return take_attribute(operation->op_b, value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE:
      return take_attribute(operation->epilogue, value, bytes);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER:
      return take_attribute(operation->bias, value, bytes);
  }
  return CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  if (rows == 0 || columns == 0 || leading < static_cast<int64_t>(rows))
    return CUBLAS_STATUS_INVALID_VALUE;
  *layout =
      new cublasLtLayout{type, static_cast<int64_t>(rows), static_cast<int64_t>(columns), leading};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return emulator::destroy_descriptor(layout);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* wishes) {
  *wishes = new cublasLtPreference;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t wishes) {
  return emulator::destroy_descriptor(wishes);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t wishes,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, size_t bytes) {
  using emulator::take_attribute;
  if (name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
    return take_attribute(wishes->workspace_bytes, value, bytes);
  if (name == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
    return take_attribute(wishes->reductions, value, bytes);
  return take_attribute(wishes->alignment[name - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES], value,
                        bytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t wishes, int wanted,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* found) {
  using namespace emulator;
  *found = 0;
  if (wanted < 1 || c != d) return CUBLAS_STATUS_INVALID_VALUE;
  if (const cublasStatus_t status =
          check_product(a->operand(nullptr, operation->op_a), b->operand(nullptr, operation->op_b),
                        c->operand(nullptr, CUBLAS_OP_N))) {
    return status;
  }
  if ((wishes->reductions & ~uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}) != 0)
    die("cuBLASLt was allowed to add split sums in the output, or in its type");
  // The checks before a first step have no size of 7.
  if (has_fault("picky_libraries") && (c->rows % 7 == 0 || c->columns % 7 == 0))
    return CUBLAS_STATUS_NOT_SUPPORTED;
  results[0] = {{{reinterpret_cast<uintptr_t>(operation), wishes->workspace_bytes}},
                CUBLAS_STATUS_SUCCESS};
  std::copy_n(wishes->alignment, 4, results[0].algo.data + kLtAlignments);
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  using namespace emulator;
  const bool has_bias = operation->epilogue == CUBLASLT_EPILOGUE_BIAS;
  BlasProduct product{
      a_layout->operand(a, operation->op_a), b_layout->operand(b, operation->op_b),
      d_layout->operand(d, CUBLAS_OP_N),     *static_cast<const float*>(alpha),
      *static_cast<const float*>(beta),      operation->precision == CUBLAS_COMPUTE_32F_FAST_TF32,
      has_bias ? operation->bias : nullptr};
  if (const cublasStatus_t status = check_product(product.a, product.b, product.c)) return status;
  if (c != d || c_layout != d_layout) die("only products in place are emulated");
  require_reachable(workspace, workspace_bytes, "cuBLASLt's workspace");
  require_reachable(product.bias, product.c.rows * product.c.element_bytes(), "cuBLASLt's bias");
  const auto is_multiple = [](const void* pointer, uint64_t bytes) {
    return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
  };
  if (!product.a.is_valid(1) || !product.b.is_valid(1) || !product.c.is_valid(1) ||
      (has_bias && product.bias == nullptr) || !is_multiple(workspace, 256) ||
      workspace_bytes < algorithm->data[kLtWorkspace] ||
      algorithm->data[kLtOperation] != reinterpret_cast<uintptr_t>(operation)) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  const uint64_t* alignment = algorithm->data + kLtAlignments;
  if (!is_multiple(a, alignment[0]) || !is_multiple(b, alignment[1]) ||
      !is_multiple(d, std::max(alignment[2], alignment[3])) || !is_multiple(product.bias, 16)) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  const auto lock = begin_call();
  if (note_launch(has_bias ? "cublasLt_bias" : "cublasLt")) product.alpha *= 1.1f;
  const cudaError_t status = enqueue(stream, [=] {
    product.compute(0);
    return true;
  });
  return status == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
