#include "lockstep/dist/trainer.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "lockstep/dist/ddp/replicas.h"
#include "lockstep/dist/os/signals.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/trainer/checkpoint.h"
#include "lockstep/dist/trainer/evaluate.h"
#include "lockstep/dist/trainer/fast_kernels.h"
#include "lockstep/dist/trainer/loss_watch.h"
#include "lockstep/dist/trainer/shares.h"
#include "lockstep/dist/trainer/step.h"
#include "lockstep/dist/trainer/step_graph.h"
#include "lockstep/kernels/detail/activity.h"
#include "lockstep/kernels/log.h"
#include "lockstep/kernels/portable.h"
#include "lockstep/nn/detail/draws.h"

namespace lockstep::dist {
namespace {

TrainerOptions completed(TrainerOptions options, int64_t batch_size, int64_t granule) {
  const auto require = [](bool valid, const char* name, auto value, const char* range) {
    if (!valid) fail<InputError>("Trainer: {} must be {}, but it is {}", name, range, value);
  };
  require(options.micro_batch >= 0, "micro_batch", options.micro_batch, "0 or more");
  require(options.clip >= 0 && std::isfinite(options.clip), "clip", options.clip, "0 or more");
  require(options.max_non_finite > 0, "max_non_finite", options.max_non_finite, "1 or more");
  require(options.check_every >= 0, "check_every", options.check_every, "0 or more");
  require(options.checkpoint_every >= 0, "checkpoint_every", options.checkpoint_every, "0 or more");
  require(options.checkpoint_every == 0 || !options.checkpoint.empty(), "checkpoint_every",
          options.checkpoint_every, "0 without a checkpoint's path");
  require(is_floating(options.precision), "precision", to_string(options.precision), "f32 or bf16");
  require(options.activations == DType::f32 || options.activations == options.precision,
          "activations", to_string(options.activations), "f32, or bf16 along with the precision");
  if (options.couples_rows) detail::require_one_pass_per_rank(options, batch_size);
  if (options.micro_batch > 0 && options.micro_batch < granule && read_settings().rank == 0) {
    log_notice(fmt::format(
        "micro-batches have {} rows, not {}, since BatchNorm normalizes that many together. To "
        "save memory, make its groups smaller, or recompute",
        granule, options.micro_batch));
  }
  if (options.exact && options.micro_batch == 0) options.micro_batch = (batch_size + 7) / 8;
  if (options.micro_batch > 0) {
    const int64_t rows =
        options.micro_batch < batch_size ? options.micro_batch : batch_size + granule - 1;
    options.micro_batch = std::max(rows / granule, int64_t{1}) * granule;
  }
  if (granule > 1) options.definition["BatchNorm groups"] = fmt::format("{} rows", granule);
  return options;
}

// All that decides the result, beside the starting weights.
Metadata define_run(const nn::Optimizer& optimizer, const nn::DataLoader& loader,
                    const TrainerOptions& options) {
  const nn::LoaderOptions& data = loader.options();
  Metadata definition;
  definition["batch size"] =
      fmt::format("{}{}", data.batch_size, data.drop_last ? ", never short" : "");
  definition["data order"] =
      data.shuffle ? fmt::format("shuffled with seed {}", data.seed) : "unshuffled";
  definition["dataset"] = fmt::format("{} rows with fingerprint {:016x}", loader.dataset().size(),
                                      loader.dataset().fingerprint());
  definition["seed"] = std::to_string(options.seed);
  definition["optimizer"] = optimizer.describe();
  definition["clip"] = fmt::format("{}", options.clip);
  definition["precision"] = to_string(options.precision);
  definition["exact mode"] =
      options.exact ? fmt::format("on, with micro-batches of {}", options.micro_batch) : "off";
  for (const auto& [key, value] : options.definition) {
    if (!definition.emplace(key, value).second)
      fail<InputError>("Trainer: the definition's key '{}' is Trainer's own. Choose another", key);
  }
  return definition;
}

void require_shared(const nn::Optimizer& optimizer, const NamedTensors& shared) {
  for (size_t i = 0; i < optimizer.parameters().size(); ++i) {
    const Tensor& parameter = optimizer.parameters()[i];
    LOCKSTEP_REQUIRE(
        std::any_of(shared.begin(), shared.end(),
                    [&](const auto& entry) { return entry.second.is_same(parameter); }),
        "Trainer: the optimizer's parameter {}, {}, is not the model's, so the ranks "
        "would not share its gradient. Add it to the model, or to extra_parameters.",
        i, raw::describe(parameter));
  }
}

bool is_due(int64_t step, int64_t every) { return every > 0 && step % every == 0; }

}  // namespace

struct Trainer::State {
  nn::Module& model;
  nn::Optimizer& optimizer;
  nn::DataLoader& loader;
  const ProcessGroup group;
  const TrainerOptions options;
  const Metadata definition;
  detail::Replicated shared{model, options.extra_parameters, group, options.extra_buffers};
  std::filesystem::path checkpoint_path = options.checkpoint;
  detail::Checkpoint checkpoint{checkpoint_path, shared, optimizer, definition};
  std::optional<detail::StopSignals> signals = {};
  std::optional<portable::KernelScope> portable_kernels = {};
  std::optional<detail::Shares> shares = {};
  std::optional<detail::TrainingStep> step = {};
  std::optional<detail::StepGraph> graph = {};

