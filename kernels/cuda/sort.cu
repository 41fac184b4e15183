// A merge sort of column numbers. Each pass merges sorted runs in pairs. An element's new place is
// its place in its own run plus the number that precede it in the other, so each thread finds one
// by bisection, and no two threads need to talk.
#include "lockstep/kernels/cuda/launch.cuh"
#include "lockstep/kernels/detail/order.h"

namespace lockstep::kernels::cuda {
namespace {

// The first pass, whose runs are single columns, does not read `from`.
template <class T>
LOCKSTEP_KERNEL merge_kernel(Sort sort, const T* x, int64_t run, const int64_t* from, int64_t* to) {
  const int64_t width = sort.rows.width;
  for (const int64_t n : jobs(sort.rows.count * width)) {
    const int64_t place = n % width, start = n - place;
    const ColumnOrder<T> precedes{x + start, sort.descending};
    const int64_t column = run == 1 ? place : from[n];
    const int64_t other = smaller((place / run ^ 1) * run, width);
    int64_t low = other, high = smaller(other + run, width);
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (precedes(run == 1 ? middle : from[start + middle], column)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    to[n - place % (2 * run) + place % run + (low - other)] = column;
  }
}

template <class T>
void merge_sort(const Context& context, const Sort& sort, const void* x, int64_t* order,
                int64_t* spare) {
  int passes = 1;
  while ((int64_t{1} << passes) < sort.rows.width) ++passes;
  for (int pass = 0; pass < passes; ++pass) {
    const bool into_order = (passes - pass) % 2 == 1;  // As the last pass must be.
    launch(context, sort.rows.count * sort.rows.width, merge_kernel<T>, sort,
           static_cast<const T*>(x), int64_t{1} << pass, into_order ? spare : order,
           into_order ? order : spare);
  }
}

void sort(const Context& context, const Sort& sort, const void* x, int64_t* order, int64_t* spare) {
  (sort.dtype == DType::f32 ? merge_sort<float> : merge_sort<int64_t>)(context, sort, x, order,
                                                                       spare);
}

}  // namespace

void add_sort(Table& table) { table.sort = sort; }

}  // namespace lockstep::kernels::cuda
