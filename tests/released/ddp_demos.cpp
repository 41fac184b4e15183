// PyTorch's DDP tutorial: demo_basic, demo_checkpoint, and the tutorial series' snapshot and
// resume. Usage: ddp_demos [RANKS=3]
#include <lockstep/lockstep.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

using namespace lockstep;
namespace fs = std::filesystem;

static void check(bool ok, const std::string& what) {
  if (!ok) throw Error("check failed: " + what);
}

static float distance(const nn::Module& a, const nn::Module& b) {
  float worst = 0;
  const NamedTensors other = b.state_dict();
  for (const auto& [name, value] : a.state_dict())
    worst = std::max(worst, max(abs(value.detach() - other[name].detach())).item());
  return worst;
}

struct ToyModel : nn::Module {
  nn::Linear& net1 = add<nn::Linear>("net1", 10, 10);
  nn::ReLU& act = add<nn::ReLU>("relu");
  nn::Linear& net2 = add<nn::Linear>("net2", 10, 5);
  Tensor operator()(const Tensor& x) { return net2(act(net1(x))); }
};

static void demo_basic(const dist::ProcessGroup& group) {
  ToyModel model;
  dist::DistributedDataParallel ddp(model, group);
  nn::SGD optimizer(ddp.module.parameters(), {.lr = 0.001});
  Generator random(0, group.rank());
  optimizer.zero_grad();
  mse_loss(ddp(randn({20, 10}, random)), randn({20, 5}, random).to(group.device())).backward();
  optimizer.step();
  ddp.check_replicas();
}

static void demo_checkpoint(const dist::ProcessGroup& group, const fs::path& folder) {
  ToyModel model, restored;
  dist::DistributedDataParallel ddp(model, group);
  nn::SGD optimizer(model.parameters(), {.lr = 0.001, .momentum = 0.9, .nesterov = true});
  Generator random(1, group.rank());
  const auto step = [&] {
    optimizer.zero_grad();
    mse_loss(ddp(randn({20, 10}, random)), randn({20, 5}, random).to(group.device())).backward();
    optimizer.step();
  };
  step();
  if (group.rank() == 0) {
    save_safetensors(folder / "model.safetensors", model.state_dict(), {{"epoch", "1"}});
    save_safetensors(folder / "optimizer.safetensors", optimizer.state_dict());
  }
  group.barrier();
  const Safetensors file = load_safetensors(folder / "model.safetensors");
  restored.load_state_dict(file.tensors);
  restored.to(group.device());
  optimizer.load_state_dict(load_safetensors(folder / "optimizer.safetensors").tensors);
  check(file.metadata.at("epoch") == "1" && distance(model, restored) == 0, "the saved model");
  step();
  ddp.check_replicas();
}

// Trains to `steps`, from the snapshot if there is one.
static bool tutorial(const dist::ProcessGroup& group, nn::Linear& model, const fs::path& snapshot,
                     int64_t steps) {
  Generator random(2);
  const auto data = std::make_shared<nn::TensorDataset>(std::vector<nn::TensorDataset::Field>{
      {"source", rand({2048, 20}, random)}, {"target", rand({2048, 1}, random)}});
  nn::DataLoader loader(data, {.batch_size = 32 * group.world_size()});
  nn::SGD optimizer(model.parameters(), {.lr = 1e-2, .momentum = 0.9});
  dist::Trainer trainer(
      model, optimizer, loader, group,
      [&](const nn::Batch& b) {
        return dist::Loss{mse_loss(model(b["source"]), b["target"]), b.rows};
      },
      {.checkpoint = snapshot, .checkpoint_every = 10, .definition = {{"model", "linear"}}});
  const bool resumed = trainer.resume();
  check(trainer.train(steps) && trainer.steps() == steps, "the step count");
  return resumed;
}

int main(int argc, char** argv) {
  try {
    if (auto code = dist::launch(argc > 1 ? std::atoi(argv[1]) : 3, argv)) return *code;
    const auto group = dist::init_process_group({.backend = "gloo"});
    const fs::path folder = fs::temp_directory_path() /
                            ("ddp_demos." + group.all_gather_text(std::to_string(getpid()))[0]);
    fs::create_directories(folder);
    demo_basic(group);
    demo_checkpoint(group, folder);

    manual_seed(3);
    nn::Linear straight(20, 1);
    manual_seed(3);
    nn::Linear first(20, 1), second(20, 1);
    check(!tutorial(group, straight, folder / "a.safetensors", 50), "a fresh start");
    tutorial(group, first, folder / "b.safetensors", 25);
    check(tutorial(group, second, folder / "b.safetensors", 50), "a resume");
    check(distance(straight, second) == 0, "a resumed run has the bits of a straight one");
    group.barrier();
    if (group.rank() == 0) fs::remove_all(folder), std::puts("ddp_demos: ok");
  } catch (const std::exception& error) {
    return dist::report_error(error);
  }
}
