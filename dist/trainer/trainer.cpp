#include "lockstep/dist/trainer.h"

#include <algorithm>
#include <cmath>

#include "lockstep/dist/ddp/replicas.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/trainer/evaluate.h"
#include "lockstep/dist/trainer/fast_kernels.h"
#include "lockstep/dist/trainer/loss_watch.h"
#include "lockstep/dist/trainer/state.h"
#include "lockstep/kernels/detail/activity.h"
#include "lockstep/kernels/log.h"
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

// An evaluation's result, in a form that can be kept in a journal.
struct Measured {
  static Measured of(const detail::Evaluation& evaluation) {
    Measured measured{evaluation.was_stopped};
    for (const auto& [name, sum] : evaluation.totals) {
      measured.names.push_back(name);
      measured.sums.push_back(sum);
    }
    return measured;
  }
  std::optional<Totals> totals() const {
    Totals totals;
    for (size_t i = 0; i < names.size(); ++i) totals[names[i]] = sums[i];
    return was_stopped ? std::nullopt : std::optional(totals);
  }

  uint8_t was_stopped = 0;
  std::vector<std::string> names;
  std::vector<double> sums;
  auto fields() { return std::tie(was_stopped, names, sums); }
};

bool is_due(int64_t step, int64_t every) { return every > 0 && step % every == 0; }

}  // namespace

using detail::TrainerState;
using detail::Turn;
struct Trainer::State : TrainerState {};

void TrainerState::attach() {
  checkpoint.gpu_kernels = detail::agree_on_fast_kernels(shared.parameters(), group, options);
  step.emplace(shared, optimizer, group, std::ref(loss), options, shares->shard());
  if (options.cuda_graph) graph.emplace(*step, shared, optimizer, group);
}

void TrainerState::refresh() {
  shared.refresh();
  step->follow(shared);
  if (graph) graph.emplace(*step, shared, optimizer, group);
}

void TrainerState::follow_program() {
  if (shared.has_grown()) refresh();
  if (known_groups != optimizer.group_count()) require_shared(optimizer, shared.parameters());
  known_groups = optimizer.group_count();
}

void TrainerState::begin() {
  if (has_begun) return;
  detail::require_same_batches(position.batches, group);
  if (!options.checkpoint.empty()) checkpoint.prepare();
  has_begun = true;
}

void TrainerState::take_step(std::span<const nn::Batch> share, int64_t batches) {
  run_step(share, /*vote=*/false);
  position.batches = batches;
  activity::step.store(++position.step, std::memory_order_relaxed);
  if (step->note()) collect();
  save_or_check_if_due();
}

void TrainerState::run_step(std::span<const nn::Batch> share, bool vote) {
  if (options.before_step) {
    const nn::detail::StepScope random(nn::detail::Place::before_step, options.seed, position.step);
    options.before_step(share);
  }
  follow_program();
  step->prepare(position.step, vote || wants_to_stop());
  if (group.device() == Device::cpu) {
    step->run(share);
  } else if (graph) {
    graph->run(share);
  } else {
    std::vector<nn::Batch> moved;
    for (const nn::Batch& batch : share) moved.push_back(batch.to(group.device()));
    step->run(moved);
  }
}

void TrainerState::save_or_check_if_due() {
  if (is_due(position.step, options.checkpoint_every)) {
    in_turn(Turn::save, [this] { save(); });
  } else if (is_due(position.step, options.check_every)) {
    in_turn(Turn::check, [this] { check_replicas(); });
  }
}

