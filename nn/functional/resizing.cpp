// Padding, interpolation and adaptive pooling. Each changes one dimension at a time.
#include <algorithm>
#include <cmath>

#include "lockstep/nn/functional.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep::nn::functional {
namespace {

Tensor pick_along(const Tensor& x, int dim, const std::vector<int64_t>& places) {
  return x.index_select(dim, tensor(places).to(x.device()));
}

Tensor pad_with_constant(const Tensor& x, int dim, int64_t before, int64_t after, double value) {
  const auto border = [&](int64_t width) {
    Shape shape = x.shape();
    shape[dim] = std::max<int64_t>(width, 0);
    return full(shape, value, x.dtype(), x.device());
  };
  const Tensor kept =
      x.slice(dim, std::max<int64_t>(-before, 0), x.size(dim) + std::min<int64_t>(after, 0));
  return cat({border(before), kept, border(after)}, dim);
}

Tensor pad_with_own_elements(const Tensor& x, int dim, int64_t before, int64_t after,
                             PadMode mode) {
  const int64_t length = x.size(dim), last = length - 1;
  const int64_t most = mode == PadMode::reflect    ? last
                       : mode == PadMode::circular ? length
                                                   : INT64_MAX;
  LOCKSTEP_REQUIRE(length > 0 && std::max(before, after) <= most,
                   "pad: dimension {} of the shape {} is too short to supply {} elements in this "
                   "mode",
                   dim, to_string(x.shape()), std::max(before, after));
  const Tensor places =
      arange(before + length + after, DType::i64, x.device()) - static_cast<double>(before);
  const Tensor nearest = clamp(places, 0, static_cast<double>(last));
  if (mode == PadMode::replicate) return x.index_select(dim, nearest);
  if (mode == PadMode::reflect) return x.index_select(dim, 2 * nearest - places);
  return x.index_select(dim, places - clamp(places - nearest, -1, 1) * static_cast<double>(length));
}

Tensor average_along(const Tensor& x, int dim, int64_t out) {
  const int64_t in = x.size(dim);
  if (in % out == 0) {
    Shape grouped = x.shape();
    grouped[dim] = out;
    grouped.insert(dim + 1, in / out);
    return mean(x.reshape(grouped), dim + 1);
  }
  std::vector<Tensor> windows;
  for (int64_t i = 0; i < out; ++i)
    windows.push_back(mean(x.slice(dim, i * in / out, ((i + 1) * in + out - 1) / out), dim));
  return stack(windows, dim);
}

Tensor adaptive_average(const char* op, Tensor x, const Shape& sizes) {
  for (int i = 0; i < sizes.size(); ++i) {
    const int dim = x.dim() - sizes.size() + i;
    LOCKSTEP_REQUIRE(dim >= 0 && x.size(dim) > 0 && sizes[i] > 0,
                     "{}: the shape {} cannot be pooled to the size {}. Neither may be empty there",
                     op, to_string(x.shape()), to_string(sizes));
    x = average_along(x, dim, sizes[i]);
  }
  return x;
}

// Keys's cubic, with a = -0.75.
float cubic_weight(float distance) {
  constexpr float kA = -0.75f;
  if (distance <= 1) return ((kA + 2) * distance - (kA + 3)) * distance * distance + 1;
  return ((kA * distance - 5 * kA) * distance + 8 * kA) * distance - 4 * kA;
}

// An output is a weighted sum of `taps` neighbouring inputs. Places are worked out in f32, as
// PyTorch's are, so that both pick the same neighbours. `step` is the inputs per output.
Tensor resample_along(const Tensor& x, int dim, int64_t out, float step, int taps, bool aligned) {
  const int64_t last = x.size(dim) - 1;
  if (out == last + 1) return x.clone();  // Whatever the factor, as in PyTorch.
  if (aligned) step = out > 1 ? static_cast<float>(last) / static_cast<float>(out - 1) : 0;
  Shape column{out};
  for (int after = dim + 1; after < x.dim(); ++after) column.push_back(1);
  Tensor y;
  for (int tap = 0; tap < taps; ++tap) {
    std::vector<int64_t> places(out);
    std::vector<float> weights(out);
    for (int64_t i = 0; i < out; ++i) {
      const auto at = static_cast<float>(i);
      float source = aligned || taps == 1 ? step * at : step * (at + 0.5f) - 0.5f;
      if (taps == 2) source = std::max(source, 0.f);
      const int64_t place = static_cast<int64_t>(std::floor(source)) + tap - (taps == 4 ? 1 : 0);
      const float distance = std::abs(source - static_cast<float>(place));
      places[i] = std::clamp<int64_t>(place, 0, last);
      weights[i] = taps == 4 ? cubic_weight(distance) : 1 - distance;
    }
    if (taps == 1) return pick_along(x, dim, places);
    const Tensor term = pick_along(x, dim, places) * tensor(weights, column).to(x.device());
    y = tap == 0 ? term : y + term;
  }
  return y;
}

}  // namespace

