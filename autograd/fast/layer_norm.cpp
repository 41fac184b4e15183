#include "lockstep/autograd/fast/operands.h"

namespace lockstep::fast {

std::optional<std::array<Tensor, 2>> layer_norm(const Tensor& x, const Tensor& residual,
                                                const Tensor& weight, const Tensor& bias,
                                                double eps) {
  if (!keeps_bf16(x.device())) return {};
  const kernels::Rows rows = rows_of("layer_norm", x);
  if (rows.width % 4 != 0 || rows.width > kernels::kWidestFastNorm ||
      !are_operands({x, residual, weight, bias}) || !is_usable(Kernel::layer_norm)) {
    return {};
  }
  // The kernel adds one term of each dtype.
  if (residual.defined() && residual.dtype() == x.dtype()) {
    const Tensor sum = x + residual;
    return std::array{sum, lockstep::layer_norm(sum, weight, bias, eps)};
  }
  Tensor stream, branch;
  for (const Tensor& term : {x, residual}) {
    if (term.defined()) (term.dtype() == DType::f32 ? stream : branch) = aligned(term);
  }
  const Tensor w = dense_vector("layer_norm", "weight", weight, rows.width, x);
  const Tensor b = dense_vector("layer_norm", "bias", bias, rows.width, x);
  const Tensor y = empty(x.shape(), DType::bf16, x.device());
  const Tensor moments = empty({2, rows.count}, DType::f32, x.device());
  const auto norm_with = [=](const Tensor& scale, const Tensor& shift) {
    return kernels::LayerNorm{rows,          static_cast<float>(eps), floats(scale),
                              floats(shift), floats(moments),         floats(moments) + rows.count};
  };
  Tensor sum = branch.defined() ? empty(x.shape(), DType::f32, x.device()) : stream;
  run(&FastTable::layer_norm, norm_with(w, b), floats(stream), halves(branch),
      branch.defined() ? floats(sum) : nullptr, halves(y));

  if (residual.defined()) sum = record("add", sum, {x, residual}, to_both_terms);
  const auto backward = [=, sum = Saved(sum), w = Saved(w)](const Tensor& dy, Gradients& dx) {
    const kernels::Output targets[] = {output(dx, 0), output(dx, 1), output(dx, 2)};
    run(&FastTable::layer_norm_backward, norm_with(*w, {}), floats(*sum),
        halves(dense_as(DType::bf16, dy)), targets[0], targets[1], targets[2]);
  };
  return std::array{
      sum, record("layer_norm", y, {residual.defined() ? sum : x, weight, bias}, backward)};
}

}  // namespace lockstep::fast
