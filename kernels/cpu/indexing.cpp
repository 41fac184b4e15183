// Kernels that find or follow indices.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "lockstep/kernels/cpu/parts.h"
#include "lockstep/kernels/cpu/threads.h"
#include "lockstep/kernels/detail/order.h"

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

template <class T>
void sort_rows(const Sort& sort, const T* x, int64_t* order) {
  const int64_t width = sort.rows.width;
  parallel_for(sort.rows.count, 16 * width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const ColumnOrder<T> precedes{x + row * width, sort.descending};
      int64_t* first = order + row * width;
      std::iota(first, first + width, 0);
      if (sort.wanted < width) {
        std::partial_sort(first, first + sort.wanted, first + width, precedes);
      } else {
        std::sort(first, first + width, precedes);
      }
    }
  });
}

void sort(const Context&, const Sort& sort, const void* x, int64_t* order, int64_t*) {
  if (sort.dtype == DType::f32) return sort_rows(sort, static_cast<const float*>(x), order);
  sort_rows(sort, static_cast<const int64_t*>(x), order);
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
  table.sort = sort;
  table.gather_rows = gather_rows;
  table.scatter_add_rows = scatter_add_rows;
}

}  // namespace lockstep::kernels::cpu
