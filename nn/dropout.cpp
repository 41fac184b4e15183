#include "lockstep/nn/dropout.h"

#include "lockstep/autograd/detail/op.h"
#include "lockstep/kernels/detail/philox.h"
#include "lockstep/tensor/detail/own_stream.h"

namespace lockstep::nn {
namespace {

using autograd::Gradients;
using lockstep::detail::floats;

thread_local RandomScope* current_scope = nullptr;

uint64_t site_of(const std::string& path, int64_t earlier_calls) {
  uint64_t site = kernels::derive_key(0, earlier_calls);
  for (const char letter : path) site = kernels::derive_key(site, static_cast<uint8_t>(letter));
  return site;
}

Tensor as_key(uint64_t key) { return tensor<int64_t>({static_cast<int64_t>(key)}); }

// The mask is never stored: the backward pass draws it again.
Tensor drop(const Tensor& input, kernels::Dropout mask, const Tensor& key) {
  mask.key = static_cast<const uint64_t*>(key.raw_data());
  const Tensor x = lockstep::detail::dense("Dropout", input), y = empty_like(x);
  kernels::run(x.device(), &kernels::Table::dropout, mask, floats(x), {floats(y)});
  return autograd::record(
      "dropout", y, {input}, [mask, key = autograd::Saved(key)](const Tensor& dy, Gradients& dx) {
        kernels::run(key->device(), &kernels::Table::dropout, mask, floats(raw::contiguous(dy)),
                     lockstep::detail::output(dx, 0));
      });
}

}  // namespace

Dropout::Dropout(double probability) : probability_(probability) {
  LOCKSTEP_REQUIRE(probability >= 0 && probability <= 1,
                   "Dropout: the probability must be in [0, 1], but is {}", probability);
}

Tensor Dropout::operator()(const Tensor& x) {
  if (!is_training() || probability_ == 0 || x.numel() == 0) return x;
  const auto probability = static_cast<float>(probability_);
  RandomScope* scope = current_scope;
  if (scope == nullptr) {
    const int64_t rows = x.dim() > 0 ? x.size(0) : 1;
    return drop(x, {{rows, x.numel() / rows}, probability},
                as_key(lockstep::detail::next_own_key()).to(x.device()));
  }
  LOCKSTEP_REQUIRE(x.dim() > 0 && scope->rows_ > 0 && x.size(0) % scope->rows_ == 0,
                   "Dropout \"{}\": this pass has {} rows, but the input has the shape {}. Put the "
                   "batch first, so that a row's mask can be the same at any rank count",
                   path(), scope->rows_, to_string(x.shape()));
  if (!scope->key_.defined()) scope->key_ = RandomScope::key(scope->seed_, scope->step_);
  scope->key_ = scope->key_.to(x.device());
  const uint64_t site =
      site_of(path(), std::count(scope->calls_.begin(), scope->calls_.end(), this));
  scope->calls_.push_back(this);
  return drop(
      x, {{scope->rows_, x.numel() / scope->rows_}, probability, nullptr, site, scope->first_row_},
      scope->key_);
}

RandomScope::RandomScope(uint64_t seed, int64_t step, int64_t first_row, int64_t rows)
    : seed_(seed),
      step_(step),
      first_row_(first_row),
      rows_(rows),
      outer_(std::exchange(current_scope, this)) {}

RandomScope::RandomScope(Tensor key, int64_t first_row, int64_t rows)
    : RandomScope(0, 0, first_row, rows) {
  LOCKSTEP_REQUIRE(key.dtype() == DType::i64 && key.numel() == 1,
                   "RandomScope: the key must be one i64, but is {}", raw::describe(key));
  key_ = std::move(key);
}

RandomScope::~RandomScope() { current_scope = outer_; }

Tensor RandomScope::key(uint64_t seed, int64_t step) {
  return as_key(kernels::derive_key(seed, step));
}

void detail::set_dropout_stream(uint64_t stream) { lockstep::detail::set_own_stream(stream); }

}  // namespace lockstep::nn
