// Tensor's methods that sum along a dimension, composed from the ops.
#include <cmath>

#include "lockstep/autograd/detail/op.h"

namespace lockstep {
namespace {

// A standard deviation of 0 has the gradient 0, as in PyTorch, though the root's is infinite.
Tensor root_of_variance(const Tensor& variance) {
  const Tensor is_zero = eq(variance, 0);
  return where(is_zero, 0, sqrt(where(is_zero, 1, variance)));
}

}  // namespace

Tensor Tensor::var(const Shape& dims, const VarOptions& options) const {
  detail::require_floats("var", "input", *this);
  Tensor first = detach();
  double count = 1;
  for (const int64_t asked : dims) {
    const int along = raw::checked_dim("var", static_cast<int>(asked), shape());
    first = first.slice(along, 0, 1);
    count *= static_cast<double>(shape()[along]);
  }
  // Without the first element, a large mean costs no accuracy and a constant gives exactly 0.
  const Tensor shifted = *this - first;
  const Tensor squares = sum(pow(shifted - mean(shifted, dims, true), 2), dims, options.keepdim);
  return squares / std::max(count - options.correction, 0.0);
}

Tensor Tensor::var(int along, const VarOptions& options) const {
  return var(Shape{along}, options);
}
Tensor Tensor::var() const { return flatten().var(0); }

Tensor Tensor::std(const Shape& dims, const VarOptions& options) const {
  return root_of_variance(var(dims, options));
}
Tensor Tensor::std(int along, const VarOptions& options) const {
  return std(Shape{along}, options);
}
Tensor Tensor::std() const { return root_of_variance(var()); }

Tensor Tensor::logsumexp(int along, bool keepdim) const {
  along = raw::checked_dim("logsumexp", along, shape());
  if (shape()[along] == 0) return log(sum(*this, along, keepdim));
  const Tensor top = max(detach(), along, true);
  const Tensor shift = where(eq(abs(top), INFINITY), 0, top);
  const Tensor y = log(sum(exp(*this - shift), along, true)) + shift;
  return keepdim ? y : y.squeeze(along);
}

// Hillis and Steele's scan: after each round an element holds the sum of twice as many. So the
// rounding error grows with the logarithm of the length, and a GPU has work for all its threads.
Tensor Tensor::cumsum(int along) const {
  const int64_t length = shape()[raw::checked_dim("cumsum", along, shape())];
  Tensor y = is_floating(dtype()) ? *this : to(DType::i64);
  if (length < 2) return y.clone();
  for (int64_t reach = 1; reach < length; reach *= 2) {
    y = cat({y.slice(along, 0, reach), y.slice(along, reach) + y.slice(along, 0, length - reach)},
            along);
  }
  return y;
}

}  // namespace lockstep
