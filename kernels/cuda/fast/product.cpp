// Matrix products in cuBLASLt, with the bias in the epilogue. The algorithm is the heuristic's
// first, never the winner of a timing, so on one card and library version the bits follow from the
// shape. cuBLASLt is column-major, so it is asked for c' = b' a': its A is our b, and its B our a.
#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <optional>

#include "lockstep/kernels/cuda/fast/kernels.h"
#include "lockstep/kernels/cuda/gate.h"
#include "lockstep/kernels/cuda/kernels.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/os/shared_library.h"

namespace lockstep::kernels::cuda {
namespace {

struct LtApi {
  SharedLibrary library{"cuBLASLt", fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR)};
  LOCKSTEP_IMPORT(cublasLtGetStatusString);
  LOCKSTEP_IMPORT(cublasLtCreate);
  LOCKSTEP_IMPORT(cublasLtMatmulDescCreate);
  LOCKSTEP_IMPORT(cublasLtMatmulDescDestroy);
  LOCKSTEP_IMPORT(cublasLtMatmulDescSetAttribute);
  LOCKSTEP_IMPORT(cublasLtMatrixLayoutCreate);
  LOCKSTEP_IMPORT(cublasLtMatrixLayoutDestroy);
  LOCKSTEP_IMPORT(cublasLtMatmulPreferenceCreate);
  LOCKSTEP_IMPORT(cublasLtMatmulPreferenceDestroy);
  LOCKSTEP_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  LOCKSTEP_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  LOCKSTEP_IMPORT(cublasLtMatmul);
};

const LtApi& lt() {
  static const LtApi api;
  return api;
}

void check_lt(cublasStatus_t status, const char* call) {
  LOCKSTEP_REQUIRE(status == CUBLAS_STATUS_SUCCESS, "{} failed: {}", call,
                   lt().cublasLtGetStatusString(status));
}

#define LOCKSTEP_LT(function, ...) check_lt(lt().function(__VA_ARGS__), #function)

template <class T>
void set_lt(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name, T value) {
  LOCKSTEP_LT(cublasLtMatmulDescSetAttribute, operation, name, &value, sizeof(T));
}

template <class T>
void set_lt(cublasLtMatmulPreference_t wishes, cublasLtMatmulPreferenceAttributes_t name, T value) {
  LOCKSTEP_LT(cublasLtMatmulPreferenceSetAttribute, wishes, name, &value, sizeof(T));
}

cublasLtHandle_t lt_handle() {
  static cublasLtHandle_t handle = [] {
    cublasLtHandle_t made = nullptr;
    LOCKSTEP_LT(cublasLtCreate, &made);
    return made;
  }();
  return handle;
}

// Fixed, since its size sways the choice of algorithm. 32 MiB is the manual's advice for Hopper.
size_t lt_workspace_bytes(const Context& context) {
  return std::min<size_t>(context.workspace_bytes, 32 << 20);
}

using LtLayout = std::shared_ptr<std::remove_pointer_t<cublasLtMatrixLayout_t>>;

LtLayout lt_layout(DType dtype, int64_t rows, int64_t columns, const Matrix& matrix) {
  if (matrix.transposed) std::swap(rows, columns);
  cublasLtMatrixLayout_t layout = nullptr;
  LOCKSTEP_LT(cublasLtMatrixLayoutCreate, &layout, dtype == DType::bf16 ? CUDA_R_16BF : CUDA_R_32F,
              columns, rows, matrix.leading);
  return {layout, lt().cublasLtMatrixLayoutDestroy};
}

struct LtPlan {
  std::shared_ptr<std::remove_pointer_t<cublasLtMatmulDesc_t>> operation;
  LtLayout a, b, c;
  std::optional<cublasLtMatmulAlgo_t> algorithm;
};

std::optional<cublasLtMatmulAlgo_t> first_algorithm(const Context& context, const LtPlan& plan) {
  cublasLtMatmulPreference_t wishes = nullptr;
  LOCKSTEP_LT(cublasLtMatmulPreferenceCreate, &wishes);
  const std::shared_ptr<void> owner(wishes, lt().cublasLtMatmulPreferenceDestroy);
  set_lt(wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{lt_workspace_bytes(context)});
  // Split sums stay in f32, and out of the output, where they would be added in any order.
  set_lt(wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  // No more is ever admitted, so that where a tensor happens to lie cannot sway the choice.
  for (const auto operand :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    set_lt(wishes, operand, uint32_t{16});
  }
  cublasLtMatmulHeuristicResult_t result{};
  int found = 0;
  const cublasStatus_t status = lt().cublasLtMatmulAlgoGetHeuristic(
      lt_handle(), plan.operation.get(), plan.b.get(), plan.a.get(), plan.c.get(), plan.c.get(),
      wishes, 1, &result, &found);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return {};
  check_lt(status, "cublasLtMatmulAlgoGetHeuristic");
  if (found == 0 || result.state != CUBLAS_STATUS_SUCCESS) return {};
  return result.algo;
}

LtPlan make_lt_plan(const Context& context, const FastProduct& p, bool tf32) {
  cublasLtMatmulDesc_t operation = nullptr;
  LOCKSTEP_LT(cublasLtMatmulDescCreate, &operation,
              tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F);
  LtPlan plan{.operation = {operation, lt().cublasLtMatmulDescDestroy},
              .a = lt_layout(p.operands, p.m, p.k, p.a),
              .b = lt_layout(p.operands, p.k, p.n, p.b),
              .c = lt_layout(p.output, p.m, p.n, {p.c, p.n})};
  set_lt(operation, CUBLASLT_MATMUL_DESC_TRANSA, p.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set_lt(operation, CUBLASLT_MATMUL_DESC_TRANSB, p.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (p.bias != nullptr) {
    set_lt(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set_lt(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias);
  }
  plan.algorithm = first_algorithm(context, plan);
  return plan;
}

// Under the workspace's lock.
const LtPlan& lt_plan_for(const Context& context, const FastProduct& p) {
  constexpr size_t kMostPlans = 4096;  // Shapes may change for ever.
  static auto& plans = *new std::map<std::array<int64_t, 11>, LtPlan>;
  const bool tf32 = p.operands == DType::f32 && tf32_allowed();
  const std::array<int64_t, 11> key{p.m,
                                    p.n,
                                    p.k,
                                    p.a.leading,
                                    p.a.transposed,
                                    p.b.leading,
                                    p.b.transposed,
                                    static_cast<int64_t>(p.operands),
                                    static_cast<int64_t>(p.output),
                                    p.bias != nullptr,
                                    tf32};
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == kMostPlans) plans.clear();
  return plans.emplace(key, make_lt_plan(context, p, tf32)).first->second;
}

bool multiply_in_lt(const Context& context, const FastProduct& p) {
  enter();
  const auto lock = lock_workspace();
  const LtPlan& plan = lt_plan_for(context, p);
  if (!plan.algorithm) return false;
  if (p.bias != nullptr) set_lt(plan.operation.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias);
  const float one = 1, kept = p.accumulate ? 1 : 0;
  LOCKSTEP_LT(cublasLtMatmul, lt_handle(), plan.operation.get(), &one, p.b.data, plan.b.get(),
              p.a.data, plan.a.get(), &kept, p.c, plan.c.get(), p.c, plan.c.get(), &*plan.algorithm,
              context.workspace, lt_workspace_bytes(context),
              static_cast<cudaStream_t>(context.stream));
  return true;
}

}  // namespace

void add_fast_product(FastTable& table) { table.product = multiply_in_lt; }

}  // namespace lockstep::kernels::cuda
