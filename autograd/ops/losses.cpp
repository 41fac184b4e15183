#include "lockstep/autograd/detail/losses.h"

#include "lockstep/autograd/detail/op.h"
#include "lockstep/autograd/fast/ops.h"

namespace lockstep {
namespace {

using namespace detail;
namespace op = kernels::op;

// With class weights or smoothed labels, from the plain loss of each row.
Tensor weighted_cross_entropy(const Tensor& logits, const Tensor& any_labels,
                              const CrossEntropyOptions& options) {
  const double smoothing = options.label_smoothing;
  LOCKSTEP_REQUIRE(smoothing >= 0 && smoothing <= 1,
                   "cross_entropy: label_smoothing must be in [0, 1], but is {}", smoothing);
  Tensor losses = cross_entropy(logits, any_labels, {options.ignore_index, Reduction::none});
  const int64_t classes = logits.size(-1);
  const Tensor labels = dense_indices("cross_entropy", "labels", any_labels, logits);
  const Tensor weight =
      options.weight.defined()
          ? dense_vector("cross_entropy", "weight", options.weight.detach(), classes, logits)
          : ones({classes}, DType::f32, logits.device());
  const Tensor counts = ne(labels, static_cast<double>(options.ignore_index));
  const Tensor label_weights = where(counts, index_rows(weight, where(counts, labels, 0)), 0);
  losses = losses * label_weights;
  if (smoothing > 0) {
    // An ignored row may hold anything, such as minus infinity throughout.
    const Tensor logs = log_softmax(where(counts.unsqueeze(-1), logits, 0));
    losses = (1 - smoothing) * losses - smoothing * where(counts, mean(logs * weight, -1), 0);
  }
  if (options.reduction != Reduction::mean) return reduced(losses, options.reduction);
  const Tensor total = sum(losses), count = sum(label_weights);
  if (!options.weight.defined()) return total / count;
  // An op of its own, so that Trainer can compare the divisor with the loss's weight.
  return record(
      "class_weighted_mean", total.detach() / count, {total, count},
      [count = Saved(count)](const Tensor& dy, Gradients& dx) { dx.add(0, dy / *count); });
}

}  // namespace

Tensor cross_entropy(const Tensor& input, const Tensor& any_labels,
                     const CrossEntropyOptions& options) {
  if (options.weight.defined() || options.label_smoothing != 0)
    return weighted_cross_entropy(input, any_labels, options);
  const kernels::Rows rows = rows_of("cross_entropy", input);
  Shape expected = input.shape();
  expected.erase(input.dim() - 1);
  LOCKSTEP_REQUIRE(
      any_labels.shape() == expected && rows.width > 0,
      "cross_entropy: logits of the shape {} need at least one class, last, and labels of "
      "the shape {}, but the labels have {}",
      to_string(input.shape()), to_string(expected), to_string(any_labels.shape()));
  const Tensor labels = dense_indices("cross_entropy", "labels", any_labels, input);
  if (const auto loss = fast::cross_entropy(input, labels, options.ignore_index, options.reduction))
    return *loss;
  const Tensor logits = dense("cross_entropy", input);
  const Device device = logits.device();
  const Tensor losses = empty(expected, DType::f32, device), counted = empty_like(losses),
               log_sum_exp = empty({2, rows.count}, DType::f32, device);
  if (rows.count > 0) {
    kernels::run(device, &Table::cross_entropy, rows, floats(logits), labels.data<int64_t>(),
                 options.ignore_index, floats(losses), floats(counted), floats(log_sum_exp));
    raw::check_indices(device);
  }
  const Tensor count = options.reduction == Reduction::mean ? raw::sum_to(counted, {}) : Tensor();
  const Tensor total = options.reduction == Reduction::none ? losses : raw::sum_to(losses, {});
  return record("cross_entropy", count.defined() ? total / count : total, {input},
                [=, ignored = options.ignore_index, logits = Saved(logits), labels = Saved(labels)](
                    const Tensor& dy, Gradients& dx) {
                  const kernels::Output target = output(dx, 0);
                  if (rows.count == 0) return;
                  const Tensor dloss = count.defined() ? dy / count : raw::contiguous(dy);
                  kernels::run(device, &Table::cross_entropy_backward, rows, floats(*logits),
                               labels->data<int64_t>(), ignored, floats(log_sum_exp), floats(dloss),
                               dloss.dim() > 0 ? 1 : 0, target);
                });
}

Tensor mse_loss(const Tensor& input, const Tensor& target, Reduction reduction) {
  require_pair("mse_loss", input, target);
  if (reduction == Reduction::none || input.numel() == 0)
    return reduced(pow(input - target, 2), reduction);
  if (input.dtype() == DType::bf16 || target.dtype() == DType::bf16)
    return mse_loss(widened(input), widened(target), reduction);
  const Tensor error = raw::binary<op::Sub>(input, target);
  Tensor loss = empty({}, DType::f32, error.device());
  kernels::run(loss.device(), &Table::sum_squares, error.numel(), floats(error), {floats(loss)});
  const Tensor count =
      raw::scalar_like(loss, reduction == Reduction::mean ? static_cast<double>(error.numel()) : 1);
  raw::binary_in_place<op::Div>(loss, count);
  return record("mse_loss", std::move(loss), {input, target}, [=](const Tensor& dy, Gradients& dx) {
    // A graph runs once, so the error's memory can become the gradient.
    const Tensor slope = raw::binary<op::Add>(dy, dy);
    raw::binary_in_place<op::Div>(slope, count);
    raw::binary_in_place<op::Mul>(error, slope);
    dx.add(0, error);
    if (dx.wanted(1)) dx.add(1, -error);
  });
}

Tensor l1_loss(const Tensor& input, const Tensor& target, Reduction reduction) {
  require_pair("l1_loss", input, target);
  return reduced(abs(input - target), reduction);
}

// As in PyTorch, the logarithms stop at -100 and the gradient's divisor at 1e-12.
Tensor binary_cross_entropy(const Tensor& probabilities, const Tensor& target,
                            Reduction reduction) {
  require_pair("binary_cross_entropy", probabilities, target);
  const Tensor p = widened(probabilities.detach()), t = widened(target.detach());
  // On a GPU this would wait for the host. There the loss is NaN.
  if (p.device() == Device::cpu && p.numel() > 0) {
    const float lowest = min(p).item(), highest = max(p).item();
    LOCKSTEP_REQUIRE(
        !(lowest < 0 || highest > 1),
        "binary_cross_entropy: probabilities must be in [0, 1], but range from {} to {}. "
        "For logits, use binary_cross_entropy_with_logits",
        lowest, highest);
  }
  const Tensor log_yes = maximum(log(p), -100), log_no = maximum(log(1 - p), -100);
  const auto backward = [=, p = Saved(p), t = Saved(t)](const Tensor& dy, Gradients& dx) {
    if (dx.wanted(0)) dx.add(0, dy * (*p - *t) / maximum(*p * (1 - *p), 1e-12));
    if (dx.wanted(1)) dx.add(1, dy * (log_no - log_yes));
  };
  return reduced(record("binary_cross_entropy", (t - 1) * log_no - t * log_yes,
                        {probabilities, target}, backward),
                 reduction);
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        Reduction reduction) {
  require_pair("binary_cross_entropy_with_logits", logits, target);
  return reduced(target * softplus(-logits) + (1 - target) * softplus(logits), reduction);
}

}  // namespace lockstep
