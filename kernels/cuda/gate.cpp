// Which cards exist, which one is ours, and the gate that keeps every thread on it.
#include "lockstep/kernels/cuda/gate.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <string_view>

#include "lockstep/kernels/detail/backend.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/log.h"
#include "lockstep/kernels/os/shared_library.h"

namespace lockstep {
namespace {

std::mutex card_choice_mutex;
std::optional<int> chosen_card;
std::atomic<const gpu::Card*> card_in_use{nullptr};

std::atomic<bool>& tf32_switch() {
  static std::atomic<bool> allowed = [] {
    const char* value = std::getenv("LOCKSTEP_TF32");
    return value != nullptr && std::string_view(value) == "1";
  }();
  return allowed;
}

std::string cuda_version_text(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

std::string uuid_text(const cudaUUID_t& uuid) {
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    text += fmt::format("{:02x}", static_cast<unsigned char>(uuid.bytes[i]));
  }
  return text;
}

gpu::Card describe_card(int index) {
  cudaDeviceProp properties{};
  if (const cudaError_t status = cudaGetDeviceProperties(&properties, index);
      status != cudaSuccess) {
    return {.index = index, .problem = cudaGetErrorString(status)};
  }
  gpu::Card card{index, properties.name, uuid_text(properties.uuid),
                 properties.major * 10 + properties.minor, properties.totalGlobalMem};
  if (const int oldest = kernels::cuda::oldest_capability(); card.capability < oldest) {
    card.problem = fmt::format(
        "the {} has compute capability {}.{}, but this build's kernels need {}.{} or newer: build "
        "again with -DCMAKE_CUDA_ARCHITECTURES={}{}",
        card.name, properties.major, properties.minor, oldest / 10, oldest % 10, card.capability,
        card.capability < 75 ? " and CUDA 12" : "");
  }
  return card;
}

std::string why_no_card(cudaError_t status, const gpu::Survey& found) {
  if (found.driver_version.empty()) return "no NVIDIA driver is installed";
  if (status == cudaErrorInsufficientDriver) {
    return fmt::format(
        "the NVIDIA driver runs CUDA {} at most, but this build uses CUDA {}: update the driver, "
        "or build with an older toolkit",
        found.driver_version, found.toolkit_version);
  }
  if (status != cudaSuccess && status != cudaErrorNoDevice) {
    return fmt::format("the NVIDIA driver does not start: {}", cudaGetErrorString(status));
  }
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) {
    return fmt::format("CUDA_VISIBLE_DEVICES=\"{}\" shows no GPU", visible);
  }
  return "the NVIDIA driver sees no GPU";
}

// These calls need no context, so they alone go around the gate.
gpu::Survey ask_driver() {
  gpu::Survey found{.built_with_cuda = true, .toolkit_version = cuda_version_text(CUDART_VERSION)};
  int driver = 0, count = 0;
  if (cudaDriverGetVersion(&driver) == cudaSuccess && driver > 0) {
    found.driver_version = cuda_version_text(driver);
  }
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || count == 0) {
    found.problem = why_no_card(status, found);
    return found;
  }
  for (int index = 0; index < count; ++index) found.cards.push_back(describe_card(index));
  const auto works = [](const gpu::Card& card) { return card.problem.empty(); };
  if (std::none_of(found.cards.begin(), found.cards.end(), works)) {
    found.problem = found.cards.front().problem;
  }
  return found;
}

// For a program that uses the GPU before rank setup: the card that setup would have chosen, or all
// ranks would land on the first.
int default_card(const gpu::Survey& found) {
  std::vector<int> usable;
  for (const gpu::Card& card : found.cards) {
    if (card.problem.empty()) usable.push_back(card.index);
  }
  for (const char* name :
       {"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"}) {
    if (const char* local_rank = std::getenv(name)) {
      return usable[std::strtoul(local_rank, nullptr, 10) % usable.size()];
    }
  }
  return usable.front();
}

// Asks every time, since the program's own CUDA code may have switched devices. A new thread
// answers 0 while it has no current context at all, which cuBLAS and the driver's calls need.
cudaError_t bind_thread(int index) {
  thread_local bool has_context = false;
  int current = -1;
  if (has_context && cudaGetDevice(&current) == cudaSuccess && current == index) return cudaSuccess;
  const cudaError_t status = cudaSetDevice(index);
  has_context = status == cudaSuccess;
  return status;
}

}  // namespace

