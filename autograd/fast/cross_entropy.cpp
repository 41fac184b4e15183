#include "lockstep/autograd/fast/operands.h"

namespace lockstep::fast {

std::optional<Tensor> cross_entropy(const Tensor& input, const Tensor& labels, int64_t ignore_index,
                                    Reduction reduction) {
  if (input.dtype() != DType::bf16 || !are_operands({input}) || !kernels::fast_table().has_bf16 ||
      !is_usable(Kernel::cross_entropy)) {
    return {};
  }
  const kernels::Rows rows = rows_of("cross_entropy", input);
  const Tensor logits = as_padded(input);
  const Tensor losses = empty(labels.shape(), DType::f32, Device::cuda);
  const Tensor counted = empty_like(losses);
  const Tensor normalizers = empty({2, rows.count}, DType::f32, Device::cuda);
  const auto describe = [=](const Tensor& values, const Tensor& classes) {
    return kernels::HalfLogits{rows,
                               halves(values),
                               kernels::padded_width(rows.width),
                               classes.data<int64_t>(),
                               ignore_index,
                               floats(normalizers)};
  };
  run(&FastTable::cross_entropy, describe(logits, labels), floats(losses), floats(counted));

  const Tensor each = record(
      "cross_entropy", losses, {input},
      [=, logits = Saved(logits), labels = Saved(labels)](const Tensor& dy, Gradients& dx) {
        // A graph runs once, so logits that nobody else holds can become their own gradient.
        Tensor gradient = raw::is_sole_owner(*logits) ? *logits : empty_padded(logits->shape());
        run(&FastTable::cross_entropy_backward, describe(*logits, *labels),
            floats(raw::contiguous(dy)), halves(gradient));
        dx.add(0, std::move(gradient));
      });
  if (reduction == Reduction::none) return each;
  return reduction == Reduction::sum ? sum(each) : sum(each) / sum(counted);
}

}  // namespace lockstep::fast
