#pragma once

// A stand-in for GPUs, for tests only: it runs the real .cu files and the real host code on the
// CPU, as unkindly as CUDA's rules allow. It says nothing about speed or a real card's rounding.
//
//   EMULATOR_GPUS=N         How many cards the machine has (2). CUDA_VISIBLE_DEVICES applies.
//   EMULATOR_ORDER=reverse  Threads and blocks run backwards, and streams that nobody waits for run
//                           first. By default a stream runs only as far as someone needs.
//   EMULATOR_FAULT=NAME     Something is wrong: see has_fault's callers. With wrong_KERNEL,
//                           that kernel's first block does nothing, or that library's sums are off.
//
// Each context that a process creates is announced on standard error.

#include <cuda_runtime.h>

#include <mutex>
#include <string>
#include <string_view>
#include <vector>

// Saves the callee-saved registers and the stack pointer to `from`, and continues at `to`.
extern "C" void emulator_switch_stack(void** from, void** to);

namespace emulator {

constexpr size_t kCardBytes = size_t{512} << 20;

[[noreturn]] void die(const std::string& broken_rule);
bool has_fault(std::string_view name);
bool runs_in_reverse();

// The lock on all of the emulator's state.
using Lock = std::unique_lock<std::mutex>;
Lock lock_state();
// Also gives the calling thread's current device a context, as nearly every CUDA call does.
Lock begin_call();
// False until this thread has made such a call, whichever device cudaGetDevice names.
bool thread_has_context();

// As the machine numbers it, whatever CUDA_VISIBLE_DEVICES says.
int current_card();
int current_capability();

// ---- Memory

bool is_cuda_memory(const void* pointer, size_t bytes);
// Device memory faults unless one of these lives.
class DeviceAccess {
 public:
  DeviceAccess();
  ~DeviceAccess();
  DeviceAccess(const DeviceAccess&) = delete;
  DeviceAccess& operator=(const DeviceAccess&) = delete;
};

// ---- Streams

// Returns false to be tried again later. `owner` marks work that other processes may wait for.
using Work = std::function<bool()>;
cudaError_t enqueue(cudaStream_t stream, Work work, const void* owner = nullptr);
bool is_capturing(cudaStream_t stream);
// Runs what it can of the owner's oldest work, and of all that must come before it. False if
// it had none.
bool advance_owner(const void* owner);
// Waits for all streams, as freeing memory does.
cudaError_t finish_all_streams(Lock& lock);

// ---- Kernels

constexpr size_t kMostSharedBytes = size_t{99} << 10;  // The least among cards with bf16.

// The kernels and library calls that `work` launches, in order. Names lack their "_kernel".
std::vector<std::string> launches_of(const std::function<void()>& work);
// For that list. Returns whether a fault is planted in this launch.
bool note_launch(const std::string& name);

void run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);
void begin_block(size_t dynamic_shared_bytes);
void end_thread();

}  // namespace emulator
