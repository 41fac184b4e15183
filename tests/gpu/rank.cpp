// One rank of the GPU tests: gpu_rank SCENARIO FOLDER [WORD...]. It never selects a device.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <lockstep/lockstep.h>

#ifdef __linux__
#include <sys/prctl.h>
#endif

#include <chrono>
#include <cmath>
#include <csignal>
#include <cstring>
#include <set>
#include <thread>

#include "lockstep/kernels/detail/check.h"

namespace {

using namespace lockstep;
using dist::ReduceOp;

struct Net : nn::Module {
  nn::Linear& first = add<nn::Linear>("first", 70, 48);
  nn::LayerNorm& norm = add<nn::LayerNorm>("norm", 48);
  nn::Dropout& dropout = add<nn::Dropout>("dropout", 0.25);
  nn::Linear& last = add<nn::Linear>("last", 48, 5);
  Tensor operator()(const Tensor& x) {
    return last(dropout(norm(first(x, Activation::gelu_tanh))));
  }
};

struct Scene {
  dist::ProcessGroup group = dist::init_process_group();
  std::filesystem::path folder;
  std::set<std::string> words;
  Net model = {};
};

// Holds the model, as datasets in the wild do. An epoch is three batches of 16 rows and one of 1.
class Rows : public nn::Dataset {
 public:
  Rows(Net& model, bool on_gpu) : model_(model), on_gpu_(on_gpu) {}
  int64_t size() const override { return 49; }
  uint64_t fingerprint() const override { return 0; }

  nn::Sample get(int64_t index, Generator&) const override {
    Generator random(index);
    const Tensor x = randn({model_.first.weight.size(1)}, random);
    return {{"x", on_gpu_ ? x.to(Device::cuda) : x}, {"y", full({}, index % 5, DType::i64)}};
  }

