#include "lockstep/kernels/os/system.h"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <string>
#include <thread>

#include "lockstep/kernels/device.h"

namespace lockstep {
namespace {

size_t bytes_of_pages(int query) {
  return static_cast<size_t>(sysconf(query)) * static_cast<size_t>(sysconf(_SC_PAGESIZE));
}

#if defined(__linux__) && !defined(LOCKSTEP_PORTABLE)

constexpr int kFreePagesQuery = _SC_AVPHYS_PAGES;

// The tightest CPU quota on this process's cgroup or its parents, in cores.
double cgroup_cores() {
  double cores = INFINITY, quota = 0, period = 0;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    if (!line.starts_with("0::/")) continue;
    for (std::string path = line.substr(3) + "/"; !path.empty();) {
      path.resize(path.rfind('/'));
      if (std::ifstream("/sys/fs/cgroup" + path + "/cpu.max") >> quota >> period) {
        cores = std::min(cores, quota / period);
      }
    }
  }
  if (std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota && quota > 0 &&
      std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period) {
    cores = std::min(cores, quota / period);
  }
  return cores;
}

double allowed_cores() {
  cpu_set_t set;
  const bool known = sched_getaffinity(0, sizeof set, &set) == 0;
  return std::min<double>(known ? CPU_COUNT(&set) : std::thread::hardware_concurrency(),
                          cgroup_cores());
}

void ask_for_huge_pages(void* memory, size_t bytes) { madvise(memory, bytes, MADV_HUGEPAGE); }

#else

constexpr int kFreePagesQuery = _SC_PHYS_PAGES;
double allowed_cores() { return std::thread::hardware_concurrency(); }
void ask_for_huge_pages(void*, size_t) {}

#endif

}  // namespace

int usable_cores() { return std::max(static_cast<int>(std::lround(allowed_cores())), 1); }

namespace kernels::cpu {

void* allocate_pages(size_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  const bool is_huge = bytes >= kHugePage;
  // The system might grant more than it has, and kill the process when that is used.
  if (is_huge && bytes > bytes_of_pages(_SC_PHYS_PAGES)) return nullptr;
  void* memory = nullptr;
  if (posix_memalign(&memory, is_huge ? kHugePage : 256, bytes) != 0) return nullptr;
  if (is_huge) ask_for_huge_pages(memory, bytes);
  return memory;
}

void free_pages(void* memory) { std::free(memory); }

size_t free_memory() { return bytes_of_pages(kFreePagesQuery); }

}  // namespace kernels::cpu
}  // namespace lockstep
