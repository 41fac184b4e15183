#pragma once

#include <atomic>
#include <filesystem>
#include <optional>
#include <type_traits>

#include "lockstep/dist/os/signals.h"
#include "lockstep/dist/trainer/checkpoint.h"
#include "lockstep/dist/trainer/elastic_run.h"
#include "lockstep/dist/trainer/shares.h"
#include "lockstep/dist/trainer/step.h"
#include "lockstep/dist/trainer/step_graph.h"
#include "lockstep/kernels/portable.h"

namespace lockstep::dist::detail {

// What a Trainer holds. Its functions are in trainer.cpp.
struct TrainerState {
  nn::Module& model;
  nn::Optimizer& optimizer;
  nn::DataLoader& loader;
  const ProcessGroup group;
  const TrainerOptions options;
  const Metadata definition;
  Replicated shared{model, options.extra_parameters, group, options.extra_buffers};
  std::filesystem::path checkpoint_path = options.checkpoint;
  Checkpoint checkpoint{checkpoint_path, shared, optimizer, definition};
  std::optional<StopSignals> signals = {};
  std::optional<portable::KernelScope> portable_kernels = {};
  std::optional<Shares> shares = {};
  LossFunction loss = {};
  std::optional<TrainingStep> step = {};
  std::optional<StepGraph> graph = {};

  RunPosition position = {};
  int64_t saved_step = -1;
  size_t known_groups = 0;
  bool has_begun = false, buffers_differ = false;
  std::atomic<bool> stop_requested = false;
  bool stop_agreed = false;
  int stop_signal = 0;
  std::optional<ElasticRun> elastic = {};

  // Calls `work`. In an elastic job that is one turn, and what it returns is kept in the journal.
  template <class Work>
  auto in_turn(Turn kind, const Work& work) {
    using Result = decltype(work());
    if (!elastic) return work();
    if constexpr (std::is_void_v<Result>) {
      elastic->take_turn(kind, [&] { return work(), std::string(); });
    } else {
      return decode<Result>(elastic->take_turn(kind, [&] { return encode(work()); })).value();
    }
  }

  int own_signal() const { return signals ? StopSignals::received() : 0; }
  bool wants_to_stop() const { return stop_requested || own_signal() != 0; }
  // Collective. Makes the step, which depends on the ranks.
  void attach();
  void refresh();
  // Catches up with layers and groups that the program has added.
  void follow_program();
  // Finds before the first step what would otherwise show only after hours.
  void begin();
  // `batches` is how many have been used up, with this one.
  void take_step(std::span<const nn::Batch> share, int64_t batches);
  // Its two halves. A vote has all ranks compare their wishes after the step.
  void run_step(std::span<const nn::Batch> share, bool vote);
  void save_or_check_if_due();
  void check_replicas();
  void collect();
  void receive(const Outcome& outcome);
  void save();
  void save_if_unsaved();
  // Nothing if a rank wanted to stop.
  std::optional<Totals> evaluate(nn::DataLoader& held_out, const Measure& measure,
                                 bool may_end_early);
  // If the ranks have agreed to stop: saves, and returns true.
  bool stop_if_agreed();
};

}  // namespace lockstep::dist::detail
