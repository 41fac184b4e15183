// The CPU back end: chooses the vector code that this processor can run, and fills the table.
#include "lockstep/kernels/detail/backend.h"

#include <cstdlib>
#include <string>

#include "lockstep/kernels/cpu/parts.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/os/system.h"

namespace lockstep {
namespace {

using namespace kernels;

struct Variant {
  const char* name;
  bool runs_here;
  void (*add_kernels)(Table&);
};

// `source` is where the name came from, for the error.
Variant variant_named(std::string_view asked, const char* source) {
  const Variant best_first[] = {
#ifdef LOCKSTEP_X86_VARIANTS
      {"avx512", __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"),
       cpu::avx512::add_vector_kernels},
      {"avx2", __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"),
       cpu::avx2::add_vector_kernels},
#endif
      {"baseline", true, cpu::baseline::add_vector_kernels},
  };
  std::string choices = "auto";
  for (const Variant& variant : best_first) {
    if (!variant.runs_here) continue;
    if (asked == "auto" || asked == variant.name) return variant;
    choices += std::string(", ") + variant.name;
  }
  fail<InputError>("{} is \"{}\", but on this processor it must be one of: {}", source, asked,
                   choices);
}

struct CpuKernels {
  CpuKernels() {
    cpu::add_strided_kernels(table);
    cpu::add_indexing_kernels(table);
    cpu::add_noise_kernel(table);
    const char* asked = std::getenv("LOCKSTEP_ISA");
    use(variant_named(asked != nullptr && *asked != '\0' ? asked : "auto", "LOCKSTEP_ISA"));
  }

  void use(const Variant& variant) {
    variant.add_kernels(table);
    variant_name = variant.name;
  }

  Table table{};
  const char* variant_name = nullptr;
};

CpuKernels& cpu_kernels() {
  static CpuKernels kernels;
  return kernels;
}

thread_local IndexFault cpu_fault{};

class CpuRuntime final : public Runtime {
 public:
  void* allocate(size_t bytes) override { return cpu::allocate_pages(bytes); }
  void release(void* memory) noexcept override { std::free(memory); }
  size_t free_bytes() override { return cpu::free_memory(); }
  void upload(void* device, const void* host, size_t bytes) override {
    std::memcpy(device, host, bytes);
  }
  void download(void* host, const void* device, size_t bytes) override {
    std::memcpy(host, device, bytes);
  }
  void synchronize() override { raise_fault(cpu_fault); }
};

// Out of line, so that the lookup, which every kernel and allocation makes, saves no registers.
[[gnu::cold, gnu::noinline]] const Backend* start_on_this_thread() {
  static Runtime& runtime = *new CpuRuntime;
  // Per thread, so that each sees only its own faults.
  thread_local const Backend backend{cpu_kernels().table, runtime, {.fault = &cpu_fault}};
  return &backend;
}

}  // namespace

const char* cpu_variant() { return cpu_kernels().variant_name; }

void kernels::use_cpu_variant(std::string_view name) {
  if (name != cpu_variant()) cpu_kernels().use(variant_named(name, "the instruction set"));
}

const kernels::Backend& kernels::cpu_backend() {
  thread_local const Backend* backend = nullptr;
  if (backend == nullptr) backend = start_on_this_thread();
  return *backend;
}

}  // namespace lockstep
