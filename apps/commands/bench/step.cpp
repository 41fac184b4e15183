// `lockstep bench step`: times Trainer's step, with every check on, on batches made beforehand.

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <numeric>

#include "apps/cli/refuse.h"
#include "apps/commands/commands.h"
#include "apps/commands/train/setup.h"
#include "lockstep/kernels/os.h"
#include "lockstep/tensor/memory.h"

namespace lockstep::apps {
namespace {

// Large batches are fewer, to keep them out of the peak memory's figure.
constexpr size_t kMostBenchBatches = 64, kFewestBenchBatches = 8, kEnoughBenchBytes = 32 << 20;
constexpr int64_t kBenchImageSize = 128;
// Keeps the list of times out of the peak memory's figure.
constexpr double kMostTimedSteps = 200'000;

struct BenchStepFlags : StepFlags {
  double seconds = 2;
  std::optional<int64_t> rows;
  bool with_loader = false;
};

double peak_resident_mib() { return static_cast<double>(os::peak_resident_bytes()) / (1 << 20); }

// In milliseconds, sorted.
std::vector<float> time_steps(const std::function<void()>& step, int64_t count) {
  std::vector<float> times(static_cast<size_t>(count));
  auto last = std::chrono::steady_clock::now();
  for (float& time : times) {
    step();
    const auto now = std::chrono::steady_clock::now();
    time = std::chrono::duration<float, std::milli>(now - last).count();
    last = now;
  }
  std::sort(times.begin(), times.end());
  return times;
}

double step_quantile(const std::vector<float>& sorted, double share) {
  return sorted[static_cast<size_t>(share * static_cast<double>(sorted.size()))];
}

// The same on all ranks.
int64_t steps_to_fill(double seconds, const std::vector<float>& times, double at_least,
                      const dist::ProcessGroup& group) {
  const double steps =
      std::clamp(1e3 * seconds / step_quantile(times, 0.5), at_least, kMostTimedSteps);
  const Tensor agreed = tensor<int64_t>({static_cast<int64_t>(steps)});
  group.broadcast(agreed);
  return agreed.item<int64_t>();
}

// Already on the device.
std::vector<std::vector<nn::Batch>> make_shares(nn::DataLoader& loader, Device device) {
  std::vector<std::vector<nn::Batch>> shares;
  size_t bytes = 0;
  while (shares.size() < (bytes < kEnoughBenchBytes ? kMostBenchBatches : kFewestBenchBatches)) {
    for (nn::Batch& batch : shares.emplace_back(loader.next_micro_batches())) {
      batch = batch.to(device);
      for (const auto& [name, value] : batch) bytes += value.nbytes();
    }
  }
  return shares;
}

void bench_step(const BenchStepFlags& flags) {
  const dist::ProcessGroup group = dist::init_process_group();
  const std::unique_ptr<Task> task = make_task(flags.task);
  const std::unique_ptr<nn::Optimizer> optimizer = make_optimizer(flags, *task);
  const int64_t batch = flags.rows.value_or(task->recipe.bench_rows) * group.world_size();
  if (batch > task->train_set->size()) {
    refuse("the ranks need {} rows for a batch, but {} has {}. Lower --rows", batch,
           flags.task.data, task->train_set->size());
  }
  nn::DataLoader loader(
      task->train_set,
      {.batch_size = batch,
       .seed = flags.task.seed,
       .drop_last = true,
       .workers = flags.with_loader ? loader_workers(flags, *task, group.device()) : 0});
  const dist::TrainerOptions options = make_trainer_options(flags, *task, batch);
  dist::Trainer trainer(
      task->model(), *optimizer, loader, group,
      [&](const nn::Batch& rows) { return task->loss(rows); }, options);

  std::vector<std::vector<nn::Batch>> shares;
  if (!flags.with_loader) shares = make_shares(loader, group.device());
  const std::function<void()> step = [&] {
    if (flags.with_loader) {
      trainer.train(trainer.steps() + 1);
    } else {
      trainer.train_on(shares[static_cast<size_t>(trainer.steps()) % shares.size()]);
    }
  };

  const double first_ms = time_steps(step, 1).front();
  std::vector<float> times = time_steps(step, 2);
  times = time_steps(step, steps_to_fill(flags.seconds / 10, times, 1, group));
  const int64_t count = steps_to_fill(flags.seconds, times, 4, group);
  const int64_t allocations = memory_stats(group.device()).system_allocations;
  times = time_steps(step, count);
  const MemoryStats memory = memory_stats(group.device());

  const Tensor peak_mib = full({}, peak_resident_mib());
  group.all_reduce(peak_mib, dist::ReduceOp::max);
  trainer.check_replicas();
  if (group.rank() != 0) return;
  int64_t parameters = 0;
  for (const Tensor& parameter : optimizer->parameters()) parameters += parameter.numel();
  fmt::print(R"({{"mode": "step", "workload": "{}", "device": "{}", "backend": "{}", "ranks": {}, )"
             R"("threads": {}, "parameters": {}, "batch": {}, "micro_batch": {}, "exact": {}, )"
             R"("precision": "{}", "median_ms": {:.5g}, "mean_ms": {:.5g}, "p10_ms": {:.5g}, )"
             R"("p90_ms": {:.5g}, "first_call_s": {:.3g}, "calls": {}, "peak_rss_mib": {:.1f}, )"
             R"("peak_tensor_mib": {:.2f}, "system_allocations": {}}})"
             "\n",
             flags.task.model, to_string(group.device()), to_string(group.info().backend),
             group.world_size(), num_threads(), parameters, batch, options.micro_batch, flags.exact,
             flags.precision, step_quantile(times, 0.5),
             std::accumulate(times.begin(), times.end(), 0.0) / static_cast<double>(count),
             step_quantile(times, 0.1), step_quantile(times, 0.9), first_ms / 1e3, count,
             peak_mib.item(), static_cast<double>(memory.peak_tensor_bytes) / (1 << 20),
             memory.system_allocations - allocations);
}

}  // namespace

void add_bench_step(cli::Command& parent) {
  cli::Command& command = parent.subcommand("step", "Time a built-in model's training step");
  auto& flags = command.state<BenchStepFlags>();
  flags.task.data = "synthetic";
  add_step_flags(command, flags);
  command.flag("--data", flags.task.data, "As for `lockstep train`").value_name("PATH");
  command.flag("--target", flags.task.target, "The column of a table to predict")
      .value_name("NAME");
  command.flag("--seconds", flags.seconds, "About how long to measure").above(0);
  command
      .flag("--rows", flags.rows,
            "Per rank; default: toy 20, mlp and cnn 64, resnet 32, gpt and llama 8")
      .at_least(1)
      .at_most(1 << 14);
  command.flag("--with-loader", flags.with_loader, "Load each batch within the timed step");
  command.runs_on_ranks();
  command.action([&flags] {
    if (flags.task.model == "resnet" && flags.task.data == "synthetic" && !flags.task.image_size)
      flags.task.image_size = kBenchImageSize;
    bench_step(flags);
  });
}

}  // namespace lockstep::apps
