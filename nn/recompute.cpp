// The first call records the usual graph, and then each of its ops gives up its backward function,
// and with it all that it saved. When the backward pass first needs one, the second call makes them
// all again. The graph that runs is thus the plain one: the same sums in the same order, and the
// same buckets.
#include "lockstep/nn/recompute.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "lockstep/autograd/detail/autocast.h"
#include "lockstep/autograd/detail/node.h"
#include "lockstep/nn/detail/draws.h"
#include "lockstep/tensor/detail/draw_log.h"
#include "lockstep/tensor/detail/raw.h"
#include "lockstep/tensor/detail/storage.h"

namespace lockstep::nn {
namespace {

namespace core = lockstep::detail;
using RecordedOps = std::vector<std::shared_ptr<core::Node>>;

thread_local bool in_second_call = false;

// Gives a variable another value while it lives.
template <class T>
class Override {
 public:
  Override(T& variable, std::type_identity_t<T> value)
      : variable_(variable), outer_(std::exchange(variable, std::move(value))) {}
  ~Override() { variable_ = std::move(outer_); }
  Override(const Override&) = delete;
  Override& operator=(const Override&) = delete;

 private:
  T& variable_;
  T outer_;
};

class Recomputation {
 public:
  explicit Recomputation(std::function<void()> again) : again_(std::move(again)) {}

  RecordedOps call_first(const std::function<void()>& first, const std::vector<Tensor>& inputs) {
    RecordedOps ops;
    const core::RecordHook* const outer = core::record_hook;
    const core::RecordHook hook = [&](const auto& node, std::span<const Tensor> operands) {
      ops.push_back(node);
      forms_.push_back({node->op, node->shape});
      watch(operands);
      if (outer != nullptr) (*outer)(node, operands);
    };
    watch(inputs);
    const Override hooked(core::record_hook, &hook);
    const Override logged(core::draw_log, draws_);
    first();
    for (Watched& read : watched_) {
      if (const auto storage = read.storage.lock()) read.version = storage->version;
    }
    std::erase_if(watched_, [](const Watched& read) { return read.storage.expired(); });
    return ops;
  }

  autograd::Backward take(size_t op) {
    if (again_) call_again();
    return std::exchange(backwards_[op], nullptr);
  }

 private:
  struct Form {
    const char* op;
    Shape shape;
  };
  struct Watched {
    std::weak_ptr<core::Storage> storage;
    Shape shape;
    uint32_t version = 0;
  };

  void watch(std::span<const Tensor> tensors) {
    for (const Tensor& tensor : tensors) {
      if (tensor.defined()) watched_.push_back({tensor.state().storage, tensor.shape()});
    }
  }

  void call_again() {
    for (const Watched& read : watched_) {
      const auto storage = read.storage.lock();
      LOCKSTEP_REQUIRE(storage == nullptr || storage->version == read.version,
                       "recompute: an input or parameter of the shape {} was written in place "
                       "after the forward pass, perhaps by an optimizer step. Run backward first, "
                       "or write to a clone",
                       to_string(read.shape));
    }
    RecordedOps ops;
    const core::RecordHook hook = [&](const auto& node, auto) { ops.push_back(node); };
    const Override hooked(core::record_hook, &hook);
    const Override recording(core::grad_enabled, true), repeating(in_second_call, true);
    const Override precision(core::autocast, autocast_);
    const Override logged(core::draw_log, draws_);
    const Override rewound(draws_->position, first_draw_);
    const detail::RandomReplay replay(random_);
    again_();
    require_same_ops(ops);
    for (const auto& node : ops) backwards_.push_back(std::exchange(node->backward, nullptr));
    again_ = nullptr;
  }

  void require_same_ops(const RecordedOps& ops) const {
    for (size_t i = 0; i < std::max(ops.size(), forms_.size()); ++i) {
      const Form none{"nothing", {}}, first = i < forms_.size() ? forms_[i] : none;
      const Form second = i < ops.size() ? Form{ops[i]->op, ops[i]->shape} : none;
      LOCKSTEP_REQUIRE(std::strcmp(first.op, second.op) == 0 && first.shape == second.shape,
                       "recompute: the function must do the same work both times, but op {} was {} "
                       "{} and is now {} {}. Change nothing that it reads, such as a module's mode "
                       "or which parameters are frozen, until backward has run",
                       i + 1, first.op, to_string(first.shape), second.op, to_string(second.shape));
    }
  }

  std::function<void()> again_;  // Empty once it has run, which frees the inputs.
  const core::AutocastState autocast_ = core::autocast;
  const detail::RandomState random_ = detail::RandomState::current();
  const std::shared_ptr<core::DrawLog> draws_ =
      core::draw_log ? core::draw_log : std::make_shared<core::DrawLog>();
  const size_t first_draw_ = draws_->position;
  std::vector<Form> forms_;
  std::vector<Watched> watched_;
  std::vector<autograd::Backward> backwards_;
};

}  // namespace

void detail::run_forgetting(const std::function<void()>& first, std::function<void()> again,
                            const std::vector<Tensor>& inputs) {
  const auto recomputation = std::make_shared<Recomputation>(std::move(again));
  const RecordedOps ops = recomputation->call_first(first, inputs);
  for (size_t i = 0; i < ops.size(); ++i) {
    if (ops[i]->backward == nullptr) continue;  // The function ran a backward pass of its own.
    ops[i]->backward = [recomputation, i](const Tensor& dy, autograd::Gradients& dx) {
      recomputation->take(i)(dy, dx);
    };
  }
}

bool is_recomputing() { return in_second_call; }

}  // namespace lockstep::nn
