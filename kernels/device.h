#pragma once

#include <cstdint>

namespace lockstep {

// `cuda` is this process's one GPU, which rank setup chooses.
enum class Device : uint8_t { cpu, cuda };

constexpr const char* to_string(Device device) { return device == Device::cpu ? "cpu" : "cuda"; }

// Waits for the work that is queued on the device, and throws if any of it failed.
void synchronize(Device device);

// The cudaStream_t on which users' own kernels must run; null for the CPU.
void* compute_stream(Device device);

// The threads that CPU kernels use in this process. Results do not depend on their number.
void set_num_threads(int count);
int num_threads();

// The cores that this process may use, given its affinity and its cgroup's quota.
int usable_cores();

// The vector code in use: "baseline", "avx2" or "avx512". LOCKSTEP_ISA overrides the choice.
const char* cpu_variant();

}  // namespace lockstep
