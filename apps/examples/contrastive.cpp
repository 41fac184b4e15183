// Learns features of 28 x 28 images without labels: each distorted image must pick out its twin
// among the whole batch's. That couples the rows, so the candidates are gathered from all ranks.
// Run it again with more steps to resume.
//
//   lockstep run --nproc 2 example_contrastive /usr/share/datasets/fashion-mnist runs/contrastive
#include <lockstep/lockstep.h>

#include <cstdlib>
#include <iostream>

using namespace lockstep;
namespace F = nn::functional;

constexpr double kTemperature = 0.2;

struct Encoder : nn::Module {
  nn::Conv2d& conv1 = add<nn::Conv2d>("conv1", 1, 16, 3, Conv2dOptions{.stride = 2, .padding = 1});
  nn::Conv2d& conv2 = add<nn::Conv2d>("conv2", 16, 32, 3, Conv2dOptions{.stride = 2, .padding = 1});
  nn::Linear& fc = add<nn::Linear>("fc", 32 * 7 * 7, 128);
  nn::Linear& head = add<nn::Linear>("head", 128, 64);

  Tensor features(const Tensor& x) { return fc(relu(conv2(relu(conv1(x)))).flatten(1)); }
  Tensor operator()(const Tensor& x) { return F::normalize(head(relu(features(x)))); }
};

// One shift for the whole batch, and for each image its own mirroring, brightness and noise.
static Tensor distort(const Tensor& images) {
  const std::vector<int64_t> shift = shared_randint(-3, 4, {2}).to_vector<int64_t>();
  const Tensor x = F::pad(images, {shift[0], -shift[0], shift[1], -shift[1]});
  const Tensor one_pixel = x.slice(2, 0, 1).slice(3, 0, 1);
  // A statement for each draw, since C++ may work out an expression's parts in any order.
  const Tensor is_mirrored = lt(rand_like(one_pixel), 0.5);
  const Tensor brightness = 0.5 + rand_like(one_pixel);
  return where(is_mirrored, x.flip(3), x) * brightness + 0.1 * randn_like(x);
}

static dist::Loss contrast(Encoder& model, const nn::Batch& batch,
                           const dist::ProcessGroup& group) {
  const Tensor a = model(distort(batch["x"])), b = model(distort(batch["x"]));
  const Tensor all_a = dist::all_gather_rows(a, group), all_b = dist::all_gather_rows(b, group);
  const Tensor twins = arange(batch.rows, DType::i64, a.device()) + batch.first_row;
  const Tensor a_picks = cross_entropy(matmul(a, all_b.transpose(0, 1)) / kTemperature, twins);
  const Tensor b_picks = cross_entropy(matmul(b, all_a.transpose(0, 1)) / kTemperature, twins);
  return {(a_picks + b_picks) / 2, batch.rows};
}

// Gives each distorted image of one half the label of its nearest clean image in the other half.
static float neighbour_accuracy(Encoder& model, const nn::Batch& batch) {
  const NoGrad no_grad;
  const std::vector<Tensor> x = batch["x"].split((batch.rows + 1) / 2),
                            y = batch["y"].split((batch.rows + 1) / 2);
  const Tensor known = F::normalize(model.features(x.front()));
  const Tensor nearest = argmax(linear(model.features(distort(x.back())), known), 1);
  return mean(eq(index_rows(y.front(), nearest), y.back()).to(DType::f32)).item();
}

int main(int argc, char** argv) try {
  const int64_t steps = argc > 3 ? std::atoll(argv[3]) : 2000;
  if (argc < 3 || steps < 1)
    throw InputError("usage: example_contrastive IDX_FOLDER OUT_FOLDER [STEPS]");
  const std::filesystem::path out = argv[2];
  const dist::ProcessGroup group = dist::init_process_group();

  Encoder model;
  nn::SGD optimizer(model.parameters(), {.lr = 0.03, .momentum = 0.9});
  const auto images = nn::load_idx_dataset(argv[1], nn::Split::train);
  nn::DataLoader loader(images, {.batch_size = 128});
  const auto show = [&](const dist::StepReport& report) {
    if (group.rank() == 0 && (report.step <= 5 || report.step % 100 == 0))
      std::cout << "step " << report.step << " loss " << std::fixed << report.loss << std::endl;
  };
  dist::Trainer trainer(model, optimizer, loader, group,
                        [&](const nn::Batch& batch) { return contrast(model, batch, group); },
                        {.checkpoint = out / "checkpoint.safetensors",
                         .checkpoint_every = 500,
                         .on_step = show,
                         .couples_rows = true});
  trainer.resume();
  trainer.train(steps);
  trainer.save();
  if (group.rank() != 0) return 0;

  const nn::Batch some = nn::DataLoader(images, {.batch_size = 2000}).next().to(group.device());
  std::cout << "accuracy on distorted images " << neighbour_accuracy(model, some) << std::endl;
  save_safetensors(out / "model.safetensors", model.state_dict());
  return 0;
} catch (const std::exception& error) {
  return dist::report_error(error);
}
