#include "apps/commands/train/early_stopping.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "apps/cli/refuse.h"
#include "lockstep/autograd/autograd.h"

namespace lockstep::apps {
namespace {

// A small table's epoch is a few steps, in which the loss may rise by chance.
constexpr int64_t kUsualPatience = 10, kLeastPatienceInSteps = 300;

// Tensors have no f64, so the real numbers are kept as their bits. NaN stands for none.
enum RecordField : uint8_t { kStep, kSamples, kLoss, kAccuracy, kRmse, kR2, kRecordFields };

int64_t bits_of(std::optional<double> value) { return std::bit_cast<int64_t>(value.value_or(NAN)); }

std::optional<double> real_of(int64_t bits) {
  const auto value = std::bit_cast<double>(bits);
  return std::isnan(value) ? std::nullopt : std::optional(value);
}

NamedTensors copies_of(const NamedTensors& tensors) {
  NamedTensors copies;
  for (const auto& [name, value] : tensors) copies.set(name, value.detach().clone());
  return copies;
}

void assign_tensors(const NamedTensors& targets, const NamedTensors& sources) {
  const NoGrad no_grad;
  for (const auto& [name, target] : targets) target.copy_(sources[name]);
}

}  // namespace

EarlyStopping::EarlyStopping(Task& task, const TrainFlags& flags, int64_t eval_every)
    : task_(task), eval_every_(eval_every), record_(zeros({kRecordFields}, DType::i64)) {
  if (!task.test_set)
    refuse("--epochs auto needs held-out data, and {} leaves none. Add --test-data{}",
           flags.task.data, flags.task.table.holdout ? ", or raise --holdout" : "");
  const int64_t evaluations = flags.patience.value_or(kUsualPatience);
  patience_ = std::max(std::min(evaluations, INT64_MAX / eval_every) * eval_every,
                       flags.patience ? 0 : kLeastPatienceInSteps);
  live_ = task.model().named_buffers();
  for (const auto& [name, value] : task.model().named_parameters())
    if (value.requires_grad()) live_.set(name, value);
  best_ = copies_of(live_);
}

void EarlyStopping::define(dist::TrainerOptions& options) const {
  options.definition["--epochs"] = "auto";
  options.agreed["patience"] = fmt::format("{} steps", patience_);
  options.extra_buffers.set("best_record", record_);
  for (const auto& [name, value] : best_) options.extra_buffers.set("best." + name, value);
}

bool EarlyStopping::observe(int64_t step, const Score& score) {
  if (std::isfinite(score.loss) && (best_step() == 0 || score.loss < best_score().loss)) {
    assign_tensors(best_, live_);
    record_.copy_(
        tensor<int64_t>({step, score.samples, bits_of(score.loss), bits_of(score.accuracy),
                         bits_of(score.rmse), bits_of(score.r2)}));
  }
  return step - best_step() >= patience_;
}

int64_t EarlyStopping::best_step() const { return record_.to(Device::cpu).data<int64_t>()[kStep]; }

Score EarlyStopping::best_score() const {
  const Tensor record = record_.to(Device::cpu);
  const int64_t* field = record.data<int64_t>();
  return {field[kSamples], std::bit_cast<double>(field[kLoss]), real_of(field[kAccuracy]),
          real_of(field[kRmse]), real_of(field[kR2])};
}

void EarlyStopping::save_best(const std::filesystem::path& folder) const {
  if (best_step() == 0) return task_.save(folder);
  const NamedTensors latest = copies_of(live_);
  assign_tensors(live_, best_);
  task_.save(folder);
  assign_tensors(live_, latest);
}

Score score_of(const dist::Totals& totals, const Task& task) {
  const auto sum = [&](const char* name) { return totals.contains(name) ? totals.at(name) : 0; };
  Score score{static_cast<int64_t>(sum("samples")), sum("loss") / sum("weight")};
  if (totals.contains("correct")) score.accuracy = sum("correct") / sum("weight");
  if (task.target_scale) score.rmse = std::sqrt(score.loss) * *task.target_scale;
  if (task.test_variance > 0) score.r2 = 1 - score.loss / task.test_variance;
  return score;
}

}  // namespace lockstep::apps
