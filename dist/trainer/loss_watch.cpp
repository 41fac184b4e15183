#include "lockstep/dist/trainer/loss_watch.h"

#include <algorithm>
#include <string_view>
#include <unordered_set>
#include <utility>

#include "lockstep/dist/ddp/gathers.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/log.h"
#include "lockstep/tensor/random.h"

namespace lockstep::dist::detail {
namespace {

using lockstep::detail::Node;

// Looks, while it lives, for a [rows, rows] product of two factors that are not weights: scores of
// each row against each other. That is only a sign, but calling the loss again on other rows would
// repeat its side effects.
class CouplingSearch {
 public:
  CouplingSearch(const Replicated& shared, int64_t rows) : rows_(rows) {
    for (const NamedTensors& tensors : {shared.parameters(), shared.model.named_buffers()}) {
      for (const auto& entry : tensors) weights_.insert(entry.second.state().storage.get());
    }
  }
  ~CouplingSearch() { lockstep::detail::record_hook = outer_; }
  CouplingSearch(const CouplingSearch&) = delete;
  CouplingSearch& operator=(const CouplingSearch&) = delete;

  bool found() const { return found_; }

 private:
  bool is_weight(const Tensor& tensor) const {
    return !tensor.defined() || tensor.dim() == 0 ||
           weights_.contains(tensor.state().storage.get()) ||
           made_of_weights_.contains(tensor.state().node);
  }

  void see(const std::shared_ptr<Node>& node, std::span<const Tensor> inputs) {
    if (outer_ != nullptr) (*outer_)(node, inputs);
    if (std::all_of(inputs.begin(), inputs.end(), [&](const Tensor& x) { return is_weight(x); }))
      made_of_weights_.insert(node);
    const std::string_view op = node->op;
    const bool is_square = (op == "matmul" && node->shape == Shape{1, rows_, rows_}) ||
                           (op == "linear" && node->shape == Shape{rows_, rows_});
    found_ = found_ || (is_square && !is_weight(inputs[0]) && !is_weight(inputs[1]));
  }

  const int64_t rows_;
  std::unordered_set<const void*> weights_;
  std::unordered_set<std::shared_ptr<Node>> made_of_weights_;
  bool found_ = false;
  const lockstep::detail::RecordHook hook_ = [this](const auto& node, auto inputs) {
    see(node, inputs);
  };
  const lockstep::detail::RecordHook* const outer_ =
      std::exchange(lockstep::detail::record_hook, &hook_);
};

struct WatchedLoss {
  Loss operator()(const nn::Batch& batch) {
    const GatherGuard guard(options);
    if (shared.group.rank() != 0) return loss(batch);
    const Generator before = default_generator();
    const bool searches = !has_searched && batch.rows > 1 && batch.rows < batch.global_rows;
    Loss result = searches ? search(batch) : loss(batch);
    if (default_generator() != before && !std::exchange(has_drawn, true)) {
      log_notice(
          "the loss drew from the default generator, as rand, randn, randint and randperm do. All "
          "ranks then draw the same values, so the result depends on the number of ranks, and "
          "changes with a resume. Use rand_like, randn_like or randint_like for noise on rows, and "
          "shared_rand, shared_randn or shared_randint for the rest");
    }
    return result;
  }

  Loss search(const nn::Batch& batch) {
    has_searched = true;
    const CouplingSearch coupling(shared, batch.rows);
    Loss result = loss(batch);
    if (coupling.found()) {
      log_notice(fmt::format(
          "the loss has a [{0}, {0}] product in a pass over {0} of the batch's {1} rows. If that "
          "compares rows with each other, it sees only some of them, and the result depends on the "
          "number of ranks and micro-batches. Gather one factor with dist::all_gather_rows, and "
          "set "
          "couples_rows",
          batch.rows, batch.global_rows));
    }
    return result;
  }

  LossFunction loss;
  const Replicated& shared;
  const TrainerOptions& options;
  bool has_searched = false, has_drawn = false;
};

}  // namespace

LossFunction watched(LossFunction loss, const Replicated& shared, const TrainerOptions& options) {
  return WatchedLoss{std::move(loss), shared, options};
}

void require_one_pass_per_rank(const TrainerOptions& options, int64_t batch_size) {
  const bool splits = options.micro_batch > 0 && options.micro_batch < batch_size;
  const char* conflict = options.exact ? "exact mode"
                         : splits      ? "micro_batch"
                                       : (options.cuda_graph ? "cuda_graph" : nullptr);
  if (conflict == nullptr) return;
  fail<InputError>(
      "Trainer: couples_rows cannot go with {}, since each rank must call the loss once in every "
      "step, on its whole share. Turn that off; nn::recompute saves memory in another way",
      conflict);
}

GatherGuard::GatherGuard(const TrainerOptions& options)
    : outer_(std::exchange(Gathers::of_this_thread().are_refused, !options.couples_rows)) {
  Gathers::of_this_thread().end_pass();  // Earlier gathers are no part of this loss.
}

GatherGuard::~GatherGuard() { Gathers::of_this_thread().are_refused = outer_; }

}  // namespace lockstep::dist::detail
