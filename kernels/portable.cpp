// Taylor series, whose leading terms are summed in twice a double's precision. Of <cmath>, they use
// only what has an exact result.
#include "lockstep/kernels/portable.h"

#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>

namespace lockstep::portable {
namespace {

// The sum of two doubles, of which `low` is the rounding error of `high`.
struct Wide {
  double high = 0, low = 0;
};

constexpr Wide exact_sum(double a, double b) {
  const double sum = a + b, b_part = sum - a;
  return {sum, (a - (sum - b_part)) + (b - b_part)};
}

// Two halves of 26 bits, whose products are exact.
constexpr Wide halves(double x) {
  const double spread = x * (0x1p27 + 1), high = spread - (spread - x);
  return {high, x - high};
}

constexpr Wide exact_product(double a, double b) {
  const Wide x = halves(a), y = halves(b);
  const double product = a * b;
  return {product, x.high * y.high - product + x.high * y.low + x.low * y.high + x.low * y.low};
}

constexpr Wide operator-(Wide a) { return {-a.high, -a.low}; }
constexpr Wide operator+(Wide a, Wide b) {
  const Wide sum = exact_sum(a.high, b.high);
  return exact_sum(sum.high, sum.low + (a.low + b.low));
}
constexpr Wide operator-(Wide a, Wide b) { return a + -b; }
constexpr Wide operator*(Wide a, Wide b) {
  const Wide product = exact_product(a.high, b.high);
  return exact_sum(product.high, product.low + (a.high * b.low + a.low * b.high));
}
constexpr Wide operator/(Wide a, Wide b) {
  const double guess = a.high / b.high;
  return exact_sum(guess, (a - b * Wide{guess}).high / b.high);
}

constexpr Wide kLn2{0x1.62e42fefa39efp-1, 0x1.abc9e3b39803fp-56};
constexpr Wide kHalfPi{0x1.921fb54442d18p+0, 0x1.1a62633145c07p-54};
constexpr double kHalfPiRest = -0x1.f1976b7ed8fbcp-110;

using Coefficients = std::array<Wide, 24>;
constexpr Coefficients kInverseFactorials = [] {
  Coefficients values{Wide{1}};
  for (int n = 1; n < std::ssize(values); ++n) values[n] = values[n - 1] / Wide{1.0 * n};
  return values;
}();
constexpr Coefficients kInverseOdds = [] {
  Coefficients values{};
  for (int n = 0; n < std::ssize(values); ++n) values[n] = Wide{1} / Wide{2.0 * n + 1};
  return values;
}();

// The sum of coefficients[first + k * step] * x^k, for k below `terms`.
Wide power_series(Wide x, const Coefficients& coefficients, int terms, int first = 0,
                  int step = 1) {
  constexpr int kWideTerms = 4;
  Wide sum;
  for (int k = terms - 1; k >= 0; --k) {
    const Wide& coefficient = coefficients[first + k * step];
    sum = k < kWideTerms ? sum * x + coefficient : Wide{sum.high * x.high + coefficient.high};
  }
  return sum;
}

constexpr double kBeyondExp = 800;  // The result overflows or vanishes well before.

double exp_of_wide(Wide x) {
  if (std::isnan(x.high)) return x.high;
  if (std::abs(x.high) > kBeyondExp) return x.high > 0 ? INFINITY : 0;
  const double twos = std::round(x.high * std::numbers::log2e);
  const Wide power = power_series(x - kLn2 * Wide{twos}, kInverseFactorials, 18);
  return std::ldexp(power.high, static_cast<int>(twos));
}

// For a positive, finite x. The logarithm of m is 2 atanh((m - 1) / (m + 1)).
Wide wide_log(double x) {
  int twos = 0;
  double mantissa = std::frexp(x, &twos);
  if (mantissa < std::numbers::sqrt2 / 2) {
    mantissa *= 2;
    --twos;
  }
  const Wide ratio = Wide{mantissa - 1} / exact_sum(mantissa, 1);
  return kLn2 * Wide{1.0 * twos} + (ratio + ratio) * power_series(ratio * ratio, kInverseOdds, 14);
}

// A whole number of quarter turns, and at most half of one more.
struct Angle {
  int64_t quarters;
  Wide rest;
};

// Multiplies by 2 / pi, digit by digit, and drops whole turns before they swamp the rest.
Angle reduce_large_angle(double x) {
  static constexpr uint32_t kDigits[] = {
      // Of 2 / pi, in base 2^24.
      0xA2F983, 0x6E4E44, 0x1529FC, 0x2757D1, 0xF534DD, 0xC0DB62, 0x95993C, 0x439041, 0xFE5163,
      0xABDEBB, 0xC561B7, 0x246E3A, 0x424DD2, 0xE00649, 0x2EEA09, 0xD1921C, 0xFE1DEB, 0x1CB129,
      0xA73EE8, 0x8235F5, 0x2EBB44, 0x84E99C, 0x7026B4, 0x5F7E41, 0x3991D6, 0x398353, 0x39F49C,
      0x845F8B, 0xBDF928, 0x3B1FF8, 0x97FFDE, 0x05980F, 0xEF2F11, 0x8B5A0A, 0x6D1F6D, 0x367ECF,
      0x27CB09, 0xB74F46, 0x3F669E, 0x5FEA2D, 0x7527BA, 0xC7EBE5, 0xF17B3D, 0x0739F7, 0x8A5292,
      0xEA6BFB, 0x5FB11F, 0x8D5D08, 0x560330, 0x46FC7B};
  Wide parts = halves(x * 0x1p-48);  // Scaled, or the largest would overflow.
  Angle angle{0, {}};
  for (const uint32_t digit : kDigits) {
    if (std::abs(parts.high) < 0x1p-180) break;
    for (const double part : {parts.high, parts.low}) {
      angle.rest = angle.rest + Wide{std::remainder(part * 0x1p24 * digit, 4)};
      const double whole = std::round(angle.rest.high);
      angle = {angle.quarters + static_cast<int64_t>(whole), angle.rest - Wide{whole}};
    }
    parts = {parts.high * 0x1p-24, parts.low * 0x1p-24};
  }
  return {angle.quarters, angle.rest * kHalfPi};
}

Angle reduce_angle(double x) {
  if (std::abs(x) > 0x1p30) return reduce_large_angle(x);
  const double quarters = std::round(x / kHalfPi.high);
  return {static_cast<int64_t>(quarters), Wide{x} - exact_product(quarters, kHalfPi.high) -
                                              exact_product(quarters, kHalfPi.low) -
                                              Wide{quarters * kHalfPiRest}};
}

double sine_after(int quarter_turns, double x) {
  if (!std::isfinite(x)) return NAN;
  const auto [whole, rest] = reduce_angle(x);
  const int64_t quarters = whole + quarter_turns;
  const Wide square = -(rest * rest);
  const Wide value = (quarters & 1) != 0
                         ? power_series(square, kInverseFactorials, 11, 0, 2)
                         : rest * power_series(square, kInverseFactorials, 11, 1, 2);
  return (quarters & 2) != 0 ? -value.high : value.high;
}

}  // namespace

double exp(double x) { return exp_of_wide({x}); }

double log(double x) {
  if (x > 0 && std::isfinite(x)) return wide_log(x).high;
  return x == 0 ? -INFINITY : x < 0 ? NAN : x;
}

double pow(double x, double exponent) {
  // The standard fixes these results.
  if (!std::isfinite(x) || !std::isfinite(exponent) || x == 0 || std::abs(x) == 1)
    return std::pow(x, exponent);
  if (x < 0) {
    if (exponent != std::round(exponent)) return NAN;
    return std::fmod(exponent, 2) == 0 ? pow(-x, exponent) : -pow(-x, exponent);
  }
  const Wide logarithm = wide_log(x);
  const double roughly = logarithm.high * exponent;
  return exp_of_wide(std::abs(roughly) > kBeyondExp ? Wide{roughly} : logarithm * Wide{exponent});
}

double sin(double x) { return x == 0 ? x : sine_after(0, x); }
double cos(double x) { return sine_after(1, x); }

double erfc(double x) {
  if (std::isnan(x)) return x;
  if (x < 0) return 2 - erfc(-x);
  if (x * x > kBeyondExp) return 0;
  const double factor = 2 * std::numbers::inv_sqrtpi * x * exp_of_wide(-exact_product(x, x));
  const double twice_square = 2 * x * x;
  if (x < 1) {  // The series for erf whose terms are all positive.
    double sum = 1;
    for (int n = 20; n > 0; --n) sum = 1 + sum * twice_square / (2 * n + 1);
    return 1 - factor * sum;
  }
  double fraction = 0;  // Laplace's continued fraction, two levels at a time.
  for (int n = 8 + static_cast<int>(200 / twice_square); n > 0; --n)
    fraction = (2 * n - 1) * 2 * n / (twice_square + (4 * n + 1) - fraction);
  return factor / (twice_square + 1 - fraction);
}

}  // namespace lockstep::portable
