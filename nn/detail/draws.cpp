#include "lockstep/nn/detail/draws.h"

#include <mutex>
#include <set>
#include <utility>

#include "lockstep/autograd/detail/node.h"
#include "lockstep/kernels/detail/philox.h"
#include "lockstep/kernels/log.h"
#include "lockstep/tensor/detail/own_stream.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep::nn {
namespace {

using detail::Draw;
using detail::Draws;
using kernels::derive_key;

// Keep the kinds of draw apart.
enum DrawSalt : uint8_t { kDropoutSalt, kNoiseSalt, kSharedSalt };

thread_local std::unique_ptr<Draws> current_draws;

Tensor as_key(uint64_t key) { return tensor<int64_t>({static_cast<int64_t>(key)}); }

Tensor key_on(Draws& scope, Device device) {
  if (!scope.key.defined()) scope.key = RandomScope::key(scope.seed, scope.step);
  return scope.key = scope.key.to(device);
}

// Whether the shape shows that the first dimension is something other than the pass's rows. Whole
// multiples pass for parts of rows, unless the tensor looks like [time, rows, ...] or is a weight.
bool lacks_rows(const Tensor& x, int64_t rows) {
  const lockstep::detail::Node* node = lockstep::detail::node_of(x);
  if (x.dim() == 0 || (node != nullptr && node->listener != nullptr)) return true;
  const int64_t first = x.size(0);
  if (first == rows) return false;
  return first == 0 || rows == 0 || first % rows != 0 || (x.dim() > 2 && x.size(1) == rows) ||
         (node != nullptr && node->is_leaf());
}

void notice_once(const std::string& who, const Tensor& x, int64_t rows) {
  static std::mutex mutex;
  static std::set<std::string> told;
  if (const std::lock_guard lock(mutex); !told.insert(who).second) return;
  log_notice(fmt::format(
      "{} got the shape {} in a pass of {} rows. Its first dimension is not the batch's rows, so "
      "what is drawn depends on the rank count. Put the batch first. For rows that are routed or "
      "filtered, draw for the whole batch and pick those rows. For a weight, use shared_rand or "
      "shared_randn",
      who, to_string(x.shape()), rows));
}

Draw from_own_stream(const Tensor& x) {
  const int64_t rows = x.dim() > 0 && x.size(0) > 0 ? x.size(0) : 1;
  return {as_key(lockstep::detail::next_own_key()).to(x.device()), 0, {rows, x.numel() / rows}, 0};
}

// A tensor that does not divide into the pass's rows is drawn as the first of them, which no other
// pass of this step has.
Draw by_row(Draws& scope, uint64_t site, const Tensor& x) {
  const bool divides = x.dim() > 0 && scope.rows > 0 && x.size(0) % scope.rows == 0;
  const int64_t rows = divides ? scope.rows : 1;
  return {key_on(scope, x.device()), site, {rows, x.numel() / rows}, scope.first_row};
}

}  // namespace

Draw detail::next_dropout(const std::string& path, const Tensor& x) {
  if (current_draws == nullptr) return from_own_stream(x);
  Draws& scope = *current_draws;
  if (lacks_rows(x, scope.rows)) notice_once(fmt::format("Dropout \"{}\"", path), x, scope.rows);
  uint64_t site = derive_key(kDropoutSalt, scope.dropout_calls[path]++);
  for (const char letter : path) site = derive_key(site, static_cast<uint8_t>(letter));
  return by_row(scope, site, x);
}

Draw detail::next_noise(const char* function, const Tensor& model) {
  if (current_draws == nullptr) return from_own_stream(model);
  Draws& scope = *current_draws;
  if (lacks_rows(model, scope.rows)) notice_once(function, model, scope.rows);
  return by_row(scope, derive_key(kNoiseSalt, scope.noise_calls++), model);
}

Draw detail::next_shared(const Shape& shape, Device device) {
  const kernels::Rows rows{1, shape.numel()};
  if (current_draws == nullptr) return {as_key(default_generator().next()).to(device), 0, rows, 0};
  Draws& scope = *current_draws;
  return {key_on(scope, device), derive_key(kSharedSalt, scope.shared_calls++), rows, 0};
}

detail::RandomState detail::RandomState::current() {
  RandomState state;
  if (current_draws != nullptr) state.scope_ = *current_draws;
  state.generator_ = default_generator();
  state.own_position_ = lockstep::detail::own_stream_position();
  return state;
}

void detail::RandomState::restore() const {
  current_draws = scope_ ? std::make_unique<Draws>(*scope_) : nullptr;
  default_generator() = generator_;
  lockstep::detail::seek_own_stream(own_position_);
}

RandomScope::RandomScope(uint64_t seed, int64_t step, int64_t first_row, int64_t rows)
    : outer_(std::exchange(current_draws,
                           std::make_unique<Draws>(Draws{seed, step, first_row, rows}))) {}

RandomScope::RandomScope(Tensor key, int64_t first_row, int64_t rows)
    : RandomScope(0, 0, first_row, rows) {
  LOCKSTEP_REQUIRE(key.dtype() == DType::i64 && key.numel() == 1,
                   "RandomScope: the key must be one i64, but is {}", raw::describe(key));
  current_draws->key = std::move(key);
}

RandomScope::~RandomScope() { current_draws = std::move(outer_); }

Tensor RandomScope::key(uint64_t seed, int64_t step) { return as_key(derive_key(seed, step)); }

}  // namespace lockstep::nn
