// Cards, contexts, and the libraries that can be loaded.
#include <cublasLt.h>
#include <cudnn.h>
#include <nccl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/os/shared_library.h"
#include "tests/emulator/emulator.h"

namespace emulator {
namespace {

thread_local int current_device = 0;
thread_local bool context_is_current = false;
unsigned cards_with_context = 0;

std::string_view variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

// As in CUDA, the list ends at the first entry that names no card.
const std::vector<int>& visible_cards() {
  static const auto& cards = *new std::vector<int>([] {
    const int count = std::atoi(variable("EMULATOR_GPUS", "2").data());
    std::vector<int> found;
    const char* text = variable("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").data();
    for (char* end = nullptr;; text = end + 1) {
      const long card = std::strtol(text, &end, 10);
      if (end == text || card < 0 || card >= count) break;
      found.push_back(static_cast<int>(card));
      if (*end != ',') break;
    }
    return found;
  }());
  return cards;
}

bool is_visible(int device) { return device >= 0 && device < std::ssize(visible_cards()); }

int capability_of(int card) {
  if (card == 0 && has_fault("old_card")) return 61;
  return has_fault("no_bf16") ? 75 : 80;
}

int driver_device(int* device, int index) {
  *device = index;
  return is_visible(index) ? 0 : 101;
}

int driver_context_state(int device, unsigned* flags, int* active) {
  const Lock lock = lock_state();
  *flags = 0;
  *active = static_cast<int>(cards_with_context >> visible_cards().at(device) & 1);
  return 0;
}

}  // namespace

void die(const std::string& broken_rule) {
  std::fprintf(stderr, "emulator: %s\n", broken_rule.c_str());
  std::abort();
}

bool has_fault(std::string_view name) {
  static const std::string_view fault = variable("EMULATOR_FAULT", "");
  return fault == name;
}

bool runs_in_reverse() {
  static const bool reverse = variable("EMULATOR_ORDER", "") == "reverse";
  return reverse;
}

Lock lock_state() {
  static std::mutex mutex;
  return Lock(mutex);
}

Lock begin_call() {
  Lock lock = lock_state();
  context_is_current = true;
  if ((cards_with_context >> current_card() & 1) == 0) {
    cards_with_context |= 1u << current_card();
    std::fprintf(stderr, "emulator: context on card %d\n", current_card());
  }
  return lock;
}

bool thread_has_context() { return context_is_current; }

int current_card() { return visible_cards().at(current_device); }
int current_capability() { return capability_of(current_card()); }

}  // namespace emulator

const char* cudaGetErrorString(cudaError_t status) {
  switch (status) {
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    case cudaErrorInvalidResourceHandle:
      return "invalid resource handle";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureUnjoined:
      return "capturing stream has unjoined work";
    case cudaErrorStreamCaptureIsolation:
      return "dependency created on uncaptured work in another stream";
    case cudaErrorCapturedEvent:
      return "operation not permitted on an event last recorded in a capturing stream";
    default:
      return "invalid argument";
  }
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
  using emulator::has_fault;
  *version = has_fault("no_driver") ? 0 : has_fault("old_driver") ? 11040 : CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (emulator::has_fault("no_driver") || emulator::has_fault("old_driver")) {
    return cudaErrorInsufficientDriver;
  }
  if (emulator::visible_cards().empty()) return cudaErrorNoDevice;
  *count = static_cast<int>(emulator::visible_cards().size());
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (!emulator::is_visible(device)) return cudaErrorInvalidDevice;
  const int card = emulator::visible_cards()[device];
  const int capability = emulator::capability_of(card);
  *properties = {"Emulated GPU", {}, emulator::kCardBytes, capability / 10, capability % 10};
  if (emulator::has_fault("mig")) std::strcat(properties->name, " MIG 1g.10gb");
  properties->uuid.bytes[15] = static_cast<char>(card);
  return cudaSuccess;
}

// So few that grids are small, and kernels' loops over the rest get run.
cudaError_t cudaDeviceGetAttribute(int* processors, cudaDeviceAttr, int) {
  *processors = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = emulator::current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (!emulator::is_visible(device)) return cudaErrorInvalidDevice;
  if (emulator::has_fault("unbound_threads") && gettid() != getpid()) return cudaSuccess;
  emulator::current_device = device;
  emulator::begin_call();
  return cudaSuccess;
}

namespace lockstep::kernels::cuda {

SharedLibrary::SharedLibrary(const char* title, const std::string& file) : title_(title) {
  LOCKSTEP_REQUIRE(!emulator::has_fault("without_" + file), "{} cannot be loaded ({} is missing)",
                   title, file);
}

void* SharedLibrary::address_of(const char* name) const {
#define EXPORT(function) {#function, reinterpret_cast<void*>(function)}
  static const std::map<std::string_view, void*> exports = {
      {"cuDeviceGet", reinterpret_cast<void*>(emulator::driver_device)},
      {"cuDevicePrimaryCtxGetState", reinterpret_cast<void*>(emulator::driver_context_state)},
      EXPORT(cublasGetProperty),
      EXPORT(cublasGetStatusString),
      EXPORT(cublasCreate),
      EXPORT(cublasSetStream),
      EXPORT(cublasSetWorkspace),
      EXPORT(cublasGemmStridedBatchedEx),
      EXPORT(cublasLtGetStatusString),
      EXPORT(cublasLtCreate),
      EXPORT(cublasLtMatmulDescCreate),
      EXPORT(cublasLtMatmulDescDestroy),
      EXPORT(cublasLtMatmulDescSetAttribute),
      EXPORT(cublasLtMatrixLayoutCreate),
      EXPORT(cublasLtMatrixLayoutDestroy),
      EXPORT(cublasLtMatmulPreferenceCreate),
      EXPORT(cublasLtMatmulPreferenceDestroy),
      EXPORT(cublasLtMatmulPreferenceSetAttribute),
      EXPORT(cublasLtMatmulAlgoGetHeuristic),
      EXPORT(cublasLtMatmul),
      EXPORT(cudnnGetErrorString),
      EXPORT(cudnnCreate),
      EXPORT(cudnnSetStream),
      EXPORT(cudnnBackendCreateDescriptor),
      EXPORT(cudnnBackendDestroyDescriptor),
      EXPORT(cudnnBackendSetAttribute),
      EXPORT(cudnnBackendGetAttribute),
      EXPORT(cudnnBackendFinalize),
      EXPORT(cudnnBackendExecute),
      EXPORT(ncclGetVersion),
      EXPORT(ncclGetErrorString),
      EXPORT(ncclGetLastError),
      EXPORT(ncclGetUniqueId),
      EXPORT(ncclCommInitRankConfig),
      EXPORT(ncclCommGetAsyncError),
      EXPORT(ncclCommFinalize),
      EXPORT(ncclCommDestroy),
      EXPORT(ncclCommAbort),
      EXPORT(ncclAllReduce),
      EXPORT(ncclReduceScatter),
      EXPORT(ncclBroadcast),
      EXPORT(ncclAllGather),
      EXPORT(ncclGroupStart),
      EXPORT(ncclGroupEnd),
      EXPORT(ncclSend),
      EXPORT(ncclRecv)};
#undef EXPORT
  const auto found = exports.find(name);
  if (found == exports.end()) emulator::die(fmt::format("{} has no stand-in for {}", title_, name));
  return found->second;
}

}  // namespace lockstep::kernels::cuda
