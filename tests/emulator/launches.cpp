// Kernel launches: their limits, their names, and a log of them.
#include <cxxabi.h>
#include <elf.h>

#include <cstdlib>
#include <fstream>
#include <map>
#include <memory>

#include "tests/emulator/emulator.h"

namespace emulator {
namespace {

constexpr size_t kDefaultSharedBytes = size_t{48} << 10;

std::vector<std::string>* open_log = nullptr;

size_t& allowed_shared_bytes(const void* kernel) {
  static auto& allowed = *new std::map<const void*, size_t>;
  return allowed.try_emplace(kernel, kDefaultSharedBytes).first->second;
}

template <class T>
std::vector<T> read_array(std::ifstream& file, size_t offset, size_t bytes) {
  std::vector<T> items(bytes / sizeof(T));
  file.seekg(static_cast<std::streamoff>(offset));
  file.read(reinterpret_cast<char*>(items.data()), static_cast<std::streamsize>(bytes));
  return items;
}

// The mangled names of this program's kernels, by address. They have internal linkage, so only the
// file's own symbol table knows them.
std::map<uintptr_t, std::string> read_kernel_symbols() {
  std::ifstream file("/proc/self/exe", std::ios::binary);
  const Elf64_Ehdr header = read_array<Elf64_Ehdr>(file, 0, sizeof header).at(0);
  const auto sections =
      read_array<Elf64_Shdr>(file, header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
  std::map<uintptr_t, std::string> found, placed;
  uintptr_t base = 0;
  for (const Elf64_Shdr& table : sections) {
    if (table.sh_type != SHT_SYMTAB) continue;
    const Elf64_Shdr& strings = sections.at(table.sh_link);
    const auto names = read_array<char>(file, strings.sh_offset, strings.sh_size);
    for (const Elf64_Sym& symbol : read_array<Elf64_Sym>(file, table.sh_offset, table.sh_size)) {
      const std::string_view name = &names.at(symbol.st_name);
      if (name == "emulator_switch_stack")
        base = reinterpret_cast<uintptr_t>(emulator_switch_stack) - symbol.st_value;
      if (name.find("_kernel") != name.npos) found.emplace(symbol.st_value, name);
    }
  }
  for (auto& [offset, name] : found) placed.emplace(base + offset, std::move(name));
  return placed;
}

// Without its namespaces and arguments.
std::string name_of(const void* kernel) {
  static const auto& symbols = *new auto(read_kernel_symbols());
  const auto found = symbols.find(reinterpret_cast<uintptr_t>(kernel));
  if (found == symbols.end()) return "unknown";
  const std::unique_ptr<char, void (*)(void*)> text(
      abi::__cxa_demangle(found->second.c_str(), nullptr, nullptr, nullptr), std::free);
  const std::string whole = text != nullptr ? text.get() : found->second;
  const size_t end = whole.find("_kernel"), begin = whole.rfind(':', end) + 1;
  return whole.substr(begin, end - begin);
}

}  // namespace

std::vector<std::string> launches_of(const std::function<void()>& work) {
  std::vector<std::string> log;
  open_log = &log;
  const std::shared_ptr<void> closer(nullptr, [](void*) { open_log = nullptr; });
  work();
  return log;
}

bool note_launch(const std::string& name) {
  if (open_log != nullptr) open_log->push_back(name);
  return has_fault("wrong_" + name);
}

cudaError_t allow_shared_bytes(const void* kernel, int bytes) {
  const Lock lock = begin_call();
  if (bytes < 0 || static_cast<size_t>(bytes) > kMostSharedBytes) return cudaErrorInvalidValue;
  allowed_shared_bytes(kernel) = bytes;
  return cudaSuccess;
}

int code_version() {
  const Lock lock = begin_call();
  return has_fault("old_build") ? 75 : current_capability();
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   std::function<void()> thread) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (grid.x == 0 || grid.x > INT32_MAX || grid.y == 0 || grid.y > 65535 || block.x == 0 ||
      block.x > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  if (grid.z != 1 || block.y != 1 || block.z != 1 || block.x % 32 != 0) {
    die("only flat blocks of whole warps, in grids of two dimensions, are emulated");
  }
  const Lock lock = begin_call();
  if (config.dynamicSmemBytes > allowed_shared_bytes(kernel)) return cudaErrorInvalidValue;
  static const bool plants_faults = std::getenv("EMULATOR_FAULT") != nullptr;
  if ((open_log != nullptr || plants_faults) && note_launch(name_of(kernel))) {
    thread = [thread = std::move(thread)] {
      if (blockIdx.x > 0) thread();
    };
  }
  return enqueue(config.stream, [=, thread = std::move(thread)] {
    run_grid(config, thread);
    return true;
  });
}

}  // namespace emulator
