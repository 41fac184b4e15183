#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/dist/elastic.h"
#include "lockstep/dist/process_group.h"
#include "lockstep/nn/data/loader.h"
#include "lockstep/nn/module.h"
#include "lockstep/nn/optim.h"

namespace lockstep::dist {

// A micro-batch's loss: a mean over `weight` things, such as rows or valid tokens. Weight 0, as in
// `return {};`, skips the micro-batch.
struct Loss {
  Loss() = default;
  // Both or neither, since a forgotten weight would skip every micro-batch.
  template <class Count>
  Loss(Tensor mean_loss, Count count)
      : mean(std::move(mean_loss)), weight(static_cast<double>(count)) {}

  Tensor mean;
  double weight = 0;
};

// The batch is on the group's device, and has at least one row unless `couples_rows` is set.
using LossFunction = std::function<Loss(const nn::Batch& micro_batch)>;

// Named sums, such as {{"correct", 97}, {"rows", 100}}.
using Totals = std::map<std::string, double>;
using Measure = std::function<Totals(const nn::Batch& micro_batch)>;

// The same on every rank.
struct StepReport {
  int64_t step = 0;      // From 1.
  double loss = 0;       // Over the global batch, before the update. NaN if the weight is 0.
  double weight = 0;     // Of the global batch.
  double lr = 0;         // Of the optimizer's first group.
  double grad_norm = 0;  // Before clipping; 0 unless there is clipping.
  bool updated = true;   // False if the weight was 0, or the loss or a gradient was not finite.
};

struct TrainerOptions {
  // The most rows in one forward pass; 0 for a rank's whole share.
  int64_t micro_batch = 0;
  // The same bits at any world size, and on any CPU. Without a micro_batch it takes an eighth of
  // the batch.
  bool exact = false;
  double clip = 0;               // The most that the global gradient's norm may be; 0 for no limit.
  nn::Schedule schedule = {};    // By default, a constant rate.
  uint64_t seed = 0;             // For dropout and noise.
  DType precision = DType::f32;  // Or bf16: see Autocast.
  // Records a step on the GPU and replays it. The loss function must do the same work each time.
  bool cuda_graph = false;

  int max_non_finite = 10;     // So many dropped steps in a row end the run with an error.
  int64_t check_every = 1000;  // Steps between checks that the replicas agree; 0 for none.

  // Only rank 0 touches this file. It makes the folder before the first step. Without a file,
  // nothing is saved.
  std::filesystem::path checkpoint = {};
  int64_t checkpoint_every = 0;
  // Whatever else defines the run, such as the schedule's length. Ranks must agree on it, and a
  // checkpoint is refused if it was made with other values.
  std::map<std::string, std::string> definition = {};
  // While the Trainer lives, SIGINT, SIGTERM and SIGUSR1 do what request_stop does. So do SIGHUP,
  // SIGPIPE, SIGUSR2 and SIGXCPU, unless the program ignores or handles them.
  bool stop_on_signals = false;

  // These run on every rank, and the first may call collectives.
  // Before a step, with this rank's micro-batches on the CPU.
  std::function<void(std::span<const nn::Batch> share)> before_step = {};
  // Once per step, in order. On a GPU it may come some steps late, so that the GPU never idles.
  std::function<void(const StepReport& report)> on_step = {};
  // Before a checkpoint is written, once on_step has seen all of its steps.
  std::function<void()> before_save = {};

