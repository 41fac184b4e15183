#include "lockstep/nn/init.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <span>

#include "lockstep/autograd/ops.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/portable.h"
#include "lockstep/tensor/random.h"

namespace lockstep::nn::init {
namespace {

Tensor overwrite(const char* name, const Tensor& x, const Tensor& values) {
  LOCKSTEP_REQUIRE(is_floating(x.dtype()), "{}: the tensor must hold floats, but is {}", name,
                   to_string(x.dtype()));
  x.detach().copy_(values);
  return x;
}

double fan_of(const char* name, const Tensor& weight, FanMode mode) {
  LOCKSTEP_REQUIRE(weight.dim() >= 2, "{}: a weight must be [out, in, ...], but has the shape {}",
                   name, to_string(weight.shape()));
  if (weight.numel() == 0) return 1;
  const int64_t fan = weight.numel() / weight.size(mode == FanMode::fan_in ? 0 : 1);
  return static_cast<double>(fan);
}

double xavier_std(const char* name, const Tensor& weight, double gain) {
  const double fans =
      fan_of(name, weight, FanMode::fan_in) + fan_of(name, weight, FanMode::fan_out);
  return gain * std::sqrt(2 / fans);
}

double kaiming_std(const char* name, const Tensor& weight, const KaimingOptions& options) {
  return calculate_gain(options.nonlinearity, options.a) /
         std::sqrt(fan_of(name, weight, options.mode));
}

Tensor uniform_with_std(const Tensor& x, double std) {
  return uniform_(x, -std::numbers::sqrt3 * std, std::numbers::sqrt3 * std);
}

// The chance that a standard normal value lies above z.
double tail_above(double z) { return portable::erfc(z / std::numbers::sqrt2) / 2; }

// The inverse, for a chance of at most a half, by Newton's method on the logarithm.
double value_with_tail(double chance) {
  double z = std::sqrt(-2 * portable::log(2 * chance));
  for (int round = 0; round < 5; ++round) {
    const double tail = tail_above(z);
    z += portable::log(tail / chance) * tail * std::sqrt(2 * std::numbers::pi) *
         portable::exp(z * z / 2);
  }
  return z;
}

}  // namespace

double calculate_gain(Nonlinearity nonlinearity, double negative_slope) {
  if (nonlinearity == Nonlinearity::tanh) return 5.0 / 3;
  if (nonlinearity == Nonlinearity::selu) return 0.75;
  if (nonlinearity == Nonlinearity::relu) return std::numbers::sqrt2;
  if (nonlinearity != Nonlinearity::leaky_relu) return 1;
  return std::sqrt(2 / (1 + negative_slope * negative_slope));
}

Tensor constant_(const Tensor& x, double value) {
  x.detach().fill_(value);
  return x;
}

Tensor zeros_(const Tensor& x) { return constant_(x, 0); }
Tensor ones_(const Tensor& x) { return constant_(x, 1); }

Tensor uniform_(const Tensor& x, double a, double b) {
  LOCKSTEP_REQUIRE(a <= b, "uniform_: a ({}) must not be above b ({})", a, b);
  return overwrite("uniform_", x, rand(x.shape()) * (b - a) + a);
}

Tensor normal_(const Tensor& x, double mean, double std) {
  LOCKSTEP_REQUIRE(std >= 0, "normal_: std must not be negative, but is {}", std);
  return overwrite("normal_", x, randn(x.shape()) * std + mean);
}

// A normal draw that falls outside is replaced by one from the inverse of the distribution.
Tensor trunc_normal_(const Tensor& x, double mean, double std, double a, double b) {
  const double low = (a - mean) / std, high = (b - mean) / std;
  LOCKSTEP_REQUIRE(std > 0 && a < b && low < 30 && high > -30,
                   "trunc_normal_: std ({}) must be positive, and [{}, {}] must come within 30 of "
                   "it from the mean ({})",
                   std, a, b, mean);
  const double sign = high < 0 ? -1 : 1;  // Chances are precise in the upper tail only.
  const double from = tail_above(sign * low), to = tail_above(sign * high);
  const Tensor values = randn(x.shape()) * std + mean;
  for (float& value : std::span(values.data<float>(), values.numel())) {
    if (value >= a && value <= b) continue;
    const double share = (static_cast<double>(default_generator().next() >> 12) + 0.5) * 0x1p-52;
    const double chance = from + share * (to - from);
    const double z = chance <= 0.5 ? value_with_tail(chance) : -value_with_tail(1 - chance);
    value = static_cast<float>(std::clamp(mean + sign * z * std, a, b));
  }
  return overwrite("trunc_normal_", x, values);
}

Tensor xavier_uniform_(const Tensor& weight, double gain) {
  return uniform_with_std(weight, xavier_std("xavier_uniform_", weight, gain));
}

Tensor xavier_normal_(const Tensor& weight, double gain) {
  return normal_(weight, 0, xavier_std("xavier_normal_", weight, gain));
}

Tensor kaiming_uniform_(const Tensor& weight, const KaimingOptions& options) {
  return uniform_with_std(weight, kaiming_std("kaiming_uniform_", weight, options));
}

Tensor kaiming_normal_(const Tensor& weight, const KaimingOptions& options) {
  return normal_(weight, 0, kaiming_std("kaiming_normal_", weight, options));
}

// Gram and Schmidt's method. A second round removes what rounding left of the earlier rows.
Tensor orthogonal_(const Tensor& weight, double gain) {
  const auto columns = static_cast<int64_t>(fan_of("orthogonal_", weight, FanMode::fan_in));
  if (weight.numel() == 0) return weight;
  const int64_t rows = weight.size(0);
  const Autocast precision(DType::f32);
  const Tensor basis = randn({std::min(rows, columns), std::max(rows, columns)});
  for (int64_t i = 0; i < basis.size(0); ++i) {
    const Tensor row = basis[i], earlier = basis.slice(0, 0, i);
    for (int round = 0; round < 2; ++round) row.sub_(matmul(matmul(earlier, row), earlier));
    row.div_(sqrt(sum(row * row)));
  }
  const Tensor values = rows <= columns ? basis : basis.transpose(0, 1);
  return overwrite("orthogonal_", weight, values.reshape(weight.shape()) * gain);
}

}  // namespace lockstep::nn::init
