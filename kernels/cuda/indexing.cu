// Rows picked by index, as in an embedding.
#include "lockstep/kernels/cuda/launch.cuh"

namespace lockstep::kernels::cuda {
namespace {

template <class T>
LOCKSTEP_KERNEL gather_kernel(Rows picked, int64_t table_rows, const T* table,
                              const int64_t* indices, T* out, IndexFault* fault) {
  for (const int64_t n : jobs(quad_count(picked))) {
    const QuadPlace at = place_quad(picked, n);
    const int64_t index = indices[at.row];
    Quad<T> quad{};
    if (index >= 0 && index < table_rows) {
      quad = load(table + index * picked.width + at.column, at.left);
    } else if (at.column == 0) {
      note_fault(fault, IndexFault::row, index, table_rows);
    }
    store(out + at.offset, at.left, quad);
  }
}

template <class T>
void gather_as(const Context& context, Rows picked, int64_t table_rows, const void* table,
               const int64_t* indices, void* out) {
  picked.width /= sizeof(T);
  launch(context, quad_count(picked), gather_kernel<T>, picked, table_rows,
         static_cast<const T*>(table), indices, static_cast<T*>(out), context.fault);
}

void gather_rows(const Context& context, Rows picked, int64_t table_rows, const void* table,
                 const int64_t* indices, void* out) {
  const bool in_words =
      (reinterpret_cast<uintptr_t>(table) | reinterpret_cast<uintptr_t>(out) | picked.width) % 4 ==
      0;
  (in_words ? gather_as<uint32_t> : gather_as<uint8_t>)(context, picked, table_rows, table, indices,
                                                        out);
}

constexpr int kScatterColumns = 4 * kWarp;

// A bit for each of the 32 rows from `first` that lies before `limit` and has this index.
LOCKSTEP_DEVICE unsigned rows_with_index(const int64_t* indices, int64_t first, int64_t limit,
                                         int64_t index) {
  const int64_t row = first + threadIdx.x % kWarp;
  return __ballot_sync(kAllLanes, row < limit && indices[row] == index);
}

// A warp takes a strip of one row. The first row with an index adds all that have it, in order, and
// the others do nothing: no two warps write the same place.
LOCKSTEP_KERNEL scatter_add_kernel(Rows picked, int64_t table_rows, const float* rows,
                                   const int64_t* indices, float* table, IndexFault* fault) {
  const int64_t strips = ceil_div(picked.width, kScatterColumns);
  for (const int64_t job : jobs(picked.count * strips, kWarp)) {
    const int64_t row = job / strips, index = indices[row];
    const int64_t column = job % strips * kScatterColumns + threadIdx.x % kWarp * 4;
    if (index < 0 || index >= table_rows) {
      if (column == 0) note_fault(fault, IndexFault::row, index, table_rows);
      continue;
    }
    bool is_first = true;
    for (int64_t first = 0; first < row && is_first; first += kWarp) {
      is_first = rows_with_index(indices, first, row, index) == 0;
    }
    if (!is_first) continue;

    const int64_t left = picked.width - column;
    float* target = table + index * picked.width + column;
    Quad<float> sum = load(target, left);
    for (int64_t first = row; first < picked.count; first += kWarp) {
      for (unsigned found = rows_with_index(indices, first, picked.count, index); found != 0;
           found &= found - 1) {
        const Quad<float> term =
            load(rows + (first + __ffs(found) - 1) * picked.width + column, left);
        for (int i = 0; i < 4; ++i) sum[i] += term[i];
      }
    }
    store(target, left, sum);
  }
}

void scatter_add_rows(const Context& context, Rows picked, int64_t table_rows, const float* rows,
                      const int64_t* indices, float* table) {
  constexpr int64_t kRowsPerLaunch = 2048;  // The search is quadratic within a launch.
  for (int64_t first = 0; first < picked.count; first += kRowsPerLaunch) {
    const Rows part{smaller(kRowsPerLaunch, picked.count - first), picked.width};
    launch(context, part.count * ceil_div(part.width, kScatterColumns) * kWarp, scatter_add_kernel,
           part, table_rows, rows + first * part.width, indices + first, table, context.fault);
  }
}

}  // namespace

void add_indexing(Table& table) {
  table.gather_rows = gather_rows;
  table.scatter_add_rows = scatter_add_rows;
}

}  // namespace lockstep::kernels::cuda
