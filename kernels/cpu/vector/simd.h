#pragma once

#include <Eigen/Core>

#include "lockstep/kernels/cpu/parts.h"
#include "lockstep/kernels/cpu/threads.h"

// Marks the lambda of a loop over vectors.
#define LOCKSTEP_LOOP __attribute__((always_inline))
// Marks a short loop over values that must stay in registers.
#define LOCKSTEP_UNROLL _Pragma("GCC unroll 16")

// Eigen's packets, dressed as numbers. Kernels here work on whole vectors, counted from the start
// of a row and with a padded tail, so that no bit depends on where the data happens to lie.
//
// Everything in this folder must be in the variant's namespace or always inlined. That rules out
// the standard library's templates, of which the linker keeps one copy for all variants.
namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {

namespace packet = Eigen::internal;
using Packet = packet::packet_traits<float>::type;
constexpr int kLanes = packet::packet_traits<float>::size;
constexpr float kInfinity = __builtin_inff();

LOCKSTEP_INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
LOCKSTEP_INLINE int64_t greater(int64_t a, int64_t b) { return a < b ? b : a; }
LOCKSTEP_INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
LOCKSTEP_INLINE int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

struct Vec {
  Vec() = default;
  LOCKSTEP_INLINE Vec(Packet packet) : lanes(packet) {}
  LOCKSTEP_INLINE explicit Vec(float value) : lanes(packet::pset1<Packet>(value)) {}
  Packet lanes;
};

#ifdef __AVX512F__
// Eigen 3.4 would take these through a vector and back.
struct Mask {
  __mmask16 lanes;
};
LOCKSTEP_INLINE Mask operator<(Vec a, Vec b) {
  return {_mm512_cmp_ps_mask(a.lanes, b.lanes, _CMP_LT_OQ)};
}
LOCKSTEP_INLINE Mask operator<=(Vec a, Vec b) {
  return {_mm512_cmp_ps_mask(a.lanes, b.lanes, _CMP_LE_OQ)};
}
LOCKSTEP_INLINE Mask operator==(Vec a, Vec b) {
  return {_mm512_cmp_ps_mask(a.lanes, b.lanes, _CMP_EQ_OQ)};
}
LOCKSTEP_INLINE Vec select(Mask condition, Vec yes, Vec no) {
  return _mm512_mask_blend_ps(condition.lanes, no.lanes, yes.lanes);
}
#else
struct Mask {
  Packet lanes;
};
LOCKSTEP_INLINE Mask operator<(Vec a, Vec b) { return {packet::pcmp_lt(a.lanes, b.lanes)}; }
LOCKSTEP_INLINE Mask operator<=(Vec a, Vec b) { return {packet::pcmp_le(a.lanes, b.lanes)}; }
LOCKSTEP_INLINE Mask operator==(Vec a, Vec b) { return {packet::pcmp_eq(a.lanes, b.lanes)}; }
LOCKSTEP_INLINE Vec select(Mask condition, Vec yes, Vec no) {
  return packet::pselect(condition.lanes, yes.lanes, no.lanes);
}
#endif

LOCKSTEP_INLINE Vec load(const float* from) { return packet::ploadu<Packet>(from); }
LOCKSTEP_INLINE void store(float* to, Vec x) { packet::pstoreu(to, x.lanes); }

LOCKSTEP_INLINE Vec operator+(Vec a, Vec b) { return packet::padd(a.lanes, b.lanes); }
LOCKSTEP_INLINE Vec operator-(Vec a, Vec b) { return packet::psub(a.lanes, b.lanes); }
LOCKSTEP_INLINE Vec operator*(Vec a, Vec b) { return packet::pmul(a.lanes, b.lanes); }
LOCKSTEP_INLINE Vec operator/(Vec a, Vec b) { return packet::pdiv(a.lanes, b.lanes); }
LOCKSTEP_INLINE Vec operator-(Vec a) { return packet::pnegate(a.lanes); }
// a b + c
LOCKSTEP_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
  return packet::pmadd(a.lanes, b.lanes, c.lanes);
}
// What these make of NaN depends on the processor.
LOCKSTEP_INLINE Vec fast_max(Vec a, Vec b) { return packet::pmax(a.lanes, b.lanes); }
LOCKSTEP_INLINE float lane_max(Vec x) { return packet::predux_max(x.lanes); }
LOCKSTEP_INLINE float lane_sum(Vec x) { return packet::predux(x.lanes); }

LOCKSTEP_INLINE Vec abs_of(Vec x) { return packet::pabs(x.lanes); }
LOCKSTEP_INLINE Vec sqrt_of(Vec x) { return packet::psqrt(x.lanes); }
LOCKSTEP_INLINE Vec log_of(Vec x) { return packet::plog(x.lanes); }
#if EIGEN_VERSION_AT_LEAST(3, 4, 90)
LOCKSTEP_INLINE Vec log1p_of(Vec x) { return packet::plog1p(x.lanes); }
#else  // Only x86 has plog1p there.
LOCKSTEP_INLINE Vec log1p_of(Vec x) { return packet::generic_plog1p(x.lanes); }
#endif
LOCKSTEP_INLINE Vec sin_of(Vec x) { return packet::psin(x.lanes); }
LOCKSTEP_INLINE Vec cos_of(Vec x) { return packet::pcos(x.lanes); }
LOCKSTEP_INLINE Vec tanh_of(Vec x) { return select(is_number(x), packet::ptanh(x.lanes), x); }

