// The CPU back end: chooses the vector code that this processor can run, and fills the table.
#include "lockstep/kernels/detail/backend.h"

#include <atomic>
#include <cstdlib>
#include <string>

#include "lockstep/kernels/cpu/parts.h"
#include "lockstep/kernels/cpu/rounding.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/os/system.h"
#include "lockstep/kernels/portable.h"

#ifdef LOCKSTEP_X86_VARIANTS
#include "lockstep/kernels/cpu/features.h"
#endif

namespace lockstep {
namespace {

using namespace kernels;

struct Variant {
  const char* name;
  bool runs_here;
  void (*add_kernels)(Table&);
  bool fuses = true;  // All variants whose multiply-add rounds once give the same bits.
};

#if defined(__FMA__) || defined(__aarch64__)
constexpr Variant kBaseline{"baseline", true, cpu::baseline::add_vector_kernels};
#else
constexpr Variant kBaseline{"baseline", true, cpu::baseline::add_vector_kernels, false};
#endif
#ifdef LOCKSTEP_FUSED_VARIANT
constexpr Variant kFusedBaseline{"baseline", true, cpu::fused::add_vector_kernels};
#else
constexpr Variant kFusedBaseline = kBaseline;
#endif

// `source` is where the name came from, for the error.
Variant variant_named(std::string_view asked, const char* source) {
  const Variant best_first[] = {
#ifdef LOCKSTEP_X86_VARIANTS
      {"avx512", cpu::has_avx512(), cpu::avx512::add_vector_kernels},
      {"avx2", cpu::has_avx2(), cpu::avx2::add_vector_kernels},
#endif
      kBaseline,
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

struct VariantTable {
  VariantTable() {
    cpu::add_strided_kernels(table);
    cpu::add_indexing_kernels(table);
    cpu::add_noise_kernel(table);
  }

  void use(const Variant& chosen) {
    chosen.add_kernels(table);
    variant = chosen;
  }

  Table table{};
  Variant variant{};
};

std::atomic<int> portable_scopes = 0;
bool is_in_portable_scope() { return portable_scopes.load(std::memory_order_relaxed) > 0; }

// Two tables, so that a scope may begin and end while other threads run kernels.
struct CpuKernels {
  CpuKernels() {
    const char* asked = std::getenv("LOCKSTEP_ISA");
    use(variant_named(asked != nullptr && *asked != '\0' ? asked : "auto", "LOCKSTEP_ISA"));
  }

  void use(const Variant& variant) {
    usual.use(variant);
    in_scope.use(variant.fuses ? variant : kFusedBaseline);
  }
  const Variant& current() const { return (is_in_portable_scope() ? in_scope : usual).variant; }

  VariantTable usual, in_scope;
};

CpuKernels& cpu_kernels() {
  static CpuKernels kernels;
  return kernels;
}

thread_local IndexFault cpu_fault{};

class CpuRuntime final : public Runtime {
 public:
  void* allocate(size_t bytes) override { return cpu::allocate_pages(bytes); }
  void release(void* memory) noexcept override { cpu::free_pages(memory); }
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
  thread_local const Backend backends[] = {
      {cpu_kernels().usual.table, runtime, {.fault = &cpu_fault}},
      {cpu_kernels().in_scope.table, runtime, {.fault = &cpu_fault}}};
  return backends;
}

}  // namespace

const char* cpu_variant() { return cpu_kernels().current().name; }

void kernels::use_cpu_variant(std::string_view name) {
  cpu_kernels().use(variant_named(name, "the instruction set"));
}

bool kernels::cpu::fuses() { return cpu_kernels().current().fuses; }
void kernels::cpu::fall_back_to_baseline() {
  if (cpu_kernels().usual.variant.add_kernels != kBaseline.add_kernels)
    cpu_kernels().usual.use(kBaseline);
}

portable::KernelScope::KernelScope() { ++portable_scopes; }
portable::KernelScope::~KernelScope() { --portable_scopes; }

const kernels::Backend& kernels::cpu_backend() {
  thread_local const Backend* backends = nullptr;
  if (backends == nullptr) backends = start_on_this_thread();
  return backends[is_in_portable_scope() ? 1 : 0];
}

}  // namespace lockstep
