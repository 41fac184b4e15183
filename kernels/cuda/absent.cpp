// Stands in for the CUDA back end in a build without the toolkit.
#include "lockstep/kernels/detail/backend.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/detail/fast_table.h"
#include "lockstep/kernels/gpu.h"

namespace lockstep {
namespace {

constexpr const char* kNoCudaSupport =
    "this build has no CUDA support (for a GPU, install the CUDA Toolkit and build again)";

}  // namespace

const kernels::Backend& kernels::cuda_backend() { fail("{}", kNoCudaSupport); }
const kernels::FastTable& kernels::fast_table() { fail("{}", kNoCudaSupport); }

namespace gpu {

const Survey& survey() {
  static const Survey nothing{.problem = kNoCudaSupport};
  return nothing;
}

void select(int index) { fail("cannot use GPU {}: {}", index, kNoCudaSupport); }
std::optional<int> selected() { return std::nullopt; }
std::vector<int> devices_with_context() { return {}; }
size_t context_bytes() { return 0; }
Library cublas() { return {.problem = kNoCudaSupport}; }
Library nccl() { return {.problem = kNoCudaSupport}; }
void allow_tf32(bool) {}

}  // namespace gpu
}  // namespace lockstep
