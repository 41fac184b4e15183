// Sums, extremes and their positions.
#include <limits>

#include "lockstep/kernels/cuda/reduce.cuh"

namespace lockstep::kernels::cuda {
namespace {

template <class T>
struct WriteOrAdd {
  T* data;
  bool accumulate;

  LOCKSTEP_DEVICE void operator()(int64_t index, T value) const {
    data[index] = accumulate ? data[index] + value : value;
  }
};

template <class Op, class T>
void reduce_array(const Context& context, Extent extent, const void* x, void* out,
                  bool accumulate) {
  using Limits = std::numeric_limits<T>;
  T identity = 0;
  if (std::is_same_v<Op, op::Min>)
    identity = Limits::has_infinity ? Limits::infinity() : Limits::max();
  if (std::is_same_v<Op, op::Max>)
    identity = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
  reduce_along<Op>(context, extent, identity, ReadArray<T>{static_cast<const T*>(x), extent},
                   WriteOrAdd<T>{static_cast<T*>(out), accumulate});
}

void reduce(const Context& context, ReduceOps::Id id, Extent extent, DType dtype, const void* x,
            void* out, bool accumulate) {
  ReduceOps::visit(id, [&](auto op) {
    if (dtype == DType::f32) {
      reduce_array<decltype(op), float>(context, extent, x, out, accumulate);
    } else {
      reduce_array<decltype(op), int64_t>(context, extent, x, out, accumulate);
    }
  });
}

struct Candidate {
  int64_t position;
  float value;
  float padding;
};

// NaN beats every number, and of equals the earlier wins.
struct BetterCandidate {
  static LOCKSTEP_DEVICE Candidate value(Candidate a, Candidate b) {
    const bool a_is_nan = a.value != a.value, b_is_nan = b.value != b.value;
    const bool tied = a.value == b.value || (a_is_nan && b_is_nan);
    return (tied ? a.position < b.position : a_is_nan || a.value > b.value) ? a : b;
  }
};

struct ReadCandidate {
  ReadArray<float> array;

  LOCKSTEP_DEVICE Candidate operator()(int64_t outer, int64_t position, int64_t inner) const {
    return {position, array(outer, position, inner), 0};
  }
};

struct WritePosition {
  int64_t* data;

  LOCKSTEP_DEVICE void operator()(int64_t index, Candidate best) const {
    data[index] = best.position;
  }
};

void argmax(const Context& context, Extent extent, const float* x, int64_t* out) {
  reduce_along<BetterCandidate>(context, extent, Candidate{INT64_MAX, -INFINITY, 0},
                                ReadCandidate{{x, extent}}, WritePosition{out});
}

struct ReadQuadOfSquares {
  const float* data;
  int64_t count;

  LOCKSTEP_DEVICE float operator()(int64_t, int64_t n, int64_t) const {
    const Quad<float> x = load(data + 4 * n, count - 4 * n);
    return (x[0] * x[0] + x[1] * x[1]) + (x[2] * x[2] + x[3] * x[3]);
  }
};

void sum_squares(const Context& context, int64_t count, const float* x, Output sum) {
  reduce_along<op::Add>(context, {1, ceil_div(count, 4), 1}, 0.f, ReadQuadOfSquares{x, count},
                        WriteOutput{sum});
}

}  // namespace

void add_reductions(Table& table) {
  table.reduce = reduce;
  table.argmax = argmax;
  table.sum_squares = sum_squares;
}

}  // namespace lockstep::kernels::cuda
