// Device memory is one range of addresses that faults unless a stream is running. Fresh memory
// reads as NaN, addresses are never used twice, and a guard follows each allocation.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "tests/emulator/emulator.h"
#include "tests/emulator/sanitizer.h"

namespace emulator {
namespace {

constexpr size_t kArenaBytes = size_t{64} << 30;
constexpr size_t kContextBytes = size_t{16} << 20;
constexpr size_t kHugePageBytes = size_t{2} << 20;
constexpr size_t kGuardBytes = 256;
constexpr int kUnwritten = 0xFF;

struct Allocation {
  size_t bytes;
  bool pinned;
};

// In huge pages, if there are any: changing the protection takes time for each page.
std::byte* map_arena() {
  void* start =
      mmap(nullptr, kArenaBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) die("no addresses for device memory");
  madvise(start, kArenaBytes, MADV_HUGEPAGE);
  return static_cast<std::byte*>(start) + -reinterpret_cast<uintptr_t>(start) % kHugePageBytes;
}

struct Memory {
  std::mutex mutex;  // For `allocations`, which calls read before they take the emulator's lock.
  std::map<const std::byte*, Allocation, std::greater<>> allocations;
  std::byte* arena = map_arena();
  size_t arena_used = 0, in_use = kContextBytes;
  int accessors = 0;
};

Memory& memory() {
  static Memory& all = *new Memory;
  return all;
}

void protect_arena(int protection) {
  const size_t pages = memory().arena_used / kHugePageBytes + 1;
  if (mprotect(memory().arena, pages * kHugePageBytes, protection) != 0) die("mprotect failed");
}

void check_guards() {
  static const std::vector<unsigned char>& intact =
      *new std::vector<unsigned char>(kGuardBytes, kUnwritten);
  const std::lock_guard lock(memory().mutex);
  for (const auto& [start, allocation] : memory().allocations) {
    if (allocation.pinned) continue;
    unpoison(start + allocation.bytes, kGuardBytes);
    if (std::memcmp(start + allocation.bytes, intact.data(), kGuardBytes) != 0) {
      die("a write beyond the end of an allocation");
    }
    poison(start + allocation.bytes, kGuardBytes);
  }
}

void remember(void* start, Allocation allocation) {
  const std::lock_guard lock(memory().mutex);
  memory().allocations[static_cast<std::byte*>(start)] = allocation;
}

size_t forget(void* start, bool pinned) {
  const std::lock_guard lock(memory().mutex);
  const auto found = memory().allocations.find(static_cast<std::byte*>(start));
  if (found == memory().allocations.end() || found->second.pinned != pinned) {
    die("freeing what was not allocated so");
  }
  return memory().allocations.extract(found).mapped().bytes;
}

}  // namespace

DeviceAccess::DeviceAccess() {
  if (memory().accessors++ == 0) protect_arena(PROT_READ | PROT_WRITE);
}

DeviceAccess::~DeviceAccess() {
  if (--memory().accessors > 0) return;
  check_guards();
  protect_arena(PROT_NONE);
}

bool is_cuda_memory(const void* pointer, size_t bytes) {
  const auto* start = static_cast<const std::byte*>(pointer);
  const std::lock_guard lock(memory().mutex);
  const auto found = memory().allocations.lower_bound(start);
  return found != memory().allocations.end() && start + bytes <= found->first + found->second.bytes;
}

void require_reachable(const void* pointer, size_t bytes, const char* role) {
  if (pointer != nullptr && !is_cuda_memory(pointer, bytes)) {
    die(std::string(role) + " is not within device or pinned memory");
  }
}

void refuse_host_pointers(const void* members, size_t bytes) {
  // Smaller words are sizes. A pair of 32-bit sizes can also seem to point into AddressSanitizer's
  // vast shadow, above which its heap and the stacks lie.
  const uintptr_t lowest_pointer = uintptr_t{1} << (has_sanitizer() ? 45 : 40);
  constexpr uintptr_t kPageBytes = 4096;
  for (size_t offset = 0; offset < bytes; offset += sizeof(void*)) {
    std::byte* word = nullptr;
    std::memcpy(&word, static_cast<const std::byte*>(members) + offset, sizeof word);
    const auto address = reinterpret_cast<uintptr_t>(word);
    if (address < lowest_pointer || is_cuda_memory(word, 0)) continue;
    const bool is_mapped = msync(word - address % kPageBytes, 1, MS_ASYNC) == 0;
    if (is_mapped)
      die("a kernel's argument holds a host pointer at byte " + std::to_string(offset));
  }
}

}  // namespace emulator

using emulator::memory;

cudaError_t cudaMalloc(void** out, size_t bytes) {
  const auto lock = emulator::begin_call();
  if (bytes > emulator::kCardBytes - memory().in_use) return cudaErrorMemoryAllocation;
  std::byte* start = memory().arena + memory().arena_used;
  memory().arena_used += (bytes + emulator::kGuardBytes + 255) / 256 * 256;
  memory().in_use += bytes;
  const emulator::DeviceAccess access;
  std::memset(start, emulator::kUnwritten, bytes + emulator::kGuardBytes);
  emulator::remember(start, {bytes, false});
  *out = start;
  return cudaSuccess;
}

cudaError_t cudaFree(void* start) {
  auto lock = emulator::begin_call();
  if (const cudaError_t status = emulator::finish_all_streams(lock)) return status;
  const size_t bytes = emulator::forget(start, false);
  memory().in_use -= bytes;
  const emulator::DeviceAccess access;
  std::memset(start, emulator::kUnwritten, bytes);
  emulator::poison(start, bytes);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** out, size_t bytes, unsigned) {
  const auto lock = emulator::begin_call();
  *out = std::aligned_alloc(256, (bytes + 255) / 256 * 256);
  std::memset(*out, emulator::kUnwritten, bytes);
  emulator::remember(*out, {bytes, true});
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* start) {
  auto lock = emulator::begin_call();
  if (const cudaError_t status = emulator::finish_all_streams(lock)) return status;
  emulator::forget(start, true);
  std::free(start);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned) {
  const auto lock = emulator::begin_call();
  emulator::remember(start, {bytes, true});
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* start) {
  const auto lock = emulator::begin_call();
  emulator::forget(start, true);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  const auto lock = emulator::begin_call();
  *total = emulator::kCardBytes;
  *available = *total - memory().in_use;
  return cudaSuccess;
}

// Lockstep promises to copy through pinned memory, so pageable memory is refused.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  emulator::require_reachable(to, bytes, "a copy's target");
  emulator::require_reachable(from, bytes, "a copy's source");
  const auto lock = emulator::begin_call();
  return emulator::enqueue(stream, [=] {
    std::memcpy(to, from, bytes);
    return true;
  });
}