// Eigen's stops at a denormal, and a masked score must give an exact zero.
LOCKSTEP_INLINE Vec exp_of(Vec x) {
  const Mask vanishes = x < Vec(-87.3f);
  return select(vanishes, Vec(0.f), packet::pexp(select(vanishes, Vec(0.f), x).lanes));
}

// Formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7.
LOCKSTEP_INLINE Vec erf_of(Vec x) {
  const Vec t = Vec(1.f) / multiply_add(Vec(0.3275911f), abs_of(x), Vec(1.f));
  Vec series = multiply_add(Vec(1.061405429f), t, Vec(-1.453152027f));
  series = multiply_add(series, t, Vec(1.421413741f));
  series = multiply_add(series, t, Vec(-0.284496736f));
  series = multiply_add(series, t, Vec(0.254829592f));
  const Vec magnitude = Vec(1.f) - series * t * exp_of(-x * x);
  return select(x < Vec(0.f), -magnitude, magnitude);
}

LOCKSTEP_INLINE Vec pow_of(Vec x, float exponent) {
  float values[kLanes];
  store(values, x);
  for (float& value : values) value = powf(value, exponent);
  return load(values);
}

// Whole and Tail say which lanes of a vector are inside the row.
struct Whole {
  static constexpr int64_t count = kLanes;

  LOCKSTEP_INLINE Vec get(const float* from) const { return load(from); }
  LOCKSTEP_INLINE void set(float* to, Vec x) const { store(to, x); }
  // `x` inside the row, and `padding` beyond it.
  LOCKSTEP_INLINE Vec pad(Vec x, float) const { return x; }
};

struct Tail {
  int64_t count;  // Less than kLanes.

  LOCKSTEP_INLINE Mask inside() const {
    return Vec(packet::plset<Packet>(0.f)) < Vec(static_cast<float>(count));
  }
  LOCKSTEP_INLINE Vec pad(Vec x, float padding) const { return select(inside(), x, Vec(padding)); }

  // Zeros beyond the row.
  LOCKSTEP_INLINE Vec get(const float* from) const {
#if defined(__AVX512F__)
    return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1U << count) - 1), from);
#elif defined(__AVX2__)
    return _mm256_maskload_ps(from, _mm256_castps_si256(inside().lanes));
#else
    float values[kLanes] = {};
    copy(values, from);
    return load(values);
#endif
  }

  LOCKSTEP_INLINE void set(float* to, Vec x) const {
#if defined(__AVX512F__)
    _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1U << count) - 1), x.lanes);
#else
    float values[kLanes];
    store(values, x);
    copy(to, values);
#endif
  }

  // In pieces of fixed size: a call to memcpy would cost more than the arithmetic.
  LOCKSTEP_INLINE void copy(float* to, const float* from) const {
    int done = 0;
    LOCKSTEP_UNROLL for (int piece = kLanes / 2; piece > 0; piece /= 2) {
      if ((count & piece) == 0) continue;
      memcpy(to + done, from + done, piece * sizeof(float));
      done += piece;
    }
  }
};

// Calls body(i, lanes) for each vector of [0, count).
template <class Body>
LOCKSTEP_INLINE void each_vector(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, Whole{});
  if (i < count) body(i, Tail{count - i});
}

// The sum of term(i, lanes) over the vectors of [0, count). Short blocks are summed in f32 and the
// blocks in f64, so that the error does not grow with the length.
template <class Term>
LOCKSTEP_INLINE float sum_over(int64_t count, const Term& term) {
  constexpr int64_t kBlock = 1024;
  double total = 0;
  for (int64_t i = 0;;) {
    const int64_t end = lesser(i + kBlock, count);
    Vec even(0.f), odd(0.f);  // Two chains, as an addition takes longer than a load.
    for (; i + 2 * kLanes <= end; i += 2 * kLanes) {
      even = even + term(i, Whole{});
      odd = odd + term(i + kLanes, Whole{});
    }
    each_vector(end - i, [&](int64_t j, auto lanes)
                             LOCKSTEP_LOOP { even = even + lanes.pad(term(i + j, lanes), 0); });
    const float block = lane_sum(even + odd);
    if (count <= kBlock) return block;
    total += block;
    if (end == count) return static_cast<float>(total);
  }
}

template <class Lanes>
LOCKSTEP_INLINE void put(Output out, int64_t i, Lanes lanes, Vec x) {
  lanes.set(out.data + i, out.accumulate ? lanes.get(out.data + i) + x : x);
}

// Calls body(row) for each row, in parallel.
template <class Body>
void each_row(int64_t count, int64_t cost, const Body& body) {
  parallel_for(count, cost, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
}

// Calls body(begin, count) on stretches of [0, count) that start at whole vectors, in parallel.
template <class Body>
void each_stretch(int64_t count, int64_t cost, const Body& body) {
  constexpr int64_t kCacheLine = 16;
  parallel_for(divide_up(count, kCacheLine), cost * kCacheLine, [&](int64_t begin, int64_t end) {
    body(begin * kCacheLine, lesser(end * kCacheLine, count) - begin * kCacheLine);
  });
}

void add_elementwise_kernels(Table& table);
void add_reduce_kernels(Table& table);
void add_gemm_kernel(Table& table);
void add_row_kernels(Table& table);
void add_attention_kernels(Table& table);
void add_transformer_kernels(Table& table);
void add_conv_kernels(Table& table);
void add_pool_kernels(Table& table);
void add_lstm_kernels(Table& table);
void add_batch_norm_kernels(Table& table);

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
