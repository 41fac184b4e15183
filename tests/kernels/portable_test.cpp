// The arithmetic that is the same on every processor: that it is, and that it is accurate.
#include "lockstep/kernels/portable.h"

#include <cmath>
#include <limits>
#include <numbers>

#include "lockstep/autograd/ops.h"
#include "lockstep/kernels/detail/backend.h"
#include "lockstep/kernels/detail/noise.h"
#include "lockstep/tensor/random.h"
#include "tests/kernels/variants.h"
#include "tests/support/expect.h"

namespace lockstep::test {
namespace {

#ifdef _WIN32
constexpr bool kHasExactReference = false;
#else
constexpr bool kHasExactReference = true;
#endif

void on_each_variant(const std::function<void()>& body) {
  const portable::KernelScope scope;
  for (const std::string& variant : variants_here()) {
    SCOPED_TRACE(variant);
    kernels::use_cpu_variant(variant);  // The last is the one that was in use.
    body();
  }
}

// In units of T's last place. An infinity or a NaN must be met exactly.
template <class T>
double error_of(T got, long double exact) {
  const T want = static_cast<T>(exact), size = std::abs(want);
  if (!std::isfinite(want)) return got == want || (std::isnan(got) && std::isnan(want)) ? 0 : 1e9;
  const auto error = std::abs(got - exact) / (std::nextafter(size, T(INFINITY)) - size);
  return std::isnan(got) ? 1e9 : static_cast<double>(error);
}

// Both signs, with sizes spread evenly over the powers of two, and the special values.
std::vector<double> spread(int lowest_power, int highest_power) {
  std::vector<double> values = {0.0, -0.0, 1, -1, INFINITY, -INFINITY, NAN};
  Generator random(3);
  for (int i = 0; i < 3000; ++i) {
    const auto power = static_cast<int>(random.next() % (highest_power - lowest_power));
    const double mantissa = 1 + static_cast<double>(random.next() >> 12) * 0x1p-52;
    values.push_back(std::ldexp(i % 2 == 0 ? mantissa : -mantissa, lowest_power + power));
  }
  return values;
}

using Exact = long double (*)(long double);

TEST(Portable, FunctionsOfDoublesAreRoundedAlmostCorrectly) {
  if (!kHasExactReference)
    GTEST_SKIP() << "this C library is less accurate than what it would judge";
  const double limit = std::numeric_limits<long double>::digits > 53 ? 0.51 : 1;
  const auto check = [&](double (*function)(double), Exact exact, int lowest, int highest,
                         double slack = 1) {
    for (const double x : spread(lowest, highest))
      ASSERT_LE(error_of(function(x), exact(x)), limit * slack) << x;
  };
  check(portable::exp, expl, -60, 9);
  check(portable::log, logl, -1070, 1023);
  check(portable::log, logl, -1, 1);
  for (const int highest : {10, 1023}) {
    check(portable::sin, sinl, -30, highest);
    check(portable::cos, cosl, -30, highest);
  }
  check(portable::erfc, erfcl, -8, 4, 80);
  for (const double exponent : {0.0, -3.0, 2.0, 0.37, -41.5, double{INFINITY}}) {
    for (const double x : spread(-20, 20))
      ASSERT_LE(error_of(portable::pow(x, exponent), powl(x, exponent)), limit) << x;
  }
  EXPECT_EQ(portable::exp(710), INFINITY);
  EXPECT_EQ(portable::pow(0.5, 1e308), 0);
  EXPECT_EQ(portable::cos(std::numbers::pi), -1);
}

TEST(Portable, FunctionsOfTensorsAreAccurateOverTheirWholeRange) {
  if (!kHasExactReference)
    GTEST_SKIP() << "this C library is less accurate than what it would judge";
  const auto check = [](Tensor (*function)(const Tensor&), Exact exact, int lowest, int highest,
                        double limit) {
    const std::vector<double> values = spread(lowest, highest);
    const std::vector<float> x(values.begin(), values.end()), y = function(tensor(x)).to_vector();
    for (size_t i = 0; i < x.size(); ++i) ASSERT_LE(error_of(y[i], exact(x[i])), limit) << x[i];
  };
  on_each_variant([&] {
    check(exp, expl, -30, 6, 1);
    check(log, logl, -149, 127, 1);
    check(tanh, tanhl, -120, 8, 3.5);
    for (const int highest : {8, 127}) {
      check(sin, sinl, -20, highest, 2);
      check(cos, cosl, -20, highest, 2);
    }
    check([](const Tensor& x) { return pow(x, -3); }, [](auto x) { return powl(x, -3); }, -60, 60,
          0.51);
    check([](const Tensor& x) { return pow(x, 1.25); }, [](auto x) { return powl(x, 1.25); }, -60,
          60, 0.51);
    const std::vector<float> ends = exp(tensor({-87.5f, -86.9f, 88.72f, 88.73f})).to_vector();
    EXPECT_EQ(ends[0], 0);
    EXPECT_LE(error_of(ends[1], expl(-86.9f)), 1);
    EXPECT_LE(error_of(ends[2], expl(88.72f)), 1);
    EXPECT_EQ(ends[3], INFINITY);
  });
}

// The product lies just off a tie, too near for an f64 to tell, so that a sum in f64 rounds twice.
TEST(Portable, AMultiplyAddRoundsOnceOnEveryVariant) {
  std::vector<float> terms;
  for (const float size : {1.f, 1 + 0x1p-23f, 1 + 0x1p-22f, 2 - 0x1p-23f, 0x1p-140f})
    terms.insert(terms.end(), {size, -size});
  const float a = 1 + 0x1p-20f;
  on_each_variant([&] {
    for (const float c : terms) {
      for (const float scale : {0x1p-24f, -0x1p-24f, 0x1p-100f}) {
        const float b = (1 - 0x1p-20f) * scale;
        // Two rows, since a single one may take the kernel that has no multiply-add.
        const Tensor product = matmul(tensor({1, a, 1, a}, {2, 2}), tensor({c, b}, {2, 1}));
        EXPECT_EQ(product[0].item(), std::fma(a, b, c));
      }
    }
  });
}

TEST(Portable, OfZerosWithBothSignsTheFirstIsTheExtreme) {
  std::vector<float> values(40, -1);
  values[3] = -0.f;
  values[8] = 0.f;
  on_each_variant([&] {
    EXPECT_TRUE(std::signbit(max(tensor(values)).item()));
    EXPECT_FALSE(std::signbit(min(tensor(values) * -1).item()));
  });
}

TEST(Portable, NormalValuesDoNotDependOnTheMathLibrary) {
  const auto expect_portable = [](float u, float v) {
    float values[] = {u, v, u, v};
    kernels::make_normal(values);
    const double radius = std::sqrt(-2 * portable::log(1.0 - u)), angle = 2 * std::numbers::pi * v;
    EXPECT_EQ(values[0], static_cast<float>(radius * portable::cos(angle)));
    EXPECT_EQ(values[1], static_cast<float>(radius * portable::sin(angle)));
  };
  const std::vector<float> uniform = rand({2000}).to_vector();
  for (size_t i = 0; i < uniform.size(); i += 2) expect_portable(uniform[i], uniform[i + 1]);
  // Here a sine or cosine is nearly zero, and all of its digits come from those of pi.
  for (const float turn : {0.f, 0.25f, 0.5f, 0.75f}) {
    for (int steps = 0; steps < 64; ++steps)
      expect_portable(uniform[steps], turn + steps * 0x1p-24f);
  }
  EXPECT_FALSE(kernels::rounds_alike(1 + 0x1p-24 + 0x1p-50));
  EXPECT_TRUE(kernels::rounds_alike(1 + 0x1p-24 + 0x1p-40));
}

}  // namespace
}  // namespace lockstep::test
