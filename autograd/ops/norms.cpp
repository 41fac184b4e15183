#include "lockstep/autograd/detail/norms.h"

#include "lockstep/autograd/detail/op.h"
#include "lockstep/autograd/fast/ops.h"

namespace lockstep {
namespace {

using namespace detail;

// Normalizes `input`, or with a residual their sum, which is returned first.
std::array<Tensor, 2> normalize(const char* op, const Tensor& input, const Tensor& residual,
                                const Tensor& weight, const Tensor& bias, double eps,
                                bool centres = true) {
  const kernels::Rows rows = rows_of(op, input);
  LOCKSTEP_REQUIRE(rows.width > 0, "{}: the last dimension of {} is empty", op,
                   raw::describe(input));
  const Tensor x = dense(op, input), r = dense(op, "residual", residual, input);
  const Tensor w = dense_vector(op, "weight", weight, rows.width, input);
  const Tensor b = dense_vector(op, "bias", bias, rows.width, input);
  const Tensor y = empty_like(x), moments = empty({2, rows.count}, DType::f32, x.device());
  const auto norm_with = [=](const Tensor& scale, const Tensor& shift) {
    return kernels::LayerNorm{rows,          static_cast<float>(eps), floats(scale),
                              floats(shift), floats(moments),         floats(moments) + rows.count,
                              centres};
  };
  Tensor sum = r.defined() ? empty_like(x) : Tensor();
  if (rows.count > 0)
    kernels::run(x.device(), &Table::layer_norm, norm_with(w, b), floats(x), floats(r), floats(sum),
                 floats(y));

  // One kernel, but the graph of two ops: each output then has a gradient of its own.
  if (r.defined()) sum = record("add", sum, {input, residual}, to_both_terms);
  const auto backward = [=, x = Saved(r.defined() ? sum : x), w = Saved(w)](const Tensor& dy,
                                                                            Gradients& dx) {
    if (rows.count == 0) {
      for (int i = 0; i < 3; ++i) dx.add(i, dy);  // A sum over no rows gives zeros.
      return;
    }
    const kernels::Output targets[] = {output(dx, 0), output(dx, 1), output(dx, 2)};
    kernels::run(dy.device(), &Table::layer_norm_backward, norm_with(*w, {}), floats(*x),
                 floats(raw::contiguous(dy)), targets[0], targets[1], targets[2]);
  };
  return {sum, record(centres ? "layer_norm" : op, y, {r.defined() ? sum : input, weight, bias},
                      backward)};
}

}  // namespace

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  if (const auto both = fast::layer_norm(x, {}, weight, bias, eps)) return (*both)[1];
  return normalize("layer_norm", x, {}, weight, bias, eps)[1];
}

std::array<Tensor, 2> add_layer_norm(const Tensor& x, const Tensor& residual, const Tensor& weight,
                                     const Tensor& bias, double eps) {
  if (x.shape() == residual.shape()) {
    if (const auto both = fast::layer_norm(x, residual, weight, bias, eps)) return *both;
    return normalize("add_layer_norm", x, residual, weight, bias, eps);
  }
  const Tensor sum = x + residual;
  return {sum, layer_norm(sum, weight, bias, eps)};
}

Tensor detail::rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  return normalize("rms_norm", x, {}, weight, {}, eps, /*centres=*/false)[1];
}

Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias,
                  double eps) {
  LOCKSTEP_REQUIRE(
      x.dim() >= 2 && groups > 0 && x.shape()[1] % groups == 0,
      "group_norm: the input must be [batch, channels, ...], with channels a multiple of "
      "the {} groups, but has the shape {}",
      groups, to_string(x.shape()));
  const auto [batch, channels, pixels] = raw::extent_around(x.shape(), 1, 1);
  dense_vector("group_norm", "weight", weight, channels, x);
  dense_vector("group_norm", "bias", bias, channels, x);
  const Tensor grouped = x.reshape({batch, groups, channels / groups * pixels});
  Tensor y =
      normalize("group_norm", grouped, {}, {}, {}, eps)[1].reshape({batch, channels, pixels});
  if (weight.defined()) y = y * weight.unsqueeze(1);
  if (bias.defined()) y = y + bias.unsqueeze(1);
  return y.reshape(x.shape());
}

}  // namespace lockstep