namespace gpu {

const Survey& survey() {
  static const Survey& found = *new Survey(ask_driver());  // Outlives tensors with static storage.
  return found;
}

void select(int index) {
  const Survey& found = survey();
  LOCKSTEP_REQUIRE(!found.cards.empty(), "cannot use GPU {}: {}", index, found.problem);
  if (index < 0 || index >= std::ssize(found.cards)) {
    fail<InputError>("cannot use GPU {}: this process sees {}, numbered from 0", index,
                     found.cards.size());
  }
  const std::string& problem = found.cards[index].problem;
  LOCKSTEP_REQUIRE(problem.empty(), "cannot use GPU {}: {}", index, problem);
  const std::lock_guard lock(card_choice_mutex);
  const Card* used = card_in_use.load();
  LOCKSTEP_REQUIRE(used == nullptr || used->index == index,
                   "cannot use GPU {}: this process already uses GPU {}, and keeps one GPU for "
                   "life. Call init_process_group or gpu::select before anything goes to the GPU",
                   index, used->index);
  chosen_card = index;
}

std::optional<int> selected() {
  const std::lock_guard lock(card_choice_mutex);
  return chosen_card;
}

std::vector<int> devices_with_context() {
  std::vector<int> indices;
  if (survey().cards.empty()) return indices;
  // Linking the driver would keep the program from starting where there is none.
  static const kernels::cuda::SharedLibrary driver("the NVIDIA driver", "libcuda.so.1");
  const auto device_of = driver.function<int(int*, int)>("cuDeviceGet");
  const auto state_of = driver.function<int(int, unsigned*, int*)>("cuDevicePrimaryCtxGetState");
  for (const Card& card : survey().cards) {
    int device = 0, active = 0;
    unsigned flags = 0;
    int status = device_of(&device, card.index);
    if (status == 0) status = state_of(device, &flags, &active);
    LOCKSTEP_REQUIRE(status == 0, "the driver gives error {} when asked about GPU {}", status,
                     card.index);
    if (active != 0) indices.push_back(card.index);
  }
  return indices;
}

void allow_tf32(bool allowed) { tf32_switch() = allowed; }

}  // namespace gpu

namespace kernels::cuda {

const gpu::Card& card() {
  if (const gpu::Card* used = card_in_use.load(std::memory_order_acquire)) return *used;
  const gpu::Survey& found = gpu::survey();
  LOCKSTEP_REQUIRE(found.problem.empty(), "cannot use a GPU: {}", found.problem);
  const std::lock_guard lock(card_choice_mutex);
  if (!chosen_card) chosen_card = default_card(found);
  card_in_use.store(&found.cards[*chosen_card], std::memory_order_release);
  return found.cards[*chosen_card];
}

void enter() {
  LOCKSTEP_REQUIRE(!HostOnlyScope::active(),
                   "a data loader's worker tried to use the GPU. A dataset must return CPU tensors "
                   "and must not run a GPU model; batches are moved to the GPU afterwards");
  check(bind_thread(card().index), "cudaSetDevice");
}

void enter_to_release() noexcept {
  note_failed_release(bind_thread(card_in_use.load()->index), "cudaSetDevice");
}

void fail_call(cudaError_t status, const char* call) {
  (void)cudaGetLastError();  // Or the program's own CUDA code would be blamed for it.
  const char* advice = "";
  if (status == cudaErrorMemoryAllocation) advice = ". nvidia-smi shows who holds the memory";
  if (status == cudaErrorNoKernelImageForDevice) {
    advice = ". Build again with -DCMAKE_CUDA_ARCHITECTURES=native";
  }
  if (status == cudaErrorIllegalAddress) {
    advice = ". An earlier kernel is at fault: CUDA_LAUNCH_BLOCKING=1 stops at it";
  }
  fail("{} failed on GPU {} ({}): {}{}", call, card().index, card().name,
       cudaGetErrorString(status), advice);
}

void note_failed_release(cudaError_t status, const char* call) noexcept {
  // A broken context fails every release, and one at exit has nothing left to release.
  static std::atomic<bool> noted{false};
  if (status == cudaSuccess || status == cudaErrorCudartUnloading || noted.exchange(true)) return;
  log_notice(fmt::format("{} failed while cleaning up: {}", call, cudaGetErrorString(status)));
}

void require_at_most(int64_t limit, int64_t value, const char* what) {
  LOCKSTEP_REQUIRE(value <= limit, "{} is {}, beyond this GPU's limit of {}", what, value, limit);
}

bool tf32_allowed() { return tf32_switch(); }

}  // namespace kernels::cuda
}  // namespace lockstep
