// Data-parallel training at its smallest. Every rank runs this whole program.

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <lockstep/lockstep.h>

#include "apps/cli/command.h"

using namespace lockstep;

struct ToyModel : nn::Module {
  nn::Linear& net1 = add<nn::Linear>("net1", 10, 10);
  nn::Linear& net2 = add<nn::Linear>("net2", 10, 5);
  Tensor operator()(const Tensor& x) { return net2(relu(net1(x))); }
};

static void train(int64_t steps, uint64_t seed, std::optional<int64_t> batch) {
  const dist::ProcessGroup group = dist::init_process_group();  // Finds the other ranks.
  const int rank = group.rank(), world_size = group.world_size();
  fmt::print("Training ToyModel on rank {} of {}\n", rank, world_size);

  manual_seed(seed);
  ToyModel model;
  dist::DistributedDataParallel ddp(model, group);  // Moves it to this rank's device, and syncs it.
  nn::SGD optimizer(model.parameters(), {.lr = 0.001});

  // All ranks draw the same global batch, and each keeps its own share.
  const int64_t global_rows = batch.value_or(20 * world_size);
  const auto [first, rows] = nn::Shard{rank, world_size}.share_of(global_rows);
  const Tensor inputs = randn({global_rows, 10}).slice(0, first, first + rows);
  const Tensor labels = randn({global_rows, 5}).slice(0, first, first + rows).to(group.device());

  Tensor loss;
  for (int64_t step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    loss = mse_loss(ddp(inputs), labels);
    loss.backward();  // Averages the gradients over all ranks' rows while it runs.
    optimizer.step();
  }
  ddp.check_replicas();

  const dist::GroupInfo& info = group.info();
  std::string line = fmt::format("rank {} on {}: {} row{}", rank, info.ranks[rank].device, rows,
                                 rows == 1 ? "" : "s");
  if (rows > 0) line += fmt::format(", loss {:.6f}", loss.item());
  if (group.device() == Device::cuda) {
    const MemoryStats memory = memory_stats(Device::cuda);
    line += fmt::format("; contexts on GPU {}; context {} MiB, cache {} KiB, tensors {} KiB",
                        fmt::join(gpu::devices_with_context(), ", "), gpu::context_bytes() >> 20,
                        memory.cached_bytes >> 10, memory.tensor_bytes >> 10);
  }
  const std::vector<std::string> lines = group.all_gather_text(line);
  if (rank != 0) return;
  fmt::print("{}\nDevice: {}, as {}.\n", fmt::join(lines, "\n"), to_string(info.device),
             info.device_reason);
  fmt::print("Back end: {}. The reduction ran on {}.\nThe replicas are identical.\n",
             to_string(info.backend), info.reduces_on);
}

int main(int argc, char** argv) {
  int64_t steps = 1;
  uint64_t seed = 0;
  std::optional<int64_t> batch;
  cli::Command command("toy_ddp", "Trains a tiny model on several ranks");
  command.flag("--steps", steps, "Optimizer steps").at_least(1);
  command.flag("--seed", seed, "For the weights and the data");
  command.flag("--batch", batch, "Rows in the global batch; default: 20 per rank")
      .at_least(1)
      .at_most(1 << 20);
  command.runs_on_ranks(2);
  command.action([&] { train(steps, seed, batch); });
  return command.main(argc, argv);
}