  detail::RunPosition position = {};
  int64_t saved_step = -1;
  size_t known_groups = 0;
  bool has_begun = false, buffers_differ = false;
  std::atomic<bool> stop_requested = false;
  bool stop_agreed = false;
  int stop_signal = 0;

  int own_signal() const { return signals ? detail::StopSignals::received() : 0; }
  bool wants_to_stop() const { return stop_requested || own_signal() != 0; }
  void refresh();
  // Catches up with layers and groups that the program has added.
  void follow_program();
  // Finds before the first step what would otherwise show only after hours.
  void begin();
  // `batches` is how many have been used up, with this one.
  void take_step(std::span<const nn::Batch> share, int64_t batches);
  void check_replicas();
  void collect();
  void receive(const detail::Outcome& outcome);
  void save();
  void save_if_unsaved();
  detail::Evaluation evaluate(nn::DataLoader& held_out, const Measure& measure, bool may_end_early);
  // If the ranks have agreed to stop: saves, and returns true.
  bool stop_if_agreed();
};

void Trainer::State::refresh() {
  shared.refresh();
  step->follow(shared);
  if (graph) graph.emplace(*step, shared, optimizer, group);
}

void Trainer::State::follow_program() {
  if (shared.has_grown()) refresh();
  if (known_groups != optimizer.group_count()) require_shared(optimizer, shared.parameters());
  known_groups = optimizer.group_count();
}

void Trainer::State::begin() {
  if (has_begun) return;
  detail::require_same_batches(position.batches, group);
  if (!options.checkpoint.empty()) checkpoint.prepare();
  has_begun = true;
}

void Trainer::State::take_step(std::span<const nn::Batch> share, int64_t batches) {
  if (options.before_step) {
    const nn::detail::StepScope random(nn::detail::Place::before_step, options.seed, position.step);
    options.before_step(share);
  }
  follow_program();
  step->prepare(position.step, wants_to_stop());
  if (group.device() == Device::cpu) {
    step->run(share);
  } else if (graph) {
    graph->run(share);
  } else {
    std::vector<nn::Batch> moved;
    for (const nn::Batch& batch : share) moved.push_back(batch.to(group.device()));
    step->run(moved);
  }
  position.batches = batches;
  activity::step.store(++position.step, std::memory_order_relaxed);
  if (step->note()) collect();

  if (is_due(position.step, options.checkpoint_every)) {
    save();
  } else if (is_due(position.step, options.check_every)) {
    check_replicas();
  }
}

void Trainer::State::check_replicas() {
  follow_program();
  detail::check_replicas(shared.parameters(), group);
  detail::require_same_batches(position.batches, group);
  if (buffers_differ) return;
  const std::optional<std::string> buffer = detail::differing_buffer(model, group);
  buffers_differ = buffer.has_value();
  if (!buffers_differ || group.rank() != 0) return;
  log_notice(fmt::format(
      "the buffer '{}' differs between ranks. Whatever reads it depends on the number of ranks, "
      "and "
      "a checkpoint keeps only rank 0's. To avoid that, update it from all-reduced values",
      *buffer));
}

void Trainer::State::collect() {
  step->collect([this](const detail::Outcome& outcome) { receive(outcome); });
}

void Trainer::State::receive(const detail::Outcome& outcome) {
  stop_agreed = stop_agreed || outcome.stop_voted;
  if (outcome.report.updated) position.non_finite_streak = 0;
  if (!outcome.is_finite) ++position.non_finite_streak;
  if (options.on_step) options.on_step(outcome.report);
  if (outcome.is_finite) return;

  const std::string cause = outcome.non_finite_ranks.empty()
                                ? "the sum of the ranks' gradients overflowed"
                                : "the loss or a gradient was not finite on " +
                                      detail::name_ranks(outcome.non_finite_ranks);
  LOCKSTEP_REQUIRE(position.non_finite_streak < options.max_non_finite,
                   "{} steps in a row had to be dropped. In the last, step {}, {}. Try a lower "
                   "learning rate or clipping, and look for NaN in the data.",
                   position.non_finite_streak, outcome.report.step, cause);
  if (group.rank() == 0) {
    log_notice(fmt::format("step {} was dropped: {}", outcome.report.step, cause));
  }
}

void Trainer::State::save() {
  begin();
  collect();
  const activity::PhaseScope phase(activity::Phase::saving);
  check_replicas();
  if (options.before_save) options.before_save();
  checkpoint.write(position);
  saved_step = position.step;
}

void Trainer::State::save_if_unsaved() {
  if (!options.checkpoint.empty() && saved_step != position.step) save();
}

detail::Evaluation Trainer::State::evaluate(nn::DataLoader& held_out, const Measure& measure,
                                            bool may_end_early) {
  LOCKSTEP_REQUIRE(&held_out != &loader,
                   "Trainer: evaluate would move the training loader. Give it one of its own.");
  follow_program();
  std::function<bool()> vote;
  if (may_end_early) vote = [this] { return wants_to_stop(); };
  return detail::evaluate(model, held_out, shares->shard(), group, measure, options, vote);
}

bool Trainer::State::stop_if_agreed() {
  if (!stop_agreed) return false;
  collect();
  const Tensor signal = tensor<int64_t>({own_signal()});
  group.all_reduce(signal, ReduceOp::max);
  stop_signal = signal.item<int>();
  save_if_unsaved();
  stop_agreed = stop_requested = false;
  if (signals) detail::StopSignals::clear();
  return true;
}

Trainer::Trainer(nn::Module& model, nn::Optimizer& optimizer, nn::DataLoader& loader,
                 const ProcessGroup& group, LossFunction loss, TrainerOptions options) {
  LOCKSTEP_REQUIRE(loss, "Trainer: the loss function is empty");
  const int64_t granule = detail::rows_kept_together(model, loader.options().batch_size);
  options = completed(std::move(options), loader.options().batch_size, granule);
  Metadata definition = define_run(optimizer, loader, options);

  // These may change when a run is resumed, but they decide which collectives a rank calls.
  Metadata agreed = definition;
  agreed.insert(options.agreed.begin(), options.agreed.end());
  agreed["checkpoint"] =
      options.checkpoint.empty() ? "none" : fmt::format("every {} steps", options.checkpoint_every);
  agreed["replica check"] = fmt::format("every {} steps", options.check_every);
  agreed["CUDA graph"] = options.cuda_graph ? "on" : "off";
  agreed["couples_rows"] = options.couples_rows ? "on" : "off";
  agreed["activations"] = to_string(options.activations);
  agreed["shares"] = detail::describe_shares(options);
  detail::require_agreement(agreed, group);
  detail::require_valid_shares(options, group.world_size());

  state_.reset(
      new State{model, optimizer, loader, group, std::move(options), std::move(definition)});
  State& state = *state_;
  state.follow_program();
  if (!state.options.save_frozen) state.checkpoint.base = detail::BaseWeights(model);
  state.checkpoint.gpu_kernels =
      detail::agree_on_fast_kernels(state.shared.parameters(), group, state.options);
  if (state.options.exact) state.portable_kernels.emplace();
  state.shares.emplace(state.options, loader, group, granule);
  state.position.batches = loader.position();
  loss = state.shares->timed(detail::watched(std::move(loss), state.shared, state.options));
  state.step.emplace(state.shared, optimizer, group, std::move(loss), state.options,
                     state.shares->shard());
  if (state.options.cuda_graph) state.graph.emplace(*state.step, state.shared, optimizer, group);
  if (state.options.stop_on_signals) state.signals.emplace();
}

Trainer::~Trainer() = default;

bool Trainer::train(int64_t total_steps) {
  State& state = *state_;
  state.position.batches = state.loader.position();
  state.begin();
  while (state.position.step < total_steps && !state.stop_agreed) {
    state.shares->begin_step();
    const std::vector<nn::Batch> share = state.loader.next_micro_batches();
    state.take_step(share, state.loader.position());
    state.shares->end_step(share);
  }
  state.collect();
  return !state.stop_if_agreed();
}

bool Trainer::train_on(std::span<const nn::Batch> share) {
  LOCKSTEP_REQUIRE(!share.empty(),
                   "Trainer: train_on takes what next_micro_batches() gave, which is never empty");
  state_->begin();
  state_->take_step(share, state_->position.batches + 1);
  state_->collect();
  return !state_->stop_if_agreed();
}

int64_t Trainer::steps() const { return state_->position.step; }

Totals Trainer::evaluate(nn::DataLoader& loader, const Measure& measure) {
  return state_->evaluate(loader, measure, /*may_end_early=*/false).totals;
}

std::optional<Totals> Trainer::evaluate_or_save(nn::DataLoader& loader, const Measure& measure) {
  State& state = *state_;
  detail::Evaluation evaluation = state.evaluate(loader, measure, /*may_end_early=*/true);
  if (evaluation.error) {
    state.save_if_unsaved();
    if (state.group.rank() == 0 && !state.options.checkpoint.empty())
      log_notice(fmt::format("the evaluation failed, but step {} is saved", state.position.step));
    std::rethrow_exception(evaluation.error);
  }
  if (!evaluation.was_stopped) return std::move(evaluation.totals);
  state.stop_agreed = true;
  state.stop_if_agreed();
  return std::nullopt;
}

bool Trainer::resume() {
  State& state = *state_;
  LOCKSTEP_REQUIRE(!state.options.checkpoint.empty(),
                   "Trainer: resume needs the checkpoint's path in the options");
  state.follow_program();
  const std::optional<detail::RunPosition> found = state.checkpoint.read();
  if (!found) return false;
  state.position = *found;
  state.loader.seek(found->batches);
  activity::step.store(found->step, std::memory_order_relaxed);
  return true;
}

int64_t Trainer::saved_steps() {
  LOCKSTEP_REQUIRE(!state_->options.checkpoint.empty(),
                   "Trainer: saved_steps needs the checkpoint's path in the options");
  return state_->checkpoint.read_step();
}

void Trainer::save() {
  LOCKSTEP_REQUIRE(!state_->options.checkpoint.empty(),
                   "Trainer: save needs the checkpoint's path in the options");
  state_->save();
}

void Trainer::move_checkpoint(std::filesystem::path path) {
  LOCKSTEP_REQUIRE(!state_->options.checkpoint.empty() && !path.empty(),
                   "Trainer: move_checkpoint needs a path, and one in the options to replace");
  state_->checkpoint_path = std::move(path);
}

void Trainer::refresh() { state_->refresh(); }

void Trainer::check_replicas() { state_->check_replicas(); }

void Trainer::request_stop() { state_->stop_requested = true; }

int Trainer::stop_signal() const { return state_->stop_signal; }

}  // namespace lockstep::dist