Tensor pad(const Tensor& x, const std::vector<int64_t>& amounts, const PadOptions& options) {
  LOCKSTEP_REQUIRE(amounts.size() % 2 == 0 && amounts.size() <= 2 * static_cast<size_t>(x.dim()),
                   "pad: {} amounts do not fit the shape {}. Give two for each dimension, from the "
                   "last",
                   amounts.size(), to_string(x.shape()));
  Tensor y = amounts.empty() ? x.clone() : x;
  for (size_t i = 0; i < amounts.size(); i += 2) {
    const int dim = x.dim() - 1 - static_cast<int>(i / 2);
    const int64_t before = amounts[i], after = amounts[i + 1];
    LOCKSTEP_REQUIRE(std::min(before, after) >= -x.size(dim) &&
                         std::max(before, after) <= INT32_MAX && before + after >= -x.size(dim),
                     "pad: the amounts {} and {} must be below 2^31, and crop no more than the {} "
                     "elements of dimension {}",
                     before, after, x.size(dim), dim);
    y = options.mode == PadMode::constant
            ? pad_with_constant(y, dim, before, after, options.value)
            : pad_with_own_elements(y, dim, before, after, options.mode);
  }
  return y;
}

Tensor interpolate(const Tensor& x, const InterpolateOptions& options) {
  const auto& [sizes, factors, mode, aligned] = options;
  const size_t given = sizes.size() + factors.size();
  LOCKSTEP_REQUIRE(x.dim() > 2 && sizes.empty() != factors.empty() &&
                       (given == 1 || given + 2 == static_cast<size_t>(x.dim())),
                   "interpolate: got {} sizes and {} factors for the shape {}. The input must be "
                   "[batch, channels, ...], with either sizes or factors: one, or one for each "
                   "further dimension",
                   sizes.size(), factors.size(), to_string(x.shape()));
  const bool is_area = mode == InterpolateMode::area;
  const int taps = mode == InterpolateMode::nearest ? 1 : mode == InterpolateMode::bicubic ? 4 : 2;
  LOCKSTEP_REQUIRE(!aligned || (taps > 1 && !is_area),
                   "interpolate: align_corners is for the linear and cubic modes only");
  Tensor y = x;
  for (int dim = x.dim() - 1; dim >= 2; --dim) {
    const size_t own = given == 1 ? 0 : dim - 2;
    const auto in = static_cast<double>(x.size(dim));
    const double out =
        sizes.empty() ? std::floor(in * factors[own]) : static_cast<double>(sizes[own]);
    LOCKSTEP_REQUIRE(in > 0 && out >= 1 && out <= 1 << 24,
                     "interpolate: dimension {} of the shape {} would get the size {}, but it "
                     "needs elements, and may get from 1 to 2^24",
                     dim, to_string(x.shape()), out);
    const auto step = static_cast<float>(sizes.empty() ? 1 / factors[own] : in / out);
    y = is_area ? average_along(y, dim, static_cast<int64_t>(out))
                : resample_along(y, dim, static_cast<int64_t>(out), step, taps, aligned);
  }
  return y;
}

Tensor adaptive_avg_pool1d(const Tensor& x, int64_t size) {
  return adaptive_average("adaptive_avg_pool1d", x, {size});
}

Tensor adaptive_avg_pool2d(const Tensor& x, Size2d size) {
  return adaptive_average("adaptive_avg_pool2d", x, {size.height, size.width});
}

}  // namespace lockstep::nn::functional
