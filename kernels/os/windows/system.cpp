#include "lockstep/kernels/os/system.h"

#include <malloc.h>

#include <bit>

#include "lockstep/kernels/device.h"
#include "lockstep/kernels/os/windows/win32.h"

namespace lockstep {
namespace {

MEMORYSTATUSEX memory_status() {
  MEMORYSTATUSEX status{.dwLength = sizeof status};
  GlobalMemoryStatusEx(&status);
  return status;
}

}  // namespace

int usable_cores() {
  DWORD_PTR allowed = 0, all = 0;
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
  // A mask tells of 64 cores at most.
  return allowed == all ? os::online_cores() : std::popcount(allowed);
}

namespace kernels::cpu {

void* allocate_pages(size_t bytes) {
  // The page file would grant more, and the machine would crawl.
  if (bytes >= (2 << 20) && bytes > memory_status().ullTotalPhys) return nullptr;
  return _aligned_malloc(bytes, 256);
}

void free_pages(void* memory) { _aligned_free(memory); }

size_t free_memory() { return memory_status().ullAvailPhys; }

}  // namespace kernels::cpu
}  // namespace lockstep
