// Kernels that find or follow indices.
#include <cmath>

#include "lockstep/kernels/cpu/parts.h"
#include "lockstep/kernels/cpu/threads.h"

namespace lockstep::kernels::cpu {
namespace {

void argmax(const Context&, Extent extent, const float* x, int64_t* out) {
  parallel_for(extent.outer * extent.inner, extent.length, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const float* values = x + i / extent.inner * extent.length * extent.inner + i % extent.inner;
      int64_t best = 0;
      for (int64_t j = 1; j < extent.length && !std::isnan(values[best * extent.inner]); ++j) {
        if (!(values[j * extent.inner] <= values[best * extent.inner])) best = j;
      }
      out[i] = best;
    }
  });
}

void gather_rows(const Context& context, Rows picked, int64_t table_rows, const void* table,
                 const int64_t* indices, void* out) {
  for (int64_t i = 0; i < picked.count; ++i) {
    if (is_out_of_range(context, IndexFault::row, indices[i], table_rows)) continue;
    std::memcpy(static_cast<char*>(out) + i * picked.width,
                static_cast<const char*>(table) + indices[i] * picked.width, picked.width);
  }
}

void scatter_add_rows(const Context& context, Rows picked, int64_t table_rows,
                      const float* __restrict rows, const int64_t* indices,
                      float* __restrict table) {
  for (int64_t i = 0; i < picked.count; ++i) {
    const int64_t row = indices[i];
    if (is_out_of_range(context, IndexFault::row, row, table_rows)) continue;
    for (int64_t j = 0; j < picked.width; ++j)
      table[row * picked.width + j] += rows[i * picked.width + j];
  }
}

}  // namespace

bool is_out_of_range(const Context& context, IndexFault::Kind kind, int64_t index, int64_t limit) {
  if (index >= 0 && index < limit) return false;
  if (context.fault->kind == IndexFault::none) *context.fault = {kind, index, limit};
  return true;
}

void add_indexing_kernels(Table& table) {
  table.argmax = argmax;
  table.gather_rows = gather_rows;
  table.scatter_add_rows = scatter_add_rows;
}

}  // namespace lockstep::kernels::cpu
