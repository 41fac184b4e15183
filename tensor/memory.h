#pragma once

#include <cstddef>
#include <cstdint>

#include "lockstep/kernels/device.h"

namespace lockstep {

struct MemoryStats {
  size_t tensor_bytes = 0;  // Held by live tensors.
  size_t cached_bytes = 0;  // Free, and kept for reuse.
  size_t peak_tensor_bytes = 0;
  int64_t system_allocations = 0;  // A steady training step adds none.
};

// Neither starts a GPU that is not yet in use.
MemoryStats memory_stats(Device device);
void empty_cache(Device device);

}  // namespace lockstep
