// `lockstep train`: a Task and a Trainer, with rank 0 keeping the folder and telling the user.

#include <algorithm>
#include <cmath>
#include <utility>

#include "apps/cli/refuse.h"
#include "apps/commands/commands.h"
#include "apps/commands/train/early_stopping.h"
#include "apps/commands/train/flags.h"
#include "apps/commands/train/progress.h"
#include "apps/commands/train/run_folder.h"
#include "apps/commands/train/run_history.h"
#include "apps/commands/train/stored_flags.h"
#include "apps/commands/train/trained_reading.h"
#include "apps/data/table/text.h"
#include "lockstep/dist/profiler.h"
#include "lockstep/kernels/gpu.h"
#include "lockstep/kernels/log.h"

namespace lockstep::apps {
namespace {

using table::counted;

class TrainingRun {
 public:
  explicit TrainingRun(const TrainFlags& flags);
  // Returns the exit code.
  int finish();

 private:
  dist::TrainerOptions trainer_options();
  void start();
  void open_run();
  void follow_ranks(std::span<const dist::RankChange> changes);
  void conclude(bool completed);
  void introduce() const;
  bool train();
  bool evaluate();
  void record(const dist::StepReport& report);
  void log_held_step(const std::optional<Score>& score);
  void print_result(const std::filesystem::path& folder) const;
  bool rank_zero_says(const std::function<bool()>& answer) {
    return trainer_->together([&] { return answer() ? "yes" : "no"; }) == "yes";
  }
  bool evaluates_at(int64_t step) const {
    return test_loader_ && (step % eval_every_ == 0 || step == total_steps_);
  }

  const TrainFlags& flags_;
  const dist::ProcessGroup group_ = dist::init_process_group();
  const TaskOptions task_options_ = as_trained(flags_, group_);
  const std::unique_ptr<Task> task_ = make_task(task_options_);
  const std::unique_ptr<nn::Optimizer> optimizer_ = make_optimizer(flags_, *task_);
  const int64_t batch_ = flags_.batch.value_or(task_->recipe.batch);
  const int workers_ = loader_workers(flags_, *task_, group_.device());
  nn::DataLoader loader_{task_->train_set,
                         {.batch_size = batch_,
                          .shuffle = !flags_.no_shuffle,
                          .seed = flags_.task.seed,
                          .workers = workers_}};
  std::optional<nn::DataLoader> test_loader_;
  int64_t total_steps_ = 0, eval_every_ = 0;
  std::optional<EarlyStopping> early_;  // With --epochs auto, which brings total_steps_ forward.
  std::optional<dist::Trainer> trainer_;

  std::optional<RunFolder> folder_;  // These two on rank 0.
  std::optional<ProgressBar> progress_;
  std::optional<dist::StepReport> held_step_;  // Its line of metrics waits for the evaluation.
  double last_loss_ = NAN;
  std::optional<Score> score_;
  std::optional<dist::Profiler> profiler_;

