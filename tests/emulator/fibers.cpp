// A block's threads are fibers. Each warp runs as far ahead of the others as barriers allow, and
// each lane as far ahead as shuffles allow, so that a missing barrier shows.
#include <sys/mman.h>

#include "tests/emulator/emulator.h"
#include "tests/emulator/sanitizer.h"

asm(R"(
  .pushsection .text
  .globl emulator_switch_stack
emulator_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

namespace emulator {
namespace {

constexpr unsigned kLanes = 32;
constexpr size_t kFiberStackBytes = size_t{64} << 10;

enum class FiberState { runnable, at_shuffle, at_barrier, finished };

struct Fiber {
  void* stack_pointer = nullptr;
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  FiberState state = FiberState::finished;
  int barrier_line = 0;
  uint32_t word = 0;
};

Fiber fibers[1024], scheduler;
uint32_t shared_words[kLanes];
const std::function<void()>* kernel_thread = nullptr;

// AddressSanitizer must be told of each change of stack.
void note_arrival(void* fake_stack, bool in_fiber) {
  if (__sanitizer_finish_switch_fiber == nullptr) return;
  __sanitizer_finish_switch_fiber(fake_stack, in_fiber ? &scheduler.stack : nullptr,
                                  in_fiber ? &scheduler.stack_bytes : nullptr);
}

void switch_fiber(Fiber& from, Fiber& to) {
  void* fake_stack = nullptr;
  if (__sanitizer_start_switch_fiber != nullptr) {
    __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
  }
  emulator_switch_stack(&from.stack_pointer, &to.stack_pointer);
  note_arrival(fake_stack, &from != &scheduler);
}

void pause_fiber(FiberState state) {
  fibers[threadIdx.x].state = state;
  switch_fiber(fibers[threadIdx.x], scheduler);
}

void fiber_main() {
  note_arrival(nullptr, true);
  for (;;) {
    (*kernel_thread)();
    end_thread();
    pause_fiber(FiberState::finished);
  }
}

void create_fiber(unsigned thread) {
  auto* stack = static_cast<std::byte*>(
      mmap(nullptr, kFiberStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (stack == MAP_FAILED || mprotect(stack, 4096, PROT_NONE) != 0) die("no memory for a fiber");
  // Staggered, or the tops of all stacks would compete for the same cache sets.
  void** frame = reinterpret_cast<void**>(stack + kFiberStackBytes - thread % 64 * 64) - 8;
  frame[6] = reinterpret_cast<void*>(fiber_main);
  fibers[thread] = {frame, stack, kFiberStackBytes, FiberState::runnable};
}

unsigned in_order(unsigned i, unsigned count) {
  static const bool reverse = runs_in_reverse();
  return reverse ? count - 1 - i : i;
}

void run_warp(unsigned first) {
  for (;;) {
    unsigned shuffling = 0;
    for (unsigned i = 0; i < kLanes; ++i) {
      threadIdx.x = first + in_order(i, kLanes);
      Fiber& fiber = fibers[threadIdx.x];
      if (fiber.state == FiberState::runnable) switch_fiber(scheduler, fiber);
      shuffling += fiber.state == FiberState::at_shuffle;
    }
    if (shuffling == 0) return;
    if (shuffling != kLanes) die("a shuffle or ballot that not all 32 lanes reach");
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      shared_words[lane] = fibers[first + lane].word;
      fibers[first + lane].state = FiberState::runnable;
    }
  }
}

void run_block(unsigned threads) {
  for (;;) {
    for (unsigned thread = 0; thread < threads; ++thread)
      fibers[thread].state = FiberState::runnable;
    for (unsigned i = 0; i < threads / kLanes; ++i)
      run_warp(in_order(i, threads / kLanes) * kLanes);
    const Fiber& first = fibers[0];
    for (unsigned thread = 1; thread < threads; ++thread) {
      if (fibers[thread].state != first.state ||
          (first.state == FiberState::at_barrier &&
           fibers[thread].barrier_line != first.barrier_line)) {
        die("a __syncthreads that not all threads of the block reach");
      }
    }
    if (first.state == FiberState::finished) return;
  }
}

}  // namespace

void block_barrier(int line) {
  fibers[threadIdx.x].barrier_line = line;
  pause_fiber(FiberState::at_barrier);
}

const uint32_t* share_in_warp(unsigned mask, uint32_t word) {
  if (mask != 0xFFFFFFFF) die("only shuffles of whole warps are emulated");
  fibers[threadIdx.x].word = word;
  pause_fiber(FiberState::at_shuffle);
  return shared_words;
}

void run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  const dim3 grid = config.gridDim;
  const unsigned threads = config.blockDim.x;
  for (unsigned i = 0; i < threads; ++i) {
    if (fibers[i].stack == nullptr) create_fiber(i);
  }
  kernel_thread = &thread;
  gridDim = grid;
  for (unsigned i = 0; i < grid.x * grid.y; ++i) {
    const unsigned block = in_order(i, grid.x * grid.y);
    blockIdx = {block % grid.x, block / grid.x, 0};
    begin_block(config.dynamicSmemBytes);
    run_block(threads);
  }
}

}  // namespace emulator
