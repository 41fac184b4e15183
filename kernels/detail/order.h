#pragma once

#include "lockstep/kernels/detail/elementwise.h"

namespace lockstep::kernels {

// The order in which the sort kernels put the columns of one row. Equal values keep their places,
// so no two columns tie, and every algorithm gives the same answer.
template <class T>
struct ColumnOrder {
  const T* row;
  bool descending;

  static LOCKSTEP_INLINE bool is_below(T a, T b) { return is_number(a) && !(b <= a); }

  LOCKSTEP_INLINE bool operator()(int64_t i, int64_t j) const {
    const T a = row[descending ? j : i], b = row[descending ? i : j];
    return i < j ? !is_below(b, a) : is_below(a, b);
  }
};

}  // namespace lockstep::kernels
