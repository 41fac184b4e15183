// Kernels in which each output depends on one element of each input. A thread takes a quad.
#include "lockstep/kernels/cuda/fast/kernels.h"
#include "lockstep/kernels/cuda/launch.cuh"
#include "lockstep/kernels/detail/philox.h"

namespace lockstep::kernels::cuda {
namespace {

template <int N>
LOCKSTEP_INLINE int64_t walk_quads(const Walk<N>& walk) {
  const int64_t width = walk.size[walk.dims - 1];
  return width == 0 ? 0 : walk.count / width * ceil_div(width, 4);
}

// The n-th quad along a walk's innermost dimension, in each of its tensors.
template <int N>
class WalkQuad {
 public:
  LOCKSTEP_DEVICE WalkQuad(const Walk<N>& walk, int64_t n) {
    const int last = walk.dims - 1;
    const QuadPlace place = last == 0 ? QuadPlace{0, 4 * n, 0, walk.size[0] - 4 * n}
                                      : place_quad({0, walk.size[last]}, n);
    left_ = place.left;
    for (int t = 0; t < N; ++t) {
      stride_[t] = walk.stride[t][last];
      offset_[t] = place.column * stride_[t];
    }
    int64_t rest = place.row;
#pragma unroll 1
    for (int dim = last - 1; dim >= 0; --dim) {
      const int64_t outer = dim == 0 ? 0 : rest / walk.size[dim];
      const int64_t position = rest - outer * walk.size[dim];
      for (int t = 0; t < N; ++t) offset_[t] += position * walk.stride[t][dim];
      rest = outer;
    }
  }

  template <class T>
  LOCKSTEP_DEVICE Quad<T> read(int tensor, const T* data) const {
    return load(data + offset_[tensor], left_, T{}, stride_[tensor]);
  }
  template <class T>
  LOCKSTEP_DEVICE void write(T* data, const Quad<T>& quad) const {
    store(data + offset_[0], left_, quad, stride_[0]);
  }

