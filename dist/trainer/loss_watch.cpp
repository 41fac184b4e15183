#include "lockstep/dist/trainer/loss_watch.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string_view>
#include <unordered_set>
#include <utility>

#include "lockstep/dist/ddp/gathers.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/log.h"
#include "lockstep/nn/detail/draws.h"
#include "lockstep/tensor/random.h"

namespace lockstep::dist::detail {
namespace {

using lockstep::detail::Node;

// Looks at the ops of one pass, while it lives. What it finds are only signs, but calling the loss
// again on other rows would repeat its side effects.
class PassSearch {
 public:
  PassSearch(const Replicated& shared, int64_t rows) : rows_(rows) {
    for (const NamedTensors& tensors : {shared.parameters(), shared.model.named_buffers()}) {
      for (const auto& entry : tensors) weights_.insert(entry.second.state().storage.get());
    }
  }
  ~PassSearch() { lockstep::detail::record_hook = outer_; }
  PassSearch(const PassSearch&) = delete;
  PassSearch& operator=(const PassSearch&) = delete;

  // The side of a square product of two factors that are not weights, or 0: scores of each row, or
  // of each view of it, against each other. A larger one that comes once for each row is its own.
  int64_t coupled_side() const {
    for (const auto& [side, count] : squares_) {
      if (side == rows_ || count % rows_ != 0) return side;
    }
    return 0;
  }
  // What cross_entropy divided by, if it had class weights.
  const Tensor& class_weight() const { return class_weight_; }

 private:
  bool is_weight(const Tensor& tensor) const {
    if (!tensor.defined() || tensor.dim() == 0) return true;
    const std::shared_ptr<Node>& node = tensor.state().node;
    // A leaf may be the weight of a layer outside the model, frozen or not.
    return (node != nullptr && node->is_leaf()) || made_of_weights_.contains(node) ||
           weights_.contains(tensor.state().storage.get());
  }

  void see(const std::shared_ptr<Node>& node, std::span<const Tensor> inputs) {
    if (outer_ != nullptr) (*outer_)(node, inputs);
    if (std::all_of(inputs.begin(), inputs.end(), [&](const Tensor& x) { return is_weight(x); }))
      made_of_weights_.insert(node);
    const std::string_view op = node->op;
    if (op == "class_weighted_mean") class_weight_ = inputs[1];
    if ((op != "matmul" && op != "linear") || is_weight(inputs[0]) || is_weight(inputs[1])) return;
    const int64_t side = node->shape[node->shape.size() - 1];
    const Shape square = op == "matmul" ? Shape{1, side, side} : Shape{side, side};
    // A factor with no graph may be a constant, which any multiple would match too often.
    const bool has_views = side > 0 && side % rows_ == 0 && node->inputs[0] && node->inputs[1];
    if (node->shape == square && (side == rows_ || has_views)) ++squares_[side];
  }

  const int64_t rows_;
  std::unordered_set<const void*> weights_;
  std::unordered_set<std::shared_ptr<Node>> made_of_weights_;
  std::map<int64_t, int64_t> squares_;  // How many of each side.
  Tensor class_weight_;
  const lockstep::detail::RecordHook hook_ = [this](const auto& node, auto inputs) {
    see(node, inputs);
  };
  const lockstep::detail::RecordHook* const outer_ =
      std::exchange(lockstep::detail::record_hook, &hook_);
};

// Whether a shared draw has a value for each row, or is repeated for each.
bool shares_noise_of_rows(int64_t rows) {
  const std::vector<Shape>& shapes = nn::detail::current_scope()->shared_calls;
  return std::any_of(shapes.begin(), shapes.end(), [&](const Shape& shape) {
    return (shape.size() > 0 && shape[0] == rows) ||
           std::count(shapes.begin(), shapes.end(), shape) % rows == 0;
  });
}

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
    const PassSearch seen(shared, batch.rows);
    Loss result = loss(batch);
    const std::string pass =
        fmt::format("in a pass over {} of the batch's {} rows", batch.rows, batch.global_rows);
    if (const int64_t side = seen.coupled_side();
        side == batch.rows || (side > 0 && !options.couples_rows)) {
      log_notice(fmt::format(
          "the loss has a [{0}, {0}] product {1}. If that compares rows with each other, it sees "
          "only some of them, and the result depends on the number of ranks and micro-batches. "
          "Gather one factor with dist::all_gather_rows, and set couples_rows",
          side, pass));
    }
    const double due = seen.class_weight().defined() ? seen.class_weight().item() : result.weight;
    if (std::abs(due - result.weight) > 1e-4 * due) {
      log_notice(fmt::format(
          "cross_entropy took a mean over class weights that sum to {:g} {}, but the loss's weight "
          "is {:g}, so the result depends on the number of ranks and micro-batches. Give that sum "
          "as the weight, or use Reduction::sum and divide by the rows",
          due, pass, result.weight));
    }
    if (shares_noise_of_rows(batch.rows)) {
      log_notice(fmt::format(
          "the loss drew shared noise with a first dimension of {0}, or a multiple of {0} times, "
          "{1}. If that is noise for each row, all passes get the same, and the result depends on "
          "the number of ranks and micro-batches. Use rand_like, randn_like or randint_like, or "
          "one multinomial on [rows, classes]",
          batch.rows, pass));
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
