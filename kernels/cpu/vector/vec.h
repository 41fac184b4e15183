#pragma once

#include <Eigen/Core>

#include "lockstep/kernels/detail/elementwise.h"

// Marks a short loop over values that must stay in registers.
#define LOCKSTEP_UNROLL _Pragma("GCC unroll 16")

// Eigen's packets, dressed as numbers. Only operations that IEEE 754 fixes are taken from it, so
// that a lane gets the same bits on every processor.
namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {

namespace packet = Eigen::internal;
using Packet = packet::packet_traits<float>::type;
constexpr int kLanes = packet::packet_traits<float>::size;
constexpr float kInfinity = __builtin_huge_valf();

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

struct Floats {
  float at[kLanes];
};
LOCKSTEP_INLINE Floats floats_of(Vec x) { return __builtin_bit_cast(Floats, x.lanes); }

LOCKSTEP_INLINE Vec operator+(Vec a, Vec b) { return packet::padd(a.lanes, b.lanes); }
LOCKSTEP_INLINE Vec operator-(Vec a, Vec b) { return packet::psub(a.lanes, b.lanes); }
LOCKSTEP_INLINE Vec operator*(Vec a, Vec b) { return packet::pmul(a.lanes, b.lanes); }
LOCKSTEP_INLINE Vec operator/(Vec a, Vec b) { return packet::pdiv(a.lanes, b.lanes); }
LOCKSTEP_INLINE Vec sqrt_of(Vec x) { return packet::psqrt(x.lanes); }

// Bits are a vector's lanes as integers. lane_sum adds the upper half of the lanes to the lower,
// until one is left. minus_multiples is x - count high - count low, in f64.
#if defined(__GNUC__) && !defined(LOCKSTEP_PLAIN_LANES)
using Bits = uint32_t __attribute__((vector_size(sizeof(Packet))));

LOCKSTEP_INLINE float lane_sum(Vec x) {
  using Four = float __attribute__((vector_size(16)));
  struct Quarters {
    Four at[kLanes / 4];
  } parts = __builtin_bit_cast(Quarters, x.lanes);
  LOCKSTEP_UNROLL for (int half = kLanes / 8; half > 0; half /= 2) {
    LOCKSTEP_UNROLL for (int i = 0; i < half; ++i) parts.at[i] += parts.at[i + half];
  }
  const Four four = parts.at[0];
  return (four[0] + four[2]) + (four[1] + four[3]);
}

LOCKSTEP_INLINE Vec minus_multiples(Vec x, Vec count, double high, double low) {
  using Doubles = double __attribute__((vector_size(2 * sizeof(Packet))));
  const Doubles times = __builtin_convertvector(count.lanes, Doubles);
  const Doubles wide = __builtin_convertvector(x.lanes, Doubles);
  return __builtin_convertvector(wide - times * high - times * low, Packet);
}
#else
struct Bits {
  LOCKSTEP_INLINE Bits(uint32_t value) {
    for (uint32_t& lane : at) lane = value;
  }
  uint32_t at[kLanes];
};
#define LOCKSTEP_ON_LANES(sign)                                      \
  LOCKSTEP_INLINE Bits operator sign(Bits a, Bits b) {               \
    for (int i = 0; i < kLanes; ++i) a.at[i] = a.at[i] sign b.at[i]; \
    return a;                                                        \
  }
LOCKSTEP_ON_LANES(+)
LOCKSTEP_ON_LANES(&)
LOCKSTEP_ON_LANES(|)
LOCKSTEP_ON_LANES(^)
LOCKSTEP_ON_LANES(<<)
LOCKSTEP_ON_LANES(>>)

LOCKSTEP_INLINE float lane_sum(Vec x) {
  Floats parts = floats_of(x);
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) parts.at[i] += parts.at[i + half];
  }
  return parts.at[0];
}

LOCKSTEP_INLINE Vec minus_multiples(Vec x, Vec count, double high, double low) {
  Floats rest = floats_of(x);
  const Floats times = floats_of(count);
  for (int i = 0; i < kLanes; ++i)
    rest.at[i] = float(rest.at[i] - times.at[i] * high - times.at[i] * low);
  return load(rest.at);
}
#endif

constexpr uint32_t kSignBit = 0x80000000;
LOCKSTEP_INLINE Bits bits_of(Vec x) { return __builtin_bit_cast(Bits, x.lanes); }
LOCKSTEP_INLINE Vec from_bits(Bits bits) { return __builtin_bit_cast(Packet, bits); }

LOCKSTEP_INLINE Vec operator-(Vec a) { return from_bits(bits_of(a) ^ kSignBit); }
LOCKSTEP_INLINE Vec abs_of(Vec x) { return from_bits(bits_of(x) & ~kSignBit); }
// A NaN in `a` is kept. What becomes of one in `b`, or in a lane, depends on the processor.
LOCKSTEP_INLINE Vec fast_max(Vec a, Vec b) { return packet::pmax(a.lanes, b.lanes); }
LOCKSTEP_INLINE Vec fast_min(Vec a, Vec b) { return packet::pmin(a.lanes, b.lanes); }
LOCKSTEP_INLINE float lane_max(Vec x) { return packet::predux_max(x.lanes); }

// multiply_add is a b + c. It rounds once, but for the plain baseline of a processor without FMA.
#if defined(__FMA__) || defined(__aarch64__)
LOCKSTEP_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
  return packet::pmadd(a.lanes, b.lanes, c.lanes);
}
#elif !defined(LOCKSTEP_EMULATE_FMA)
LOCKSTEP_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }
#elif defined(__GNUC__) && defined(__SSE2__) && !defined(__AVX__)
// For the two lower lanes. The product is exact in f64. The sum is rounded to odd, as Boldo and
// Melquiond do, since rounding it to nearest could make a tie for the rounding to f32.
LOCKSTEP_INLINE __m128 multiply_add_pair(__m128 a, __m128 b, __m128 c) {
  const __m128d product = _mm_cvtps_pd(a) * _mm_cvtps_pd(b), term = _mm_cvtps_pd(c);
  const __m128d sum = product + term, term_part = sum - product;
  const __m128d error = (product - (sum - term_part)) + (term - term_part);
  const __m128d is_inexact = _mm_cmplt_pd(_mm_setzero_pd(), error * error);
  const __m128i odd = _mm_srli_epi64(_mm_castpd_si128(is_inexact), 63);
  const __m128i was_raised = _mm_srli_epi64(_mm_castpd_si128(_mm_xor_pd(sum, error)), 63) & odd;
  return _mm_cvtpd_ps(_mm_castsi128_pd((_mm_castpd_si128(sum) - was_raised) | odd));
}
// Inlined at each of its thousands of uses, it would take minutes to compile.
[[gnu::noinline]] inline Vec multiply_add(Vec a, Vec b, Vec c) {
  const auto upper = [](Vec x) LOCKSTEP_LOOP { return _mm_movehl_ps(x.lanes, x.lanes); };
  return _mm_movelh_ps(multiply_add_pair(a.lanes, b.lanes, c.lanes),
                       multiply_add_pair(upper(a), upper(b), upper(c)));
}
#else
[[gnu::noinline]] inline Vec multiply_add(Vec a, Vec b, Vec c) {
  Floats sums = floats_of(c);
  for (int i = 0; i < kLanes; ++i)
    sums.at[i] = fmaf(floats_of(a).at[i], floats_of(b).at[i], sums.at[i]);
  return load(sums.at);
}
#endif

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