 private:
  Net& model_;
  bool on_gpu_;
};

void train(Scene& scene) {
  const auto has = [&](const char* word) { return scene.words.contains(word); };
  Net& model = scene.model;
  nn::DataLoader loader(std::make_shared<Rows>(model, has("gpu_dataset")),
                        {.batch_size = 16, .workers = has("workers") ? 4 : 0});
  nn::SGD sgd(has("add_group") ? model.first.parameters() : model.parameters(),
              {.lr = 0.1, .momentum = 0.9});
  nn::AdamW adamw(model.parameters(), {.lr = 0.01});
  nn::Linear teacher(8, 5);
  teacher.to(scene.group.device());
  teacher.weight.requires_grad_(false);
  teacher.bias.requires_grad_(false);
  int passes = 0;
  dist::Trainer trainer(model, has("adamw") ? static_cast<nn::Optimizer&>(adamw) : sgd, loader,
                        scene.group,
                        [&](const nn::Batch& batch) {
                          ++passes;
                          Tensor x = batch["x"];
                          if (has("noise")) x = x + randn_like(x) * shared_rand({}, x.device());
                          Tensor logits = model(x);
                          if (has("teacher")) logits = logits - teacher(batch["x"].slice(1, 0, 8));
                          return dist::Loss{cross_entropy(logits, batch["y"]), double(batch.rows)};
                        },
                        {.micro_batch = has("exact") ? 4 : 0,
                         .exact = has("exact"),
                         .clip = has("adamw") ? 0.5 : 0,
                         .schedule = nn::cosine_schedule(12, 2, 0.1),
                         .precision = has("bf16") || has("activations") ? DType::bf16 : DType::f32,
                         .cuda_graph = has("graph"),
                         .activations = has("activations") ? DType::bf16 : DType::f32});
  trainer.train(6);
  if (has("freeze")) model.norm.weight.requires_grad_(false);
  if (has("shrink")) model.last.weight.detach().mul_(0.5);
  if (has("teacher")) teacher.weight.mul_(10);
  if (has("end_dropout")) model.dropout.eval();
  if (has("add_group")) sgd.add_param_group(model.last.parameters(), {.lr = 0.05});
  // Made after the recording, so it must not get memory that the graph writes.
  const Tensor bystander = ones({has("graph") ? 16 : 0, 48}, DType::f32, scene.group.device());
  const int64_t allocations = memory_stats(scene.group.device()).system_allocations;
  trainer.train(12);
  fmt::print("passes {}\nnew allocations {}\n", passes,
             memory_stats(scene.group.device()).system_allocations - allocations);
  LOCKSTEP_REQUIRE(sum(bystander).item<int64_t>() == bystander.numel(),
                   "a replayed step wrote into a live tensor");
  if (has("endless")) {
    fmt::print("running\n");
    std::fflush(stdout);
    trainer.train(INT64_MAX);
  }
  trainer.check_replicas();
  if (scene.group.rank() == 0) save_safetensors(scene.folder / "weights", model.state_dict());
}

// What users bring: a loss that couples rows, recomputation, an optimizer written with ops beside a
// fused one, and a parameter that no rank uses.
void own_program(Scene& scene) {
  Net& model = scene.model;
  const Tensor unused = model.add_parameter("unused", ones({3}));
  nn::DataLoader loader(std::make_shared<Rows>(model, false), {.batch_size = 16});
  nn::RMSprop rmsprop({model.first.weight, unused}, {.lr = 1e-3, .eps = 0.1, .weight_decay = 0.1});
  nn::SGD sgd(model.last.parameters(), {.lr = 0.01, .momentum = 0.9});
  nn::CombinedOptimizer both({rmsprop, sgd});
  const auto loss = [&](const nn::Batch& batch) {
    const Tensor own = nn::recompute(model, batch["x"]);
    const Tensor scores = matmul(own, dist::all_gather_rows(own, scene.group).transpose(0, 1));
    const Tensor places = arange(batch.rows, DType::i64, own.device()) + batch.first_row;
    return dist::Loss{cross_entropy(scores, places), batch.rows};
  };
  dist::Trainer trainer(model, both, loader, scene.group, loss,
                        {.checkpoint = scene.folder / "checkpoint", .couples_rows = true});
  trainer.train(2);
  trainer.save();
  trainer.train(3);
  trainer.resume();
  trainer.train(5);
  if (scene.group.rank() == 0) save_safetensors(scene.folder / "weights", model.state_dict());
}

// Only rank 0's steps are slow, and the last rank gets the signal.
void slow_steps(Scene& scene) {
  Net& model = scene.model;
  nn::DataLoader loader(std::make_shared<Rows>(model, false), {.batch_size = 16});
  nn::SGD sgd(model.parameters());
  int begun = 0;
  const auto before_step = [&](std::span<const nn::Batch>) {
    if (++begun == 3 && scene.group.rank() + 1 == scene.group.world_size()) std::raise(SIGTERM);
  };
  const auto loss = [&](const nn::Batch& batch) {
    if (scene.group.rank() == 0) std::this_thread::sleep_for(std::chrono::milliseconds(600));
    return dist::Loss{cross_entropy(model(batch["x"]), batch["y"]), batch.rows};
  };
  dist::Trainer trainer(model, sgd, loader, scene.group, loss,
                        {.checkpoint = scene.folder / "checkpoint",
                         .stop_on_signals = true,
                         .before_step = before_step});
  trainer.train(100);
  trainer.resume();
  fmt::print("signal {}, saved after step {}\n", trainer.stop_signal(), trainer.steps());
}

// Runs `collective` on the CPU and on the GPU, and compares what it leaves in both tensors.
void compare(const std::string& name, const Tensor& part, const Tensor& whole,
             const std::function<void(const Tensor& part, const Tensor& whole)>& collective) {
  std::vector<float> results[2];
  for (const Device device : {Device::cpu, Device::cuda}) {
    // Made by a kernel, so that a collective which does not wait for it reads garbage.
    const Tensor own_part = part.to(device).clone(), own_whole = whole.to(device).clone();
    collective(own_part, own_whole);
    results[device == Device::cuda] = cat({own_part, own_whole}).to(DType::f32).to_vector();
  }
  for (size_t i = 0; i < results[0].size(); ++i) {
    const float cpu = results[0][i], gpu = results[1][i];
    LOCKSTEP_REQUIRE(std::abs(cpu - gpu) < 1e-5 || (std::isnan(cpu) && std::isnan(gpu)),
                     "{} of {}: element {} is {} on the GPU and {} on the CPU", name,
                     to_string(part.dtype()), i, gpu, cpu);
  }
}

void compare_collectives(const dist::ProcessGroup& group, const Tensor& part, const Tensor& whole) {
  const int rank = group.rank(), ranks = group.world_size();
  using T = const Tensor&;
  for (const ReduceOp op : {ReduceOp::sum, ReduceOp::mean, ReduceOp::min, ReduceOp::max}) {
    compare("all_reduce", part, whole, [&](T, T all) { group.all_reduce(all, op); });
    compare("reduce", part, whole, [&](T, T all) { group.reduce(all, ranks - 1, op); });
    compare("reduce_scatter", part, whole,
            [&](T own, T all) { group.reduce_scatter(own, all, op); });
  }
  compare("broadcast", part, whole, [&](T, T all) { group.broadcast(all, ranks - 1); });
  compare("all_gather", part, whole, [&](T own, T all) { group.all_gather(all, own); });
  compare("all_gather in place", part, whole, [&](T own, T all) {
    group.all_gather(all, all.slice(0, rank * own.numel(), (rank + 1) * own.numel()));
  });
  compare("exchange", part, whole, [&](T own, T all) {
    const dist::Message send{(rank + 1) % ranks, all.slice(0, 0, own.numel())};
    const dist::Message receive{(rank + ranks - 1) % ranks, own};
    group.exchange({send}, {receive});
  });
  compare("a dropped handle", part, whole, [&](T own, T all) {
    group.all_reduce_async(all.clone());
    const Tensor reused = all.clone();
    group.all_reduce(own);
    all.copy_(reused);
  });
}

void collectives(Scene& scene) {
  Generator random(0, scene.group.rank());
  const int64_t ranks = scene.group.world_size();
  for (const DType dtype : {DType::f32, DType::bf16, DType::i64, DType::i32, DType::u8}) {
    const int64_t low = dtype == DType::u8 ? 0 : -20;
    const Tensor whole = randint(low, 20, {ranks * 7}, random).to(dtype);
    if (dtype == DType::f32 && scene.group.rank() == 0) whole[2].fill_(NAN);
    compare_collectives(scene.group, randint(low, 20, {7}, random).to(dtype), whole);
  }
  compare_collectives(scene.group, zeros({0}), zeros({0}));
}

// Rank 0 sends twice to rank 1. Both first try to start the second message too early.
void separate_messages(Scene& scene) {
  const dist::ProcessGroup& group = scene.group;
  const Tensor values = arange(2, DType::f32).to(Device::cuda) + (group.rank() == 0 ? 5 : 0);
  const auto start = [&](int64_t i) {
    const Tensor part = values.slice(0, i, i + 1);
    return group.rank() == 0 ? group.send_async(part, 1) : group.recv_async(part, 0);
  };
  const dist::Work first = start(0);
  try {
    start(1).wait();
  } catch (const InputError& error) {
    fmt::print("refused: {}\n", error.what());
    first.wait();
    start(1).wait();
  }
  first.wait();
  fmt::print("values {}\n", fmt::join(values.to_vector(), " "));
}

// Rank 1 loads what rank 0 saved, and threads that have never seen CUDA compute and free.
void hand_over(Scene& scene) {
  Net& model = scene.model;
  model.to(scene.group.device());
  if (scene.group.rank() == 0) {
    model.last.bias.detach().fill_(7);
    save_safetensors(scene.folder / "weights", model.state_dict());
  }
  scene.group.barrier();
  model.load_state_dict(load_safetensors(scene.folder / "weights").tensors);
  std::thread([doomed = model.last.bias.detach() * 2]() mutable {
    doomed = {};
    empty_cache(Device::cuda);
  }).join();
  if (scene.words.contains("only_free")) return;
  std::thread([&] { fmt::print("loaded {}\n", model.last.bias[0].item()); }).join();
}

void cpu_inputs(Scene& scene) {
  dist::DistributedDataParallel ddp(scene.model, scene.group);
  const Tensor output = ddp(randn({3, 70}));
  sum(output).backward();
  fmt::print("output on {}\n", to_string(output.device()));
}

void play(const std::string& scenario, Scene& scene) {
  if (scenario == "train") train(scene);
  if (scenario == "own_program") own_program(scene);
  if (scenario == "slow_steps") slow_steps(scene);
  if (scenario == "collectives") collectives(scene);
  if (scenario == "separate_messages") separate_messages(scene);
  if (scenario == "hand_over") hand_over(scene);
  if (scenario == "cpu_inputs") cpu_inputs(scene);
  const dist::GroupInfo& info = scene.group.info();
  fmt::print("device {}, as {}\nback end {}\ncontexts [{}]\n",
             info.ranks[scene.group.rank()].device, info.device_reason, to_string(info.backend),
             fmt::join(gpu::devices_with_context(), ", "));
}

}  // namespace

int main(int argc, char** argv) {
#ifdef __linux__
  // If the test is killed at its time limit, a rank that hangs must not keep the GPU busy.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
#endif
  try {
    LOCKSTEP_REQUIRE(argc >= 3, "usage: gpu_rank SCENARIO FOLDER [WORD...]");
    if (std::strcmp(argv[1], "early") == 0) synchronize(Device::cuda);  // Before rank setup.
    {
      Scene scene{.folder = argv[2], .words = {argv + 3, argv + argc}};
      play(argv[1], scene);
    }
    // Only now, since NCCL closes on threads of its own.
    const std::vector<int> touched = gpu::devices_with_context();
    LOCKSTEP_REQUIRE(touched.size() <= 1, "this rank has contexts on GPUs {}",
                     fmt::join(touched, " and "));
    return 0;
  } catch (const Error& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return dynamic_cast<const InputError*>(&error) != nullptr ? 2 : 1;
  }
}
