#include "lockstep/dist/trainer/evaluate.h"

#include <algorithm>
#include <cstring>

#include "lockstep/autograd/autograd.h"
#include "lockstep/autograd/ops.h"
#include "lockstep/kernels/detail/activity.h"

namespace lockstep::dist::detail {
namespace {

// Bounds the size of a message, however long the evaluation.
constexpr int64_t kBatchesPerGather = 64;

// One micro-batch's value of one name. The name's bytes follow it.
struct Term {
  int64_t batch;
  double value;
  uint64_t name_length;
};

void append_terms(std::string& message, int64_t batch, const Totals& totals) {
  for (const auto& [name, value] : totals) {
    const Term term{batch, value, name.size()};
    message.append(reinterpret_cast<const char*>(&term), sizeof term).append(name);
  }
}

// Adds in the order of the rows, which is that of batch and then rank, whatever the world size.
void add_terms(Totals& totals, const std::vector<std::string>& messages) {
  std::vector<std::pair<Term, std::string>> terms;
  for (std::string_view rest : messages) {
    while (rest.size() >= sizeof(Term)) {
      Term term;
      std::memcpy(&term, rest.data(), sizeof term);
      const std::string_view name = rest.substr(sizeof term, term.name_length);
      terms.emplace_back(term, name);
      rest.remove_prefix(sizeof term + name.size());
    }
  }
  std::stable_sort(terms.begin(), terms.end(),
                   [](const auto& a, const auto& b) { return a.first.batch < b.first.batch; });
  for (const auto& [term, name] : terms) totals[name] += term.value;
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
  const Autocast precision(options.precision);
  loader.set_shard({group.rank(), group.world_size(), options.micro_batch, options.exact});
  loader.seek(0);

  Totals totals;
  std::string message;
  const int64_t batches = loader.batches_per_epoch();
  for (int64_t batch = 1; batch <= batches; ++batch) {
    for (const nn::Batch& piece : loader.next_micro_batches()) {
      if (piece.rows > 0) append_terms(message, batch, measure(piece.to(group.device())));
    }
    if (batch % kBatchesPerGather == 0 || batch == batches) {
      add_terms(totals, group.all_gather_text(message));
      message.clear();
    }
  }
  return totals;
}

}  // namespace lockstep::dist::detail
