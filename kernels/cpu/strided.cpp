// Kernels that take every dtype and any strides, one element at a time.
#include <algorithm>
#include <functional>

#include "lockstep/kernels/cpu/parts.h"
#include "lockstep/kernels/cpu/walk.h"

namespace lockstep::kernels::cpu {
namespace {

// One copy of the walk serves all dtypes and ops, which keeps this file quick to compile.
template <int N>
void walk_with(const Walk<N>& walk, const std::function<void(const Run<N>&)>& body) {
  for_each_run(walk, body);
}

// Signed overflow is undefined, so integers add and multiply as unsigned, and wrap.
template <class Op, class T>
T combine(T a, T b) {
  constexpr bool kOrders = std::is_same_v<Op, op::Max> || std::is_same_v<Op, op::Min>;
  using Wide = std::conditional_t<std::is_integral_v<T> && !kOrders, uint64_t, Arithmetic<T>>;
  return convert<T>(Op::value(convert<Wide>(a), convert<Wide>(b)));
}

void fill(const Context&, const Walk<1>& walk, DType dtype, void* out, uint64_t element_bits) {
  with_dtype(dtype, [&]<class T>(T element) {
    std::memcpy(&element, &element_bits, sizeof element);
    if (walk.count == 1) return void(*static_cast<T*>(out) = element);
    walk_with<1>(walk, [=](Run<1> run) {
      T* first = static_cast<T*>(out) + run.start[0];
      if (run.stride[0] == 1 && element_bits == 0)
        return void(std::memset(first, 0, run.length * sizeof(T)));
      for (int64_t i = 0; i < run.length; ++i) first[i * run.stride[0]] = element;
    });
  });
}

template <class To, class From>
void copy_run(Run<2> run, To* __restrict out, const From* __restrict in) {
  if (run.stride[0] != 1 || run.stride[1] != 1) {
    for (int64_t i = 0; i < run.length; ++i) out[run.at(0, i)] = convert<To>(in[run.at(1, i)]);
  } else if constexpr (std::is_same_v<To, From>) {
    std::memcpy(out + run.start[0], in + run.start[1], run.length * sizeof(To));
  } else {
    for (int64_t i = 0; i < run.length; ++i)
      out[run.start[0] + i] = convert<To>(in[run.start[1] + i]);
  }
}

void copy(const Context&, const Walk<2>& walk, DType to, void* out, DType from, const void* in) {
  if (out == in) return;
  if (to == from && walk.count < kGrain && walk.dims == 1 && walk.stride[0][0] == 1 &&
      walk.stride[1][0] == 1) {
    return void(std::memcpy(out, in, walk.count * size_of(to)));
  }
  with_dtype(to, [&]<class To>(To) {
    with_dtype(from, [&]<class From>(From) {
      walk_with<2>(walk, [=](const Run<2>& run) {
        copy_run(run, static_cast<To*>(out), static_cast<const From*>(in));
      });
    });
  });
}

// out = function(a, b), where a and b are T.
template <class T, class Out, class Function>
void map_pairs(const Walk<3>& walk, Out* out, const void* a, const void* b, Function function) {
  walk_with<3>(walk, [=](Run<3> run) {
    for (int64_t i = 0; i < run.length; ++i) {
      out[run.at(0, i)] =
          function(static_cast<const T*>(a)[run.at(1, i)], static_cast<const T*>(b)[run.at(2, i)]);
    }
  });
}

void compare(const Context&, CompareOps::Id id, const Walk<3>& walk, DType dtype, uint8_t* out,
             const void* a, const void* b) {
  CompareOps::visit(id, [&]<class Op>(Op) {
    with_dtype(dtype, [&]<class T>(T) {
      map_pairs<T>(walk, out, a, b, [](T x, T y) {
        return Op::value(convert<Arithmetic<T>>(x), convert<Arithmetic<T>>(y));
      });
    });
  });
}

void where(const Context&, const Walk<4>& walk, DType dtype, void* out, const uint8_t* condition,
           const void* yes, const void* no) {
  with_dtype(dtype, [&]<class T>(T) {
    walk_with<4>(walk, [=](Run<4> run) {
      for (int64_t i = 0; i < run.length; ++i) {
        static_cast<T*>(out)[run.at(0, i)] = condition[run.at(1, i)] != 0
                                                 ? static_cast<const T*>(yes)[run.at(2, i)]
                                                 : static_cast<const T*>(no)[run.at(3, i)];
      }
    });
  });
}

}  // namespace

void strided_binary(BinaryOps::Id id, const Walk<3>& walk, DType dtype, void* out, const void* a,
                    const void* b) {
  BinaryOps::visit(id, [&]<class Op>(Op) {
    with_dtype(dtype, [&]<class T>(T) {
      map_pairs<T>(walk, static_cast<T*>(out), a, b, [](T x, T y) { return combine<Op>(x, y); });
    });
  });
}

void integer_reduce(ReduceOps::Id id, Extent extent, const int64_t* x, int64_t* out,
                    bool accumulate) {
  ReduceOps::visit(id, [&]<class Op>(Op) {
    for (int64_t i = 0; i < extent.outer * extent.inner; ++i) {
      const int64_t first = i / extent.inner * extent.length * extent.inner + i % extent.inner;
      int64_t result = extent.length > 0 ? x[first] : 0;
      for (int64_t j = 1; j < extent.length; ++j)
        result = combine<Op>(result, x[first + j * extent.inner]);
      out[i] = accumulate ? combine<Op>(out[i], result) : result;
    }
  });
}

void add_strided_kernels(Table& table) {
  table.fill = fill;
  table.copy = copy;
  table.compare = compare;
  table.where = where;
}

}  // namespace lockstep::kernels::cpu