void TrainerState::check_replicas() {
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

void TrainerState::collect() {
  step->collect([this](const detail::Outcome& outcome) { receive(outcome); });
}

void TrainerState::receive(const detail::Outcome& outcome) {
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

void TrainerState::save() {
  begin();
  collect();
  const activity::PhaseScope phase(activity::Phase::saving);
  check_replicas();
  if (options.before_save) options.before_save();
  checkpoint.write(position);
  saved_step = position.step;
}

void TrainerState::save_if_unsaved() {
  if (!options.checkpoint.empty() && saved_step != position.step) save();
}

std::optional<Totals> TrainerState::evaluate(nn::DataLoader& held_out, const Measure& measure,
                                             bool may_end_early) {
  LOCKSTEP_REQUIRE(&held_out != &loader,
                   "Trainer: evaluate would move the training loader. Give it one of its own.");
  std::function<bool()> vote;
  if (may_end_early) vote = [this] { return wants_to_stop(); };
  const Measured measured = in_turn(Turn::evaluate, [&] {
    follow_program();
    const detail::Evaluation evaluation =
        detail::evaluate(model, held_out, shares->shard(), group, measure, options, vote);
    if (!evaluation.error) return Measured::of(evaluation);
    save_if_unsaved();
    if (group.rank() == 0 && !options.checkpoint.empty())
      log_notice(fmt::format("the evaluation failed, but step {} is saved", position.step));
    std::rethrow_exception(evaluation.error);
  });
  return measured.totals();
}

bool TrainerState::stop_if_agreed() {
  if (!stop_agreed) return false;
  if (elastic) {
    const std::optional<int> signal = elastic->meet();
    if (!signal) return stop_agreed = false;
    stop_signal = *signal;
  } else {
    collect();
    const Tensor signal = tensor<int64_t>({own_signal()});
    group.all_reduce(signal, ReduceOp::max);
    stop_signal = signal.item<int>();
  }
  in_turn(Turn::save, [this] { save_if_unsaved(); });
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
  const Settings& settings = group.info().settings;
  Metadata agreed = definition;
  agreed.insert(options.agreed.begin(), options.agreed.end());
  agreed["checkpoint"] =
      options.checkpoint.empty() ? "none" : fmt::format("every {} steps", options.checkpoint_every);
  agreed["replica check"] = fmt::format("every {} steps", options.check_every);
  agreed["CUDA graph"] = options.cuda_graph ? "on" : "off";
  agreed["couples_rows"] = options.couples_rows ? "on" : "off";
  agreed["activations"] = to_string(options.activations);
  agreed["shares"] = detail::describe_shares(options);
  if (options.exact)
    agreed["--bucket-mb"] = settings.bucket_mb ? fmt::format("{}", *settings.bucket_mb) : "default";
  agreed["elastic"] = settings.elastic ? fmt::format("down to {}", settings.min_ranks) : "off";
  detail::require_agreement(agreed, group);
  if (settings.join.empty()) detail::require_valid_shares(options, group.world_size());

  state_.reset(
      new State{{model, optimizer, loader, group, std::move(options), std::move(definition)}});
  State& state = *state_;
  state.follow_program();
  if (!state.options.save_frozen) state.checkpoint.base = detail::BaseWeights(model);
  if (state.options.exact) state.portable_kernels.emplace();
  state.shares.emplace(state.options, loader, group, granule);
  state.position.batches = loader.position();
  state.loss = state.shares->timed(detail::watched(std::move(loss), state.shared, state.options));
  state.attach();
  if (settings.elastic) {
    agreed["frozen weights"] = state.checkpoint.base.identity();  // No peer sends a joiner these.
    state.elastic.emplace(state, agreed);
  }
  if (state.options.stop_on_signals) state.signals.emplace();
}

Trainer::~Trainer() = default;

bool Trainer::train(int64_t total_steps) {
  State& state = *state_;
  if (state.elastic) return state.elastic->train(total_steps);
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
  LOCKSTEP_REQUIRE(!state_->elastic,
                   "Trainer: an elastic job cannot use train_on, whose rows were dealt out for "
                   "ranks that may have gone. Use train, with before_step");
  state_->begin();
  state_->take_step(share, state_->position.batches + 1);
  state_->collect();
  return !state_->stop_if_agreed();
}

int64_t Trainer::steps() const { return state_->position.step; }

const ProcessGroup& Trainer::group() const { return state_->group; }

Totals Trainer::evaluate(nn::DataLoader& loader, const Measure& measure) {
  return *state_->evaluate(loader, measure, /*may_end_early=*/false);
}

// A vote may also be that of a rank which leaves an elastic job. The others then start again.
std::optional<Totals> Trainer::evaluate_or_save(nn::DataLoader& loader, const Measure& measure) {
  do {
    if (auto totals = state_->evaluate(loader, measure, /*may_end_early=*/true)) return totals;
    state_->stop_agreed = true;
  } while (!state_->stop_if_agreed());
  return std::nullopt;
}

bool Trainer::resume() {
  State& state = *state_;
  LOCKSTEP_REQUIRE(!state.options.checkpoint.empty(),
                   "Trainer: resume needs the checkpoint's path in the options");
  const auto read = [&]() -> uint8_t {
    state.follow_program();
    const bool was_interrupted = state.elastic && std::exchange(state.elastic->is_resuming, true);
    const std::optional<detail::RunPosition> found = state.checkpoint.read();
    if (state.elastic) state.elastic->is_resuming = found.has_value();
    LOCKSTEP_REQUIRE(found || !was_interrupted,
                     "a rank was lost during the resume, and the new rank 0 has no {}",
                     state.checkpoint_path.string());
    if (!found) return false;
    state.position = *found;
    state.loader.seek(found->batches);
    activity::step.store(found->step, std::memory_order_relaxed);
    return true;
  };
  return state.in_turn(Turn::resume, read) != 0;
}

int64_t Trainer::saved_steps() {
  LOCKSTEP_REQUIRE(!state_->options.checkpoint.empty(),
                   "Trainer: saved_steps needs the checkpoint's path in the options");
  return state_->in_turn(Turn::peek, [this] { return state_->checkpoint.read_step(); });
}

void Trainer::save() {
  LOCKSTEP_REQUIRE(!state_->options.checkpoint.empty(),
                   "Trainer: save needs the checkpoint's path in the options");
  state_->in_turn(Turn::save, [this] { state_->save(); });
}

void Trainer::move_checkpoint(std::filesystem::path path) {
  LOCKSTEP_REQUIRE(!state_->options.checkpoint.empty() && !path.empty(),
                   "Trainer: move_checkpoint needs a path, and one in the options to replace");
  state_->checkpoint_path = std::move(path);
}

void Trainer::refresh() {
  state_->in_turn(Turn::refresh, [this] { state_->refresh(); });
}

void Trainer::check_replicas() {
  state_->in_turn(Turn::check, [this] { state_->check_replicas(); });
}

std::string Trainer::together(const std::function<std::string()>& work) {
  return state_->in_turn(Turn::together,
                         [&] { return detail::text_of_rank_zero(work(), group()); });
}

void Trainer::request_stop() { state_->stop_requested = true; }

int Trainer::stop_signal() const { return state_->stop_signal; }

}  // namespace lockstep::dist