  // The loss calls all_gather_rows, so each rank calls it once in every step, even with no rows.
  // The same holds for evaluate. This rules out micro-batches, exact mode and a CUDA graph.
  bool couples_rows = false;
  // Trained and saved with the model, but no part of it, such as a loss's temperature.
  NamedTensors extra_parameters = {};
  // Or bf16, with that precision: see Autocast. A run may be resumed with either.
  DType activations = DType::f32;
  // Ranks must agree on these as on the definition, but a resumed run may have other values.
  std::map<std::string, std::string> agreed = {};
  // If false, checkpoints hold only a checksum of the parameters that are frozen when the Trainer
  // is built, for as long as they keep their values. The program must load them at every start.
  bool save_frozen = true;
  // State that no step reads or trains, such as the best weights so far. It moves to the device,
  // and is saved and restored in place. The program must keep it the same on all ranks.
  NamedTensors extra_buffers = {};
  // Each rank's part of the global batch, in proportion, such as {3, 1}. Empty for equal parts.
  std::vector<int64_t> shares = {};
  // Lets train() move rows from slow ranks to fast ones, starting from `shares`. Outside exact
  // mode, that changes the last bits from run to run.
  bool auto_shares = false;
  // In an elastic job: on every rank, once the ranks have changed, with all changes so far. It may
  // call collectives, and is called again if they fail.
  std::function<void(std::span<const RankChange> changes)> on_regroup = {};
};

// Runs the training loop, so that the number of ranks changes only its speed:
//
//   dist::Trainer trainer(model, optimizer, loader, group, [&](const nn::Batch& batch) {
//     return dist::Loss{cross_entropy(model(batch["x"]), batch["y"]), batch.rows};
//   });
//   trainer.train(5 * loader.batches_per_epoch());
//
// It wraps the model as DistributedDataParallel does, and shards the loader. All that it is given
// must outlive it. The constructor and every function that is not const, other than request_stop
// and move_checkpoint, are collective.
class Trainer {
 public:
  Trainer(nn::Module& model, nn::Optimizer& optimizer, nn::DataLoader& loader,
          const ProcessGroup& group, LossFunction loss, TrainerOptions options = {});
  ~Trainer();
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  // Takes steps until steps() is `total_steps`, and returns true; or until the ranks have agreed to
  // stop, and then saves and returns false.
  bool train(int64_t total_steps);
  // One such step, on micro-batches that the caller took from the loader earlier. A checkpoint
  // counts one batch for each call, so those that were taken ahead come again after a resume.
  bool train_on(std::span<const nn::Batch> share);
  // Steps taken, those before a resume included. A dropped step counts.
  int64_t steps() const;
  // In an elastic job, its rank and size may change in any call that is collective.
  const ProcessGroup& group() const;

  // Adds up `measure` over the first epoch of `loader`, in eval mode and with no graph. Each row
  // counts once, and all ranks get the sums. In exact mode their bits are the same at any world
  // size. Throws InputError if the ranks' loaders differ.
  Totals evaluate(nn::DataLoader& loader, const Measure& measure);
  // The same, but it does not put the run at risk. After a stop it saves and returns nothing. If
  // the loader or `measure` throws on some rank, it saves and then throws on all. So the model must
  // hold the weights that it trains, and `measure` may call collectives only with couples_rows.
  std::optional<Totals> evaluate_or_save(nn::DataLoader& loader, const Measure& measure);

  // Continues from the checkpoint, or returns false if there is none. Throws InputError, and
  // changes nothing, if it is damaged or belongs to another run.
  bool resume();
  // What steps() would be after resume(), or 0 if there is no checkpoint. It tells a program which
  // of the layers and optimizer groups that it adds on the way must be added before resume().
  int64_t saved_steps();
  // Writes the checkpoint now. A stop and `checkpoint_every` do so by themselves.
  void save();
  // Has later saves go to another file. before_save may call it.
  void move_checkpoint(std::filesystem::path path);
  // Shares what was added to the model since. A step, a save and a resume do so by themselves.
  void refresh();
  // Throws, naming the rank, unless all ranks have the same parameters and place in the data.
  void check_replicas();
  // Runs `work` on every rank, and gives all the text that rank 0's returned. It may call
  // collectives, and any function here but train. In an elastic job it is run again if a rank is
  // lost meanwhile, and not at all on a rank that joins later.
  std::string together(const std::function<std::string()>& work);

  // Asks all ranks to stop, at a step that they agree on. Any thread may call it.
  void request_stop();
  // After a stop: the signal that some rank got, or 0 if it was requested.
  int stop_signal() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep::dist
