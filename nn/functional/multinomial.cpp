// Tensor::multinomial. It is in this layer because its draws are those of nn/noise.h.
#include <cmath>

#include "lockstep/autograd/detail/op.h"
#include "lockstep/nn/noise.h"

namespace lockstep {
namespace {

// On a GPU this would wait for the host, so there the weights are trusted.
void require_drawable(const Tensor& weights, int64_t needed) {
  if (weights.device() != Device::cpu || weights.numel() == 0) return;
  const float lowest = min(weights).item(), largest_total = max(sum(weights, 1)).item();
  LOCKSTEP_REQUIRE(lowest >= 0 && std::isfinite(largest_total),
                   "multinomial: weights must be finite and not negative, but the least is {}, and "
                   "a row adds up to {}. For logits, apply softmax first",
                   lowest, largest_total);
  const auto fewest = min(sum(gt(weights, 0), 1)).item<int64_t>();
  LOCKSTEP_REQUIRE(fewest >= needed,
                   "multinomial: a row has {} weights above zero, but needs at least {}", fewest,
                   needed);
}

// Sums the weights in pairs, and those in pairs, and walks down that tree with each draw. Unlike a
// search in running sums, rounding can never lead it to a weight of zero.
Tensor with_replacement(const Tensor& weights, const Tensor& uniform) {
  const int64_t rows = weights.size(0);
  std::vector<Tensor> levels;
  Tensor sums = weights;
  while (sums.size(1) > 1) {
    const Tensor even = cat({sums, zeros({rows, sums.size(1) % 2}, DType::f32, sums.device())}, 1);
    levels.push_back(even);
    sums = even.slice(1, 0, INT64_MAX, 2) + even.slice(1, 1, INT64_MAX, 2);
  }
  Tensor left_over = uniform * sums, place = zeros(uniform.shape(), DType::i64, uniform.device());
  for (auto level = levels.rbegin(); level != levels.rend(); ++level) {
    const Tensor left = level->gather(1, 2 * place), right = level->gather(1, 2 * place + 1);
    const Tensor goes_right = ge(left_over, left) * gt(right, 0);
    left_over = where(goes_right, left_over - left, left_over);
    place = 2 * place + goes_right.to(DType::i64);
  }
  return place;
}

// Each class arrives after an exponential time, at the rate of its weight. The first to arrive are
// the sample.
Tensor without_replacement(const Tensor& weights, const Tensor& uniform, int64_t count) {
  const Tensor earliness = log(weights) - log(-log(maximum(uniform, 0x1p-25)));
  return where(gt(weights, 0), earliness, -INFINITY).topk(count).indices;
}

}  // namespace

Tensor Tensor::multinomial(int64_t count, bool replacement) const {
  LOCKSTEP_REQUIRE((dim() == 1 || dim() == 2) && size(-1) > 0,
                   "multinomial: the weights must be [classes] or [rows, classes], with at least "
                   "one class, but have the shape {}",
                   to_string(shape()));
  LOCKSTEP_REQUIRE(count > 0 && (replacement || count <= size(-1)),
                   "multinomial: cannot draw {} samples from {} classes {} replacement", count,
                   size(-1), replacement ? "with" : "without");
  const Tensor weights = detail::dense("multinomial", (dim() == 1 ? unsqueeze(0) : *this).detach());
  require_drawable(weights, replacement ? 1 : count);
  const Shape draws{weights.size(0), replacement ? count : size(-1)};
  const Tensor uniform =
      dim() == 1 ? shared_rand(draws, device()) : rand_like(empty(draws, DType::f32, device()));
  const Tensor picks = replacement ? with_replacement(weights, uniform)
                                   : without_replacement(weights, uniform, count);
  return dim() == 1 ? picks.squeeze(0) : picks;
}

}  // namespace lockstep