  std::optional<RunHistory> history_;  // These in an elastic job.
  bool lacks_checkpoint_ = false, has_reported_ = false;
};

TrainingRun::TrainingRun(const TrainFlags& flags) : flags_(flags) {
  const int64_t epoch = loader_.batches_per_epoch();
  const int64_t epochs = flags.epochs.value_or(flags.steps             ? INT64_MAX
                                               : flags.task.until_best ? EarlyStopping::kMostEpochs
                                                                       : 1);
  total_steps_ =
      std::min(std::min(epochs, INT64_MAX / epoch / 2) * epoch, flags.steps.value_or(INT64_MAX));
  // By default after each epoch, or after as many as make at most twenty evaluations.
  eval_every_ = flags.eval_every.value_or(epoch * ((total_steps_ - 1) / epoch / 20 + 1));
  if (flags.task.until_best) {
    eval_every_ = flags.eval_every.value_or(epoch);
    early_.emplace(*task_, flags, eval_every_);
  }

  if (task_->test_set) {
    test_loader_.emplace(
        task_->test_set,
        nn::LoaderOptions{.batch_size = batch_, .shuffle = false, .workers = workers_});
  } else if (flags.eval_every) {
    refuse("--eval-every needs held-out data, and {} has none. Add --test-data", flags.task.data);
  }
  trainer_.emplace(
      task_->model(), *optimizer_, loader_, group_,
      [this](const nn::Batch& batch) { return task_->loss(batch); }, trainer_options());
  start();
}

dist::TrainerOptions TrainingRun::trainer_options() {
  dist::TrainerOptions options = make_trainer_options(flags_, *task_, batch_);
  std::string schedule = "constant";
  if (flags_.schedule == "cosine") {
    options.schedule = nn::cosine_schedule(total_steps_, flags_.warmup);
    schedule = fmt::format("cosine over {} steps", total_steps_);
  } else if (flags_.warmup > 0) {
    options.schedule = nn::warmup_schedule(flags_.warmup);
  }
  if (flags_.warmup > 0) schedule += fmt::format(" with a warm-up of {}", flags_.warmup);
  options.definition["schedule"] = schedule;
  define_reading(task_options_.reading, options);
  if (early_) early_->define(options);
  options.checkpoint = flags_.out / RunFolder::kCheckpoint;
  options.stop_on_signals = true;
  options.on_step = [this](const dist::StepReport& report) { record(report); };
  options.before_save = [this] {
    log_held_step({});
    if (!folder_) return;
    lacks_checkpoint_ = false;
    trainer_->move_checkpoint(folder_->locate() / RunFolder::kCheckpoint);
    folder_->sync();
    // The run may have come to another folder.
    if (!exists(folder_->locate() / RunFolder::kFlags))
      store_flags(folder_->locate(), flags_.given);
  };
  options.on_regroup = [this](std::span<const dist::RankChange> changes) { follow_ranks(changes); };
  options.agreed["steps"] = fmt::format("{}, evaluated every {} and saved every {}", total_steps_,
                                        eval_every_, flags_.checkpoint_every);
  const nn::Dataset* held_out = task_->test_set.get();
  options.agreed["test data"] = held_out ? fmt::format("{} rows with fingerprint {:016x}",
                                                       held_out->size(), held_out->fingerprint())
                                         : "none";

  const int64_t granule = task_->recipe.granule;
  const int64_t piece =
      options.exact ? std::max<int64_t>(options.micro_batch / granule, 1) * granule : granule;
  const int64_t pieces = (batch_ - 1) / piece + 1;
  if (group_.rank() == 0 && pieces < group_.world_size()) {
    log_notice(fmt::format(
        "{} of the {} ranks will idle, since a batch has only {}", group_.world_size() - pieces,
        group_.world_size(),
        piece > granule && batch_ > 1 ? fmt::format("{} micro-batch{}. Try a smaller --micro-batch",
                                                    pieces, pieces == 1 ? "" : "es")
        : granule > 1 ? counted(pieces, "BatchNorm group") + ". Try a smaller --bn-group"
                      : counted(pieces, "row")));
  }
  return options;
}

void TrainingRun::start() {
  if (!group_.info().settings.elastic) return open_run();
  history_.emplace(trainer_->together([this] {
    open_run();
    return folder_ ? RunHistory::begin(*folder_, trainer_->steps(), group_.world_size()) : "";
  }));
  last_loss_ = history_->last_loss().value_or(NAN);
}

// The folder changes only once everything else is known to be in order. If a rank is lost
// meanwhile, this is called again.
void TrainingRun::open_run() {
  if (group_.rank() == 0 && !folder_) {
    if (flags_.resume) RunFolder::require_resumable(flags_.out);
    folder_.emplace(flags_.out);
    if (!flags_.resume && !flags_.overwrite) RunFolder::require_unused(flags_.out);
  }
  const bool resumed = flags_.resume && trainer_->resume();
  if (trainer_->steps() > total_steps_) {
    refuse(
        "the run in {} has already taken {} steps, more than the {} asked for. --steps and "
        "--epochs "
        "give the length of the whole run",
        flags_.out.string(), trainer_->steps(), total_steps_);
  }
  if (!folder_ || progress_) return;
  if (flags_.overwrite) folder_->clear(flags_.task.init);
  if (flags_.resume && !resumed && RunFolder::holds_run(flags_.out))
    log_notice(fmt::format("{} has no checkpoint, so the run starts anew", flags_.out.string()));
  last_loss_ = folder_->continue_after(trainer_->steps()).value_or(NAN);
  store_flags(flags_.out, flags_.given);
  introduce();
  if (resumed) log_notice(fmt::format("Resuming after step {}", trainer_->steps()));
  progress_.emplace(trainer_->steps(), total_steps_, loader_.batches_per_epoch());
}

void TrainingRun::follow_ranks(std::span<const dist::RankChange> changes) {
  // A writer that woke while the others were regrouping may be back, but not as rank 0.
  if (group_.rank() != 0) {
    held_step_.reset();
    progress_.reset();
    folder_.reset();
  }
  if (!history_) return;
  profiler_.emplace(group_);  // Its ranks must have taken the same steps.
  const bool was_writer = folder_.has_value();
  history_->write(group_, changes, folder_, flags_);
  if (was_writer || !folder_) return;
  lacks_checkpoint_ = true;
  trainer_->move_checkpoint(folder_->locate() / RunFolder::kCheckpoint);
  progress_.emplace(trainer_->steps(), total_steps_, loader_.batches_per_epoch());
}

void TrainingRun::introduce() const {
  int64_t parameters = 0;
  for (const Tensor& parameter : task_->model().parameters()) parameters += parameter.numel();
  log_notice(fmt::format("Training {} with {} parameters on {}", task_->description, parameters,
                         counted(task_->train_set->size(), "row")));
  log_notice(fmt::format("{}{} of {} on {} ({}, {}){}", early_ ? "Up to " : "",
                         counted(total_steps_, "step"), counted(batch_, "row"),
                         counted(group_.world_size(), "rank"), to_string(group_.device()),
                         to_string(group_.info().backend), flags_.exact ? ", in exact mode" : ""));
  // Where there is a driver, rank setup has said so already.
  if (!group_.info().settings.device && gpu::survey().built_with_cuda &&
      gpu::survey().driver_version.empty()) {
    log_notice("On the CPU, as " + group_.info().device_reason);
  }
}

// A run that was stopped on an evaluation's step, or during it, makes up for it when it resumes.
bool TrainingRun::train() {
  if (trainer_->steps() > 0 && evaluates_at(trainer_->steps())) {
    const auto is_owed = [this] {
      return early_ || trainer_->steps() == total_steps_ || (folder_ && !folder_->has_score());
    };
    if (rank_zero_says(is_owed) && !evaluate()) return false;
  }
  while (trainer_->steps() < total_steps_) {
    const int64_t done = trainer_->steps();
    const auto steps_to = [done](int64_t every) {
      return every > 0 ? every - done % every : INT64_MAX;
    };
    const int64_t ahead =
        std::min({total_steps_ - done, steps_to(eval_every_), steps_to(flags_.checkpoint_every)});
    if (!trainer_->train(done + ahead)) return false;
    // All the training is safe before the last evaluation, even from a kill for lack of memory.
    const bool is_last = done + ahead == total_steps_;
    if (is_last) trainer_->save();
    if (evaluates_at(done + ahead) && !evaluate()) return false;
    const bool ends_early = done + ahead == total_steps_;
    if (!is_last && (ends_early || ahead == steps_to(flags_.checkpoint_every))) trainer_->save();
  }
  return true;
}

// False if the run was stopped meanwhile.
bool TrainingRun::evaluate() {
  if (folder_) folder_->flush();
  auto measured = trainer_->evaluate_or_save(*test_loader_, [this](const nn::Batch& batch) {
    dist::Totals sums = task_->measure(batch);
    sums["samples"] = static_cast<double>(batch.rows);
    return sums;
  });
  if (!measured) return false;
  score_ = score_of(*measured, *task_);
  if (history_) history_->add_score(*score_);
  log_held_step(score_);
  if (folder_) folder_->add_score(trainer_->steps(), *score_);
  if (early_ && early_->observe(trainer_->steps(), *score_)) total_steps_ = trainer_->steps();
  if (folder_ && trainer_->steps() < total_steps_ &&
      (!early_ || early_->tells_of(trainer_->steps()))) {
    log_notice(fmt::format("step {}: {}", trainer_->steps(), describe(*score_)));
  }
  return true;
}

void TrainingRun::record(const dist::StepReport& report) {
  last_loss_ = report.loss;
  if (history_) history_->add_step(report);
  if (!folder_) return;
  progress_->update(report.step, report.loss);
  held_step_ = report;
  if (!evaluates_at(report.step)) log_held_step({});
}

void TrainingRun::log_held_step(const std::optional<Score>& score) {
  if (held_step_) folder_->log(*held_step_, score);
  held_step_.reset();
}

int TrainingRun::finish() {
  profiler_.emplace(group_);
  const bool completed = train();
  // No rank leaves before rank 0 is done: a launcher may take the first exit for the job's end.
  trainer_->together([&] { return conclude(completed), ""; });
  if (!completed && trainer_->stop_signal() == 0) {
    refuse<Error>("the job is down to {}, and --min-ranks is {}",
                  counted(group_.world_size(), "rank"), group_.info().settings.min_ranks);
  }
  return completed ? 0 : 128 + trainer_->stop_signal();
}

void TrainingRun::conclude(bool completed) {
  progress_.reset();
  if (history_ && rank_zero_says([this] { return lacks_checkpoint_; })) trainer_->save();
  if (folder_) early_ ? early_->save_best(folder_->locate()) : task_->save(folder_->locate());
  if (early_ && early_->best_step() > 0) score_ = early_->best_score();
  const dist::Profile profile = profiler_->gather();
  if (folder_ && std::exchange(has_reported_, true)) return;
  if (folder_ && profile.steps > 0) log_notice(to_string(profile));
  if (folder_ && completed) print_result(folder_->locate());
  if (folder_ && !completed) {
    log_notice(fmt::format("Stopped after step {} of {}, and saved. Add --resume to go on",
                           trainer_->steps(), total_steps_));
  }
}

void TrainingRun::print_result(const std::filesystem::path& folder) const {
  const int64_t best_step = early_ ? early_->best_step() : 0;
  if (!flags_.json) {
    fmt::print("{}; last loss {:.4f}{}{}\nSaved in {}\n", counted(total_steps_, "step"), last_loss_,
               best_step > 0 ? fmt::format("; kept the weights of step {}", best_step) : "",
               score_ ? "; " + describe(*score_) : "", folder.string());
    return;
  }
  fmt::print(
      R"({{"steps": {}, "loss": {}, "ranks": {}, "backend": "{}", "device": "{}"{}{}}})"
      "\n",
      total_steps_, json_number(last_loss_), group_.world_size(), to_string(group_.info().backend),
      to_string(group_.device()),
      best_step > 0 ? fmt::format(", \"best_step\": {}", best_step) : "",
      score_ ? fmt::format(", \"test_samples\": {}{}", score_->samples, json_fields(*score_)) : "");
}

}  // namespace

void add_train(cli::Command& parent) {
  cli::Command& command = parent.subcommand("train", "Train a built-in model");
  auto& flags = command.state<TrainFlags>();
  add_train_flags(command, flags);
  command.action([&flags] { return TrainingRun(flags).finish(); });
}

}  // namespace lockstep::apps
