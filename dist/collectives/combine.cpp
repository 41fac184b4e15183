#include "lockstep/dist/collectives/combine.h"

#include "lockstep/kernels/detail/elementwise.h"

namespace lockstep::dist::detail {
namespace {

using kernels::Arithmetic;
using kernels::convert;

// A fixed length and private copies let the compiler use vectors, though the operands may overlap.
template <class T, size_t kLength, class Function>
LOCKSTEP_INLINE void combine_block(std::byte* result, const std::byte* left, const std::byte* right,
                                   Function function) {
  T a[kLength], b[kLength];
  std::memcpy(a, left, sizeof a);
  std::memcpy(b, right, sizeof b);
  for (size_t i = 0; i < kLength; ++i) {
    a[i] = convert<T>(function(convert<Arithmetic<T>>(a[i]), convert<Arithmetic<T>>(b[i])));
  }
  std::memcpy(result, a, sizeof a);
}

template <class T, class Function>
void combine_elements(size_t count, std::byte* result, const std::byte* left,
                      const std::byte* right, Function function) {
  constexpr size_t kVector = 16, kLine = 64;
  const size_t bytes = count * sizeof(T);
  size_t at = 0;
  for (; at + kLine <= bytes; at += kLine) {
#pragma GCC unroll 4
    for (size_t i = 0; i < kLine; i += kVector) {
      combine_block<T, kVector / sizeof(T)>(result + at + i, left + at + i, right + at + i,
                                            function);
    }
  }
  for (; at < bytes; at += sizeof(T))
    combine_block<T, 1>(result + at, left + at, right + at, function);
}

template <class Number>
Number wrapping_sum(Number a, Number b) {
  if constexpr (std::is_integral_v<Number>) {
    using Unsigned = std::make_unsigned_t<Number>;
    return static_cast<Number>(static_cast<Unsigned>(a) + static_cast<Unsigned>(b));
  } else {
    return a + b;
  }
}

}  // namespace

void combine(ReduceOp op, DType dtype, size_t count, std::byte* result, const std::byte* left,
             const std::byte* right) {
  kernels::with_dtype(dtype, [&]<class T>(T) {
    using N = Arithmetic<T>;
    if (op == ReduceOp::min) {
      combine_elements<T>(count, result, left, right,
                          [](N a, N b) { return kernels::op::Min::value(a, b); });
    } else if (op == ReduceOp::max) {
      combine_elements<T>(count, result, left, right,
                          [](N a, N b) { return kernels::op::Max::value(a, b); });
    } else {
      combine_elements<T>(count, result, left, right, [](N a, N b) { return wrapping_sum(a, b); });
    }
  });
}

void divide(DType dtype, size_t count, std::byte* data, int divisor) {
  kernels::with_dtype(dtype, [&]<class T>(T) {
    using N = Arithmetic<T>;
    combine_elements<T>(count, data, data, data, [divisor](N sum, N) {
      return static_cast<N>(sum / static_cast<std::common_type_t<N, int>>(divisor));
    });
  });
}

}  // namespace lockstep::dist::detail
