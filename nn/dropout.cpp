#include "lockstep/nn/dropout.h"

#include "lockstep/autograd/detail/op.h"
#include "lockstep/autograd/fast/ops.h"
#include "lockstep/nn/detail/draws.h"
#include "lockstep/tensor/detail/own_stream.h"

namespace lockstep::nn {

Dropout::Dropout(double probability) : probability_(probability) {
  LOCKSTEP_REQUIRE(probability >= 0 && probability <= 1,
                   "Dropout: the probability must be in [0, 1], but is {}", probability);
}

// The mask is never stored: the backward pass draws it again.
Tensor Dropout::operator()(const Tensor& input) {
  using lockstep::detail::dense, lockstep::detail::floats;
  if (!is_training() || probability_ == 0) return input;
  const detail::Draw draw = detail::next_dropout(path(), input);
  if (input.numel() == 0) return input;
  const kernels::Dropout mask{draw.rows, static_cast<float>(probability_), draw.key_data(),
                              draw.site, draw.first_row};
  Tensor y = fast::dropout(mask, input).value_or(Tensor());
  if (!y.defined()) {
    const Tensor x = dense("Dropout", input);
    y = empty_like(x);
    kernels::run(x.device(), &kernels::Table::dropout, mask, floats(x), {floats(y)});
  }
  return autograd::record(
      "dropout", y, {input},
      [mask, key = autograd::Saved(draw.key)](const Tensor& dy, autograd::Gradients& dx) {
        // The key that is saved, since `recompute` frees the first one and makes it again.
        kernels::Dropout same = mask;
        same.key = static_cast<const uint64_t*>(key->raw_data());
        kernels::run(dy.device(), &kernels::Table::dropout, same, floats(dense("Dropout", dy)),
                     lockstep::detail::output(dx, 0));
      });
}

void detail::set_dropout_stream(uint64_t stream) { lockstep::detail::set_own_stream(stream); }

}  // namespace lockstep::nn
