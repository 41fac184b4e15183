#pragma once

#include <cstddef>

// What the operating system knows of cores and memory. usable_cores is defined beside these.
namespace lockstep::kernels::cpu {

// Aligned to 256 bytes. Null if there is not that much memory.
void* allocate_pages(size_t bytes);
void free_pages(void* memory);
size_t free_memory();

}  // namespace lockstep::kernels::cpu
