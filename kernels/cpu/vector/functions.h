#pragma once

#include "lockstep/kernels/cpu/vector/vec.h"
#include "lockstep/kernels/portable.h"

// Elementary functions of vectors. Eigen's and the C library's differ from processor to processor.
// The polynomials of exp, sin and cos are minimax fits for the relative error.
namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {

// The first part has so few bits that its multiples are exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
// Adding it rounds a small number to an integer, and leaves that in the lowest bits.
constexpr float kRounder = 0x1.8p23f;

// exp(x) = 2 half_scale (1 + rest slope). Half, since the scale itself may overflow.
struct ExpParts {
  Vec half_scale, rest, slope;

  LOCKSTEP_INLINE explicit ExpParts(Vec x) {
    const Vec rounder(kRounder + 126);  // With the bias of an exponent.
    const Vec biased = multiply_add(x, Vec(1.44269504f), rounder), twos = biased - rounder;
    half_scale = from_bits(bits_of(biased) << 23);
    rest = multiply_add(twos, Vec(-kLn2Low), multiply_add(twos, Vec(-kLn2High), x));
    slope = multiply_add(Vec(0.00138242333f), rest, Vec(0.00836860389f));
    slope = multiply_add(slope, rest, Vec(0.0416682139f));
    slope = multiply_add(slope, rest, Vec(0.166665226f));
    slope = multiply_add(slope, rest, Vec(0.49999994f));
    slope = multiply_add(slope, rest, Vec(1.f));
  }
};

// Below -87 the scale is zero: denormals are slow, and a masked score must give an exact zero.
LOCKSTEP_INLINE Vec exp_of(Vec x) {
  const ExpParts parts(fast_min(fast_max(x, Vec(-87.3f)), Vec(89.f)));
  return multiply_add(parts.slope, parts.rest + parts.rest, Vec(2.f)) * parts.half_scale;
}

// g / (g + 2) for g = exp(2 |x|) - 1, which is formed without cancellation.
LOCKSTEP_INLINE Vec tanh_of(Vec x) {
  const Vec size = fast_min(abs_of(x), Vec(10.f));
  const ExpParts parts(size + size);
  const Vec scale = parts.half_scale + parts.half_scale;
  const Vec growth = multiply_add(parts.slope * parts.rest, scale, scale - Vec(1.f));
  return from_bits(bits_of(growth / (growth + Vec(2.f))) | (bits_of(x) & kSignBit));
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

// For x = 2^n (1 + f) and s = f / (2 + f), it is n ln 2 + 2 atanh(s), and 2 s = f - s f.
LOCKSTEP_INLINE Vec log_of(Vec x) {
  constexpr uint32_t kOne = 0x3F800000, kRootOfHalf = 0x3F3504F3, kMantissa = 0x7FFFFF;
  const Mask is_denormal = x < Vec(0x1p-126f);
  const Bits bits = bits_of(x * select(is_denormal, Vec(0x1p23f), Vec(1.f))) + (kOne - kRootOfHalf);
  const Vec twos = from_bits(bits >> 23 | bits_of(Vec(kRounder))) -
                   select(is_denormal, Vec(kRounder + 150), Vec(kRounder + 127));
  const Vec f = from_bits((bits & kMantissa) + kRootOfHalf) - Vec(1.f);
  const Vec s = f / (Vec(2.f) + f), z = s * s;
  const Vec series =
      z * (Vec(2.f / 3) + z * (Vec(2.f / 5) + z * (Vec(2.f / 7) + z * Vec(2.f / 9))));
  const Vec result = twos * Vec(kLn2High) + (f - (s * (f - series) - twos * Vec(kLn2Low)));
  const Vec not_positive = select(x == Vec(0.f), Vec(-kInfinity), Vec(__builtin_nanf("0")));
  return select(Vec(0.f) < x, select(x < Vec(kInfinity), result, x), not_positive);
}

// In place of logf.
LOCKSTEP_INLINE float scalar_log(float x) { return floats_of(log_of(Vec(x))).at[0]; }

// The quotient undoes the rounding of 1 + x.
LOCKSTEP_INLINE Vec log1p_of(Vec x) {
  const Vec sum = Vec(1.f) + x, kept = sum - Vec(1.f);
  return select(kept == Vec(0.f), x, log_of(sum) * select(kept == x, Vec(1.f), x / kept));
}

// The sine of an angle that is 0 or 1 quarter turns greater than x.
template <uint32_t kQuarterTurns>
LOCKSTEP_INLINE Vec sine_after(Vec x) {
  constexpr double kHalfPiHigh = 0x1.921fb544p+0, kHalfPiLow = 0x1.0b4611a626331p-34;
  constexpr float kLargestAngle = 1e6f;  // Up to it, multiples of kHalfPiHigh are exact.
  const Vec rough = x * Vec(0.636619772f) + Vec(kRounder);
  const Vec r = minus_multiples(x, rough - Vec(kRounder), kHalfPiHigh, kHalfPiLow);
  const Vec z = r * r;
  const Vec odd = Vec(-0.166666552f) + z * (Vec(0.0083321603f) + z * Vec(-0.000195151821f));
  const Vec even = Vec(0.0416666456f) + z * (Vec(-0.00138873153f) + z * Vec(2.44330477e-05f));
  const Vec sine = r + r * z * odd, cosine = Vec(1.f) + z * (z * even - Vec(0.5f));
  const Bits quarters = bits_of(rough) + kQuarterTurns;
  const Vec value = select(from_bits((quarters & 1) << 30) == Vec(0.f), sine, cosine);
  const Vec result = from_bits(bits_of(value) ^ (quarters & 2) << 30);

  const Vec size = select(is_number(x), abs_of(x), Vec(0.f));
  if (lane_max(size) <= kLargestAngle) return result;
  Floats results = floats_of(result);
  for (int i = 0; i < kLanes; ++i) {
    const float angle = floats_of(x).at[i];
    if (floats_of(size).at[i] > kLargestAngle)
      results.at[i] = float(kQuarterTurns == 0 ? portable::sin(angle) : portable::cos(angle));
  }
  return load(results.at);
}

LOCKSTEP_INLINE Vec sin_of(Vec x) { return sine_after<0>(x); }
LOCKSTEP_INLINE Vec cos_of(Vec x) { return sine_after<1>(x); }

LOCKSTEP_INLINE Vec pow_of(Vec x, float exponent) {
  const bool is_small_integer = exponent == floorf(exponent) && fabsf(exponent) <= 64;
  float values[kLanes];
  store(values, x);
  for (float& value : values) {
    if (is_small_integer) {
      const double power = integer_power(value, static_cast<int64_t>(fabsf(exponent)));
      value = float(exponent < 0 ? 1 / power : power);
    } else {
      const double power = ::pow(double{value}, double{exponent});
      value = float(rounds_alike(power) ? power : portable::pow(value, exponent));
    }
  }
  return load(values);
}

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
