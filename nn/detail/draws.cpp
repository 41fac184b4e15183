#include "lockstep/nn/detail/draws.h"

#include <mutex>
#include <set>
#include <string_view>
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
using detail::Place;
using kernels::derive_key;
using lockstep::detail::Node;

// Keep the kinds of draw apart.
enum DrawSalt : uint8_t { kDropoutSalt, kNoiseSalt, kSharedSalt, kSalts };

thread_local std::unique_ptr<Draws> current_draws;

Tensor as_key(uint64_t key) { return tensor<int64_t>({static_cast<int64_t>(key)}); }

Tensor key_on(Draws& scope, Device device) {
  if (!scope.key.defined()) scope.key = RandomScope::key(scope.seed, scope.step);
  return scope.key = scope.key.to(device);
}

uint64_t site_of(const Draws& scope, DrawSalt salt, int64_t call) {
  return derive_key(salt + kSalts * static_cast<uint64_t>(scope.place), call);
}

// Whether the graph shows that a reshape cut the rows into parts, as for [rows * heads, ...].
bool has_parts_of_rows(const Node* node, int64_t rows) {
  while (node != nullptr && !node->inputs.empty() && node->shape.size() > 0 &&
         node->shape[0] % rows == 0) {
    const Node* input = node->inputs[0].get();
    if (input != nullptr && input->shape.size() > 0 && input->shape[0] == rows)
      return std::string_view(node->op) == "reshape";
    node = input;
  }
  return false;
}

bool is_first_notice(const std::string& topic) {
  static std::mutex mutex;
  static std::set<std::string> told;
  const std::lock_guard lock(mutex);
  return told.insert(topic).second;
}

// Gives a notice if the first dimension seems to be something other than the pass's rows. Whole
// multiples pass for parts of rows, unless the tensor looks like [time, rows, ...] or is a weight.
void check_rows(const Draws& scope, const Tensor& x, const auto& caller) {
  if (scope.place == Place::update) return;
  const Node* node = lockstep::detail::node_of(x);
  if (scope.place == Place::before_step) {
    const auto& own = x.state().node;  // That of a frozen weight too.
    if ((own != nullptr && own->is_leaf()) || !is_first_notice("before_step")) return;
    return log_notice(fmt::format(
        "{} got the shape {} in before_step, where all ranks draw the same values. If those are "
        "the batch's rows, the result depends on the rank count: draw in the loss instead. If not, "
        "use shared_rand or shared_randn",
        caller(), to_string(x.shape())));
  }
  const int64_t rows = scope.rows, first = x.dim() > 0 ? x.size(0) : -1;
  const bool is_shared = node != nullptr && node->listener != nullptr;
  if (first == rows && !is_shared) return;
  if (first <= 0 || rows == 0 || first % rows != 0 || (node != nullptr && node->is_leaf())) {
    if (!is_first_notice(caller())) return;
    log_notice(fmt::format(
        "{} got the shape {} in a pass of {} rows. Its first dimension is not the batch's rows, so "
        "what is drawn depends on the rank count. Put the batch first. For rows that are routed or "
        "filtered, draw for the whole batch and pick those rows. For a weight, use shared_rand or "
        "shared_randn",
        caller(), to_string(x.shape()), rows));
  } else if (x.dim() > 2 && x.size(1) == rows && !has_parts_of_rows(node, rows) &&
             is_first_notice("second dimension")) {
    log_notice(fmt::format(
        "{} got the shape {} in a pass of {} rows. If the first dimension runs over parts of each "
        "row in turn, such as its heads, all is well. If the second is the batch's rows, what is "
        "drawn depends on the rank count. Put the batch first",
        caller(), to_string(x.shape()), rows));
  }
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
  check_rows(scope, x, [&] { return fmt::format("Dropout \"{}\"", path); });
  uint64_t site = site_of(scope, kDropoutSalt, scope.dropout_calls[path]++);
  for (const char letter : path) site = derive_key(site, static_cast<uint8_t>(letter));
  return by_row(scope, site, x);
}

Draw detail::next_noise(const char* function, const Tensor& model) {
  if (current_draws == nullptr) {
    // Rank 1 speaks, since rank 0 often draws alone, to show samples.
    if (lockstep::detail::own_stream_number() == 1 && is_first_notice("no scope")) {
      log_notice(fmt::format(
          "{} was called outside an nn::RandomScope, where each rank has a stream of its own. If "
          "training uses those values, the result depends on the rank count. Open a scope around "
          "the forward pass",
          function));
    }
    return from_own_stream(model);
  }
  Draws& scope = *current_draws;
  check_rows(scope, model, [&] { return std::string(function); });
  return by_row(scope, site_of(scope, kNoiseSalt, scope.noise_calls++), model);
}

Draw detail::next_shared(const Shape& shape, Device device) {
  const kernels::Rows rows{1, shape.numel()};
  if (current_draws == nullptr) return {as_key(default_generator().next()).to(device), 0, rows, 0};
  Draws& scope = *current_draws;
  const uint64_t site = site_of(scope, kSharedSalt, std::ssize(scope.shared_calls));
  scope.shared_calls.push_back(shape);
  return {key_on(scope, device), site, rows, 0};
}

const Draws* detail::current_scope() { return current_draws.get(); }

detail::StepScope::StepScope(Place place, uint64_t seed, int64_t step, Tensor key)
    : scope_(seed, step, 0, 1) {
  current_draws->place = place;
  current_draws->key = std::move(key);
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
