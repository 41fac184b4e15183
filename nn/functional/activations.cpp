// Activations and normalizations, composed from the ops.
#include <cmath>

#include "lockstep/autograd/detail/norms.h"
#include "lockstep/autograd/detail/op.h"
#include "lockstep/nn/functional.h"

namespace lockstep::nn::functional {
namespace {

// A norm of 0 has the gradient 0, though the root's is infinite.
Tensor norm_along(const Tensor& x, double p, int dim) {
  if (std::isinf(p)) return max(abs(x), dim, true);
  const Tensor total = sum(pow(p == 2 ? x : abs(x), p), dim, true), is_zero = eq(total, 0);
  const Tensor positive = where(is_zero, 1, total);
  return where(is_zero, 0, p == 2 ? sqrt(positive) : pow(positive, 1 / p));
}

}  // namespace

Tensor silu(const Tensor& x) { return x * sigmoid(x); }

Tensor leaky_relu(const Tensor& x, double negative_slope) {
  return x * where(gt(x, 0), 1, negative_slope);
}

// exp(x) - 1 equals tanh(x / 2) (exp(x) + 1), which does not cancel near zero.
Tensor elu(const Tensor& x, double alpha) {
  const Tensor is_positive = gt(x, 0), rest = where(is_positive, 0, x);
  return where(is_positive, x, alpha * tanh(rest / 2) * (exp(rest) + 1));
}

Tensor normalize(const Tensor& x, const NormalizeOptions& options) {
  LOCKSTEP_REQUIRE(options.p > 0, "normalize: p must be positive, but is {}", options.p);
  const int dim = raw::checked_dim("normalize", options.dim, x.shape());
  return x / maximum(norm_along(x, options.p, dim), options.eps);
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  if (lockstep::detail::rows_of("rms_norm", x).width == 0) return x.clone();
  return lockstep::detail::rms_norm(x, weight, eps);
}

}  // namespace lockstep::nn::functional
