#include "lockstep/dist/trainer/evaluate.h"

#include <algorithm>

#include "lockstep/autograd/autograd.h"
#include "lockstep/autograd/ops.h"
#include "lockstep/dist/ddp/replicas.h"
#include "lockstep/dist/os/exit_report.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/trainer/loss_watch.h"
#include "lockstep/dist/wire/gather.h"
#include "lockstep/kernels/detail/activity.h"
#include "lockstep/nn/noise.h"

namespace lockstep::dist::detail {
namespace {

// Bounds the size of a message, however long the evaluation.
constexpr int64_t kMostBatchesPerRound = 64;
// Where a stop must be noticed, rounds start at one batch and grow only while they are this quick.
constexpr int64_t kQuickRoundNs = 100'000'000;

// One micro-batch's value of one name.
struct Term {
  int64_t batch = 0;
  std::string name;
  double value = 0;
  auto fields() { return std::tie(batch, name, value); }
};

// What a rank tells the others after some batches.
struct Round {
  std::vector<Term> terms;
  uint8_t wants_to_stop = 0, was_slow = 0, failed = 0, is_bad_input = 0;
  std::string error;
  auto fields() { return std::tie(terms, wants_to_stop, was_slow, failed, is_bad_input, error); }
};

std::exception_ptr error_of_a_peer(const std::vector<Round>& by_rank) {
  const auto round = std::find_if(by_rank.begin(), by_rank.end(), std::mem_fn(&Round::failed));
  if (round == by_rank.end()) return nullptr;
  note_peer_failure();
  const std::string text = fmt::format("rank {}: {}", round - by_rank.begin(), round->error);
  return round->is_bad_input ? std::make_exception_ptr(InputError(text))
                             : std::make_exception_ptr(Error(text));
}

// Otherwise the totals would be a blend that describes neither rank's data.
void require_same_rows(const nn::DataLoader& loader, const ProcessGroup& group) {
  if (group.world_size() == 1) return;
  const nn::LoaderOptions& options = loader.options();
  const std::string rows = fmt::format(
      "{} rows with fingerprint {:016x}, in batches of {}{}{}", loader.dataset().size(),
      loader.dataset().fingerprint(), options.batch_size, options.drop_last ? ", never short" : "",
      options.shuffle ? fmt::format(", shuffled with seed {}", options.seed) : "");
  require_agreement({{"data to evaluate", rows}}, group);
}

// Adds in the order of the rows, which is that of batch and then rank, whatever the world size.
void add_terms(Totals& totals, const std::vector<Round>& by_rank) {
  std::vector<Term> terms;
  for (const Round& own : by_rank) terms.insert(terms.end(), own.terms.begin(), own.terms.end());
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

Evaluation evaluate(nn::Module& model, nn::DataLoader& loader, const nn::Shard& shard,
                    const ProcessGroup& group, const Measure& measure,
                    const TrainerOptions& options, const std::function<bool()>& wants_to_stop) {
  const activity::PhaseScope phase(activity::Phase::evaluating);
  require_same_rows(loader, group);
  const EvalMode mode(model);
  const NoGrad no_grad;
  const GatherGuard guard(options);
  const Autocast precision(options.precision, options.activations);
  loader.set_shard(shard);
  loader.seek(0);

  const auto measure_batch = [&](int64_t batch, std::vector<Term>& terms) {
    for (const nn::Batch& piece : loader.next_micro_batches()) {
      if (piece.rows == 0 && !options.couples_rows) continue;
      // No training step is negative, so these draws are evaluation's own.
      const nn::RandomScope random(options.seed, -batch, piece.first_row, piece.rows);
      for (const auto& [name, value] : measure(piece.to(group.device())))
        terms.push_back({batch, name, value});
    }
  };

  Evaluation result;
  const int64_t batches = loader.batches_per_epoch();
  int64_t length = wants_to_stop ? 1 : kMostBatchesPerRound;
  for (int64_t done = 0; done < batches && !result.was_stopped && !result.error;) {
    const int64_t began = activity::now_ns(), end = std::min(batches, done + length);
    Round own;
    try {
      while (done < end) measure_batch(++done, own.terms);
    } catch (const std::exception& error) {
      // With coupled rows, the others wait in a collective of the measure's.
      if (!wants_to_stop || (options.couples_rows && group.world_size() > 1)) throw;
      result.error = std::current_exception();
      own.failed = true;
      own.is_bad_input = dynamic_cast<const InputError*>(&error) != nullptr;
      own.error = printable(error.what(), 8 << 10);
    }
    own.wants_to_stop = wants_to_stop && done < batches && wants_to_stop();
    own.was_slow = wants_to_stop && activity::now_ns() - began > kQuickRoundNs;

    const std::vector<Round> rounds = gather_values(group, own);
    add_terms(result.totals, rounds);
    if (!result.error) result.error = error_of_a_peer(rounds);
    result.was_stopped =
        std::any_of(rounds.begin(), rounds.end(), std::mem_fn(&Round::wants_to_stop));
    if (std::none_of(rounds.begin(), rounds.end(), std::mem_fn(&Round::was_slow)))
      length = std::min(2 * length, kMostBatchesPerRound);
  }
  return result;
}

}  // namespace lockstep::dist::detail