 private:
  int64_t left_, offset_[N], stride_[N];
};

// Calls `body` with an integer as wide as the dtype, for kernels that only move bits.
template <class Body>
void with_bits_of(DType dtype, Body&& body) {
  if (size_of(dtype) == 1) return body(uint8_t{});
  if (size_of(dtype) == 2) return body(uint16_t{});
  if (size_of(dtype) == 4) return body(uint32_t{});
  body(uint64_t{});
}

template <class T>
LOCKSTEP_KERNEL fill_kernel(Walk<1> walk, int64_t quads, T* out, T value) {
  for (const int64_t n : jobs(quads)) {
    WalkQuad<1>(walk, n).write(out, Quad<T>{{value, value, value, value}});
  }
}

void fill(const Context& context, const Walk<1>& walk, DType dtype, void* out, uint64_t bits) {
  with_bits_of(dtype, [&](auto element) {
    using T = decltype(element);
    const int64_t quads = walk_quads(walk);
    launch(context, quads, fill_kernel<T>, walk, quads, static_cast<T*>(out), static_cast<T>(bits));
  });
}

template <class To, class From>
LOCKSTEP_KERNEL copy_kernel(Walk<2> walk, int64_t quads, To* out, const From* in) {
  for (const int64_t n : jobs(quads)) {
    const WalkQuad<2> at(walk, n);
    at.write(out, converted<To>(at.read(1, in)));
  }
}

template <class To>
void copy_to(const Context& context, const Walk<2>& walk, To* out, DType from, const void* in) {
  with_dtype(from, [&](auto element) {
    using From = decltype(element);
    const int64_t quads = walk_quads(walk);
    launch(context, quads, copy_kernel<To, From>, walk, quads, out, static_cast<const From*>(in));
  });
}

void copy(const Context& context, const Walk<2>& walk, DType to, void* out, DType from,
          const void* in) {
  with_dtype(to, [&](auto element) {
    copy_to(context, walk, static_cast<decltype(element)*>(out), from, in);
  });
}

template <class Op>
LOCKSTEP_KERNEL unary_kernel(float parameter, int64_t count, const float* x, float* y) {
  for (const int64_t n : jobs(ceil_div(count, 4))) {
    Quad<float> quad = load(x + 4 * n, count - 4 * n);
    for (int i = 0; i < 4; ++i) quad[i] = Op::value(quad[i], parameter);
    store(y + 4 * n, count - 4 * n, quad);
  }
}

void unary(const Context& context, UnaryOps::Id id, float parameter, int64_t count, const float* x,
           float* y) {
  UnaryOps::visit(id, [&](auto op) {
    launch(context, ceil_div(count, 4), unary_kernel<decltype(op)>, parameter, count, x, y);
  });
}

template <class Op>
LOCKSTEP_KERNEL unary_backward_kernel(float parameter, int64_t count, const float* kept,
                                      const float* dy, Output dx) {
  for (const int64_t n : jobs(ceil_div(count, 4))) {
    const int64_t left = count - 4 * n;
    const Quad<float> saved = load(kept + 4 * n, left);
    Quad<float> quad = load(dy + 4 * n, left);
    for (int i = 0; i < 4; ++i) quad[i] = Op::gradient(quad[i], saved[i], parameter);
    store(dx, 4 * n, left, quad);
  }
}

void unary_backward(const Context& context, UnaryOps::Id id, float parameter, int64_t count,
                    const float* kept, const float* dy, Output dx) {
  UnaryOps::visit(id, [&](auto op) {
    launch(context, ceil_div(count, 4), unary_backward_kernel<decltype(op)>, parameter, count, kept,
           dy, dx);
  });
}

template <class Op, class Out, class T>
LOCKSTEP_KERNEL binary_kernel(Walk<3> walk, int64_t quads, Out* out, const T* a, const T* b) {
  for (const int64_t n : jobs(quads)) {
    const WalkQuad<3> at(walk, n);
    const Quad<T> x = at.read(1, a), y = at.read(2, b);
    Quad<Out> z;
    for (int i = 0; i < 4; ++i) {
      z[i] = convert<Out>(Op::value(convert<Arithmetic<T>>(x[i]), convert<Arithmetic<T>>(y[i])));
    }
    at.write(out, z);
  }
}

template <class Op, bool kCompares>
void combine(const Context& context, const Walk<3>& walk, DType dtype, void* out, const void* a,
             const void* b) {
  with_dtype(dtype, [&](auto element) {
    using T = decltype(element);
    using Out = std::conditional_t<kCompares, uint8_t, T>;
    if constexpr (!std::is_same_v<Op, op::Div> || !std::is_integral_v<T>) {
      const int64_t quads = walk_quads(walk);
      launch(context, quads, binary_kernel<Op, Out, T>, walk, quads, static_cast<Out*>(out),
             static_cast<const T*>(a), static_cast<const T*>(b));
    }
  });
}

void binary(const Context& context, BinaryOps::Id id, const Walk<3>& walk, DType dtype, void* out,
            const void* a, const void* b) {
  BinaryOps::visit(id,
                   [&](auto op) { combine<decltype(op), false>(context, walk, dtype, out, a, b); });
}

void compare(const Context& context, CompareOps::Id id, const Walk<3>& walk, DType dtype,
             uint8_t* out, const void* a, const void* b) {
  CompareOps::visit(id,
                    [&](auto op) { combine<decltype(op), true>(context, walk, dtype, out, a, b); });
}

template <class T>
LOCKSTEP_KERNEL where_kernel(Walk<4> walk, int64_t quads, T* out, const uint8_t* condition,
                             const T* yes, const T* no) {
  for (const int64_t n : jobs(quads)) {
    const WalkQuad<4> at(walk, n);
    const Quad<uint8_t> chosen = at.read(1, condition);
    const Quad<T> other = at.read(3, no);
    Quad<T> quad = at.read(2, yes);
    for (int i = 0; i < 4; ++i) quad[i] = chosen[i] != 0 ? quad[i] : other[i];
    at.write(out, quad);
  }
}

void where(const Context& context, const Walk<4>& walk, DType dtype, void* out,
           const uint8_t* condition, const void* yes, const void* no) {
  with_bits_of(dtype, [&](auto element) {
    using T = decltype(element);
    const int64_t quads = walk_quads(walk);
    launch(context, quads, where_kernel<T>, walk, quads, static_cast<T*>(out), condition,
           static_cast<const T*>(yes), static_cast<const T*>(no));
  });
}

template <class T, class Out>
LOCKSTEP_KERNEL dropout_kernel(Dropout dropout, const T* x, Out y) {
  const uint64_t key = derive_key(*dropout.key, dropout.site);
  const float scale = 1 / (1 - dropout.probability);
  for (const int64_t n : jobs(quad_count(dropout.rows))) {
    const QuadPlace at = place_quad(dropout.rows, n);
    const RandomBlock random = philox(key, dropout.first_row + at.row, at.column / 4);
    Quad<float> quad = converted<float>(load(x + at.offset, at.left));
    for (int i = 0; i < 4; ++i) {
      quad[i] =
          unit_float(random.word[i]) >= dropout.probability ? quad[i] * scale : dropped(quad[i]);
    }
    store(y, at.offset, at.left, quad);
  }
}

template <class T, class Out>
void dropout(const Context& context, const Dropout& dropout, const T* x, Out y) {
  launch(context, quad_count(dropout.rows), dropout_kernel<T, Out>, dropout, x, y);
}

}  // namespace

void add_elementwise(Table& table) {
  table.fill = fill;
  table.copy = copy;
  table.unary = unary;
  table.unary_backward = unary_backward;
  table.binary = binary;
  table.compare = compare;
  table.where = where;
  table.dropout = dropout;
}

void add_half_dropout(FastTable& table) { table.dropout = dropout; }

int oldest_capability() {
  constexpr int kAscending[] = {__CUDA_ARCH_LIST__};
  return kAscending[0] / 10;
}

}  // namespace lockstep::kernels::cuda
