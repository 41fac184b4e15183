#pragma once

#include <cstddef>
#include <cstdint>

namespace lockstep::kernels::cpu {

// Elements of simple work below which waking another thread does not pay.
constexpr int64_t kGrain = 1 << 15;

using RangeFunction = void (*)(const void* closure, int64_t begin, int64_t end);
void run_in_parallel(int64_t count, int64_t parts, RangeFunction function, const void* closure);

// Calls body(begin, end) on ranges that tile [0, count), where an item is worth `cost` elements.
// The cuts depend on the thread count, so no item's result may depend on them.
template <class Body>
void parallel_for(int64_t count, int64_t cost, const Body& body) {
  const int64_t parts = count * cost / kGrain;
  if (parts < 2 || count < 2) return body(int64_t{0}, count);
  run_in_parallel(
      count, parts,
      [](const void* closure, int64_t begin, int64_t end) {
        (*static_cast<const Body*>(closure))(begin, end);
      },
      &body);
}

// A thread's working memory. Each kind is one aligned buffer, which grows to the largest request
// and loses its contents when it does.
enum class Scratch : uint8_t {
  gemm,    // Packed operands.
  task,    // Within one range of a parallel_for.
  shared,  // The calling thread's, for all ranges.
};
float* scratch(Scratch kind, int64_t floats);

}  // namespace lockstep::kernels::cpu
