// Fine-tuning under Trainer, from IDX and safetensors files: a frozen body that thaws, two rates, a
// rate that halves on a plateau, an EMA kept in buffers, and a resume. Usage: finetune_plateau
// [RANKS=3]
#include <lockstep/lockstep.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>

using namespace lockstep;
namespace fs = std::filesystem;

static void check(bool ok, const std::string& what) {
  if (!ok) throw Error("check failed: " + what);
}

static std::string idx_bytes(const Tensor& values) {
  std::string bytes{0, 0, 8, char(values.dim())};
  for (int64_t size : values.shape()) bytes += {0, 0, char(size >> 8), char(size & 255)};
  for (uint8_t value : values.to(DType::u8).to_vector<uint8_t>()) bytes += char(value);
  return bytes;
}

struct Net : nn::Module {
  nn::Linear& body = add<nn::Linear>("body", 16, 12);
  nn::Linear& head = add<nn::Linear>("head", 12, 4);
  const Tensor best = add_buffer("best", full({}, 1e9));
  const Tensor ema = add_buffer("ema", head.weight.detach().clone());
  Tensor operator()(const Tensor& x) { return head(body(x.flatten(1), Activation::gelu_tanh)); }
};

// The weights and buffers after so many epochs, and the last rate.
static std::pair<std::string, double> run(const dist::ProcessGroup& group, const fs::path& folder,
                                          const std::string& checkpoint, int64_t epochs) {
  manual_seed(0);
  Net model;
  nn::SGD optimizer(model.head.parameters(), {.lr = 2, .momentum = 0.5, .dampening = 0.1});
  optimizer.add_param_group(model.body.parameters(), {.lr = 0.2});
  check(optimizer.group_count() == 2 && optimizer.parameters().size() == 4 &&
            !optimizer.describe().empty(),
        "groups");
  check(model.head.path() == "head" && model.named_buffers().size() == 2, "names");
  const auto data = nn::load_idx_dataset(folder, nn::Split::train);
  nn::DataLoader loader(data, {.batch_size = 32}),
      held_out(data, {.batch_size = 64, .shuffle = false});
  int saves = 0;
  dist::Trainer trainer(
      model, optimizer, loader, group,
      [&](const nn::Batch& b) { return dist::Loss{cross_entropy(model(b["x"]), b["y"]), b.rows}; },
      {.precision = DType::bf16,
       .checkpoint = folder / checkpoint,
       .before_step =
           [&](std::span<const nn::Batch>) {
             model.ema.mul_(0.9).add_(0.1 * model.head.weight.detach());
           },
       .before_save = [&] { ++saves; }});
  trainer.resume();
  while (loader.epoch() < epochs) {
    for (const Tensor& p : model.body.parameters()) p.requires_grad_(loader.epoch() >= 2);
    trainer.train(trainer.steps() + loader.batches_per_epoch());
    const double loss = trainer.evaluate(held_out, [&](const nn::Batch& b) {
      return dist::Totals{
          {"loss", cross_entropy(model(b["x"]), b["y"], {.reduction = Reduction::sum}).item()}};
    })["loss"] / data->size();
    if (loss > 0.5 * model.best.item()) optimizer.set_lr(optimizer.base_lr(0) / 2, 0);
    model.best.fill_(std::min(loss, model.best.item<double>()));
  }
  trainer.save();
  check(saves == 1 && optimizer.lr_factor() == 1, "one save");
  return {serialize_safetensors(model.state_dict()), optimizer.lr()};
}

int main(int argc, char** argv) {
  try {
    if (auto code = dist::launch(argc > 1 ? std::atoi(argv[1]) : 3, argv)) return *code;
    const auto group = dist::init_process_group();
    const fs::path folder = fs::temp_directory_path() /
                            ("finetune." + group.all_gather_text(std::to_string(getpid()))[0]);
    const Tensor images = randint(0, 256, {130, 4, 4}),
                 labels = argmax(images.select(1, 0).to(DType::f32), 1);
    if (group.rank() == 0) {
      fs::create_directories(folder);
      std::ofstream(folder / "train-images-idx3-ubyte") << idx_bytes(images);
      std::ofstream(folder / "train-labels-idx1-ubyte") << idx_bytes(labels);
    }
    group.barrier();
    check(
        nn::has_idx_split(folder, nn::Split::train) && !nn::has_idx_split(folder, nn::Split::test),
        "splits");
    check(nn::open_idx(folder / "train-images-idx3-ubyte").shape() == images.shape(), "open_idx");
    check(nn::parse_idx(Bytes::copy_of(idx_bytes(labels)), "labels").tensor().dtype() == DType::u8,
          "parse_idx");
    nn::DataLoader loader(std::make_shared<nn::TensorDataset>(
                              std::vector{nn::idx_images(folder / "train-images-idx3-ubyte")}),
                          {.batch_size = 32});
    loader.set_shard({.index = 1, .count = 2});
    loader.seek(4);
    check(loader.next().rows == 1 && loader.dataset().size() == 130 && loader.options().shuffle,
          "the last batch");

    const auto straight = run(group, folder, "a.safetensors", 6);
    run(group, folder, "b.safetensors", 3);
    check(run(group, folder, "b.safetensors", 6) == straight && straight.second < 2,
          "a resume has the same bits");
    check(open_safetensors(folder / "b.safetensors").at("model.ema").shape() == Shape{4, 12},
          "the EMA is saved");
    group.barrier();
    if (group.rank() == 0) fs::remove_all(folder), std::puts("finetune_plateau: ok");
  } catch (const std::exception& error) {
    return dist::report_error(error);
  }
}
