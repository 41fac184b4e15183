// Labels and losses, composed from the ops.
#include "lockstep/autograd/detail/losses.h"

#include "lockstep/autograd/detail/op.h"
#include "lockstep/nn/functional.h"

namespace lockstep::nn::functional {

Tensor one_hot(const Tensor& labels, int64_t classes) {
  LOCKSTEP_REQUIRE(classes > 0, "one_hot: the number of classes must be positive, but is {}",
                   classes);
  const Tensor all = arange(classes, DType::i64, labels.device());
  // Looking the labels up checks their range, without waiting for a GPU.
  const Tensor checked =
      index_rows(all, lockstep::detail::dense_indices("one_hot", "labels", labels, all));
  return eq(checked.unsqueeze(-1), all).to(DType::i64);
}

Tensor smooth_l1_loss(const Tensor& input, const Tensor& target, Reduction reduction, double beta) {
  lockstep::detail::require_pair("smooth_l1_loss", input, target);
  LOCKSTEP_REQUIRE(beta >= 0, "smooth_l1_loss: beta must not be negative, but is {}", beta);
  if (beta == 0) return l1_loss(input, target, reduction);
  // The slope is taken for a constant, which gives the gradient of both pieces.
  const Tensor error = input - target, slope = clamp(error.detach() / beta, -1, 1);
  return lockstep::detail::reduced(slope * (error - slope * (beta / 2)), reduction);
}

Tensor kl_div(const Tensor& input, const Tensor& target, const KlDivOptions& options) {
  lockstep::detail::require_pair("kl_div", input, target);
  // A target of 0 adds nothing, though its logarithm is infinite.
  const Tensor terms = options.log_target ? exp(target) * (target - input)
                                          : target * (log(where(eq(target, 0), 1, target)) - input);
  if (options.reduction == KlReduction::none) return terms;
  if (options.reduction == KlReduction::mean) return mean(terms);
  const bool by_rows = options.reduction == KlReduction::batchmean && input.dim() > 0;
  return by_rows ? sum(terms) / static_cast<double>(input.size(0)) : sum(terms);
}

}  // namespace lockstep::nn::functional
