#include "lockstep/dist/trainer/evaluate.h"

#include <algorithm>

#include "lockstep/autograd/autograd.h"
#include "lockstep/autograd/ops.h"
#include "lockstep/dist/trainer/loss_watch.h"
#include "lockstep/dist/wire/gather.h"
#include "lockstep/kernels/detail/activity.h"
#include "lockstep/nn/noise.h"

namespace lockstep::dist::detail {
namespace {

// Bounds the size of a message, however long the evaluation.
constexpr int64_t kBatchesPerGather = 64;

// One micro-batch's value of one name.
struct Term {
  int64_t batch = 0;
  std::string name;
  double value = 0;
  auto fields() { return std::tie(batch, name, value); }
};

// Adds in the order of the rows, which is that of batch and then rank, whatever the world size.
void add_terms(Totals& totals, const std::vector<std::vector<Term>>& by_rank) {
  std::vector<Term> terms;
  for (const auto& own : by_rank) terms.insert(terms.end(), own.begin(), own.end());
  std::stable_sort(terms.begin(), terms.end(),
                   [](const Term& a, const Term& b) { return a.batch < b.batch; });
  for (const Term& term : terms) totals[term.name] += term.value;
}

// Gives each module its own mode back, since a part of the model may train in eval mode.
class EvalMode {
 public:
  explicit EvalMode(nn::Module& model) {
    for (nn::Module* module : model.modules()) modes_.emplace_back(module, module->is_training());
    model.eval();
  }
  ~EvalMode() {
    for (const auto& [module, was_training] : modes_) module->train(was_training);
  }
  EvalMode(const EvalMode&) = delete;
  EvalMode& operator=(const EvalMode&) = delete;

 private:
  std::vector<std::pair<nn::Module*, bool>> modes_;
};

}  // namespace

Totals evaluate(nn::Module& model, nn::DataLoader& loader, const ProcessGroup& group,
                const Measure& measure, const TrainerOptions& options) {
  const activity::PhaseScope phase(activity::Phase::evaluating);
  const EvalMode mode(model);
  const NoGrad no_grad;
  const GatherGuard guard(options);
  const Autocast precision(options.precision, options.activations);
  loader.set_shard({group.rank(), group.world_size(), options.micro_batch, options.exact});
  loader.seek(0);

  Totals totals;
  std::vector<Term> terms;
  const int64_t batches = loader.batches_per_epoch();
  for (int64_t batch = 1; batch <= batches; ++batch) {
    for (const nn::Batch& piece : loader.next_micro_batches()) {
      if (piece.rows == 0 && !options.couples_rows) continue;
      // No training step is negative, so these draws are evaluation's own.
      const nn::RandomScope random(options.seed, -batch, piece.first_row, piece.rows);
      for (const auto& [name, value] : measure(piece.to(group.device())))
        terms.push_back({batch, name, value});
    }
    if (batch % kBatchesPerGather == 0 || batch == batches) {
      add_terms(totals, gather_values(group, terms));
      terms.clear();
    }
  }
  return totals;
}

}  // namespace lockstep::dist::detail
