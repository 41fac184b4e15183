#include <fmt/format.h>

#include <cstdlib>
#include <filesystem>

#include "apps/commands/doctor/doctor.h"
#include "lockstep/autograd/fast_kernels.h"
#include "lockstep/kernels/gpu.h"
#include "lockstep/kernels/os.h"

namespace lockstep::apps::doctor {
namespace {

// What Docker gives a container, and too little for NCCL.
constexpr uintmax_t kSmallSharedMemory = 64 << 20;
constexpr uint64_t kFewOpenFiles = 1024;

std::string in_mebibytes(uintmax_t bytes) { return fmt::format("{} MiB", bytes >> 20); }

void examine_cpu(const dist::Settings& settings, Examination& seen) {
  const int usable = usable_cores();
  const int online = os::online_cores();
  seen.rows.push_back({"cores", fmt::format("{} usable of {}", usable, online)});
  seen.rows.push_back({"instruction set", cpu_variant()});

  const int ranks = settings.local_world_size.value_or(1);
  const int64_t threads = int64_t{ranks} * settings.threads.value_or(1);
  if (settings.launcher == "mpirun" && usable == 1 && online > ranks) {
    seen.findings.push_back({"mpirun has bound this rank to one core.",
                             "Pass --bind-to none to mpirun, so that ranks can use all cores."});
  } else if (threads > online || settings.threads.value_or(1) > usable) {
    seen.findings.push_back(
        {fmt::format("{} compute threads share {} usable cores.", threads, usable),
         "The results are the same, but for speed use fewer ranks or lower --threads."});
  }
  if (std::getenv("LOCKSTEP_ISA") != nullptr) {
    seen.findings.push_back({fmt::format("LOCKSTEP_ISA is set, and gives {} code.", cpu_variant()),
                             "Unset it for the fastest code that this CPU runs."});
  }
}

void examine_gpu_library(const char* name, const gpu::Library& library, const char* remedy,
                         Examination& seen) {
  seen.rows.push_back({name, library.version.empty() ? "not loaded" : library.version});
  if (!library.version.empty() || !gpu::available()) return;
  seen.findings.push_back({fmt::format("{} cannot be loaded: {}", name, library.problem), remedy});
}

void examine_gpus(const dist::Settings& settings, Examination& seen) {
  const gpu::Survey& survey = gpu::survey();
  seen.rows.push_back(
      {"CUDA toolkit", survey.built_with_cuda ? survey.toolkit_version : "none in this build"});
  seen.rows.push_back({"driver", survey.driver_version.empty()
                                     ? "none found"
                                     : "runs CUDA up to " + survey.driver_version});
  if (survey.cards.empty()) seen.rows.push_back({"GPUs", "none"});
  for (const gpu::Card& card : survey.cards) {
    seen.rows.push_back({fmt::format("GPU {}", card.index),
                         fmt::format("{}, sm_{}, {}, {}", card.name, card.capability,
                                     in_mebibytes(card.memory_bytes), card.uuid)});
    if (card.problem.empty()) continue;
    seen.findings.push_back(
        {fmt::format("GPU {} cannot be used: {}", card.index, card.problem),
         fmt::format("Build with -DCMAKE_CUDA_ARCHITECTURES={}.", card.capability)});
  }
  if (survey.cards.empty() && settings.device != Device::cpu) {
    seen.findings.push_back(
        {"No GPU can be used: " + survey.problem,
         survey.built_with_cuda
             ? "The CPU needs nothing more. For a GPU, check nvidia-smi and CUDA_VISIBLE_DEVICES."
             : "The CPU needs nothing more. For a GPU, install the CUDA Toolkit and build again."});
  }
  if (survey.cards.size() > 1 && settings.world_size == 1) {
    seen.findings.push_back(
        {fmt::format("{} GPUs are visible, and a rank uses one.", survey.cards.size()),
         fmt::format("Pass --nproc {} to use them all.", survey.cards.size())});
  }
  examine_gpu_library("cuBLAS", gpu::cublas(), "Add its folder to LD_LIBRARY_PATH.", seen);
  examine_gpu_library("NCCL", gpu::nccl(),
                      "Install libnccl2. Until then, GPUs reduce through the host.", seen);
}

void examine_shared_memory(Examination& seen) {
  std::error_code error;
  const uintmax_t free = std::filesystem::space("/dev/shm", error).available;
  const bool writable = !os::check_writable("/dev/shm");
  const std::string state = error      ? "absent"
                            : writable ? in_mebibytes(free) + " free"
                                       : "read-only";
  seen.rows.push_back({"/dev/shm", state});
  if (error || (writable && free > kSmallSharedMemory)) return;
  seen.findings.push_back({fmt::format("/dev/shm is {}.", writable ? "small: " + state : state),
                           "NCCL and MPI need it. In a container, pass --shm-size=1g."});
}

void examine_open_files(Examination& seen) {
  const std::optional<uint64_t> limit = os::open_file_limit();
  seen.rows.push_back({"open files", limit ? fmt::format("at most {}", *limit) : "no limit"});
  if (!limit || *limit >= kFewOpenFiles) return;
  seen.findings.push_back(
      {fmt::format("A process may open only {} files, and each peer takes some.", *limit),
       "Run `ulimit -n 4096` before a job of many ranks."});
}

}  // namespace

Examination examine_kernels(const dist::ProcessGroup& group) {
  Examination seen;
  if (group.device() != Device::cuda) return seen;
  for (const auto& [kernel, problem, is_wrong] : gpu::check_fast_kernels()) {
    seen.rows.push_back(
        {kernel, problem.empty() ? "agrees with the plain kernel" : "off: " + problem});
    if (problem.empty()) continue;
    seen.findings.push_back({fmt::format("The fast {} kernel is off: {}.", kernel, problem),
                             is_wrong ? "Runs use the plain one, and are slower. Please report "
                                        "this, with the card and driver."
                                      : "Runs use the plain one, and are slower."});
  }
  return seen;
}

Examination examine_machine(const dist::Settings& settings) {
  Examination seen{.rows = {{"lockstep", LOCKSTEP_VERSION}}};
  examine_cpu(settings, seen);
  examine_gpus(settings, seen);
  examine_shared_memory(seen);
  examine_open_files(seen);
  if (settings.timeout == 0) {
    seen.findings.push_back({"The timeout is 0, so a frozen rank hangs the job for ever.",
                             "Drop --timeout and LOCKSTEP_TIMEOUT when you have done debugging."});
  }
  return seen;
}

}  // namespace lockstep::apps::doctor
