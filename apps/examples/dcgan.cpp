// A DCGAN for 28 x 28 images, with GroupNorm as its normalization. The two networks take turns, so
// this is a loop of its own and not Trainer's. Run it again with more steps to resume; the ranks
// must all see OUT_FOLDER.
//
//   lockstep run --nproc 2 example_dcgan /usr/share/datasets/fashion-mnist runs/dcgan
#include <lockstep/lockstep.h>

#include <cstdlib>
#include <iostream>

using namespace lockstep;

constexpr int64_t kLatent = 64;

struct Gan : nn::Module {
  nn::Sequential& generator = add<nn::Sequential>("generator");
  nn::Sequential& discriminator = add<nn::Sequential>("discriminator");

  Gan() {
    const nn::ConvTranspose2dOptions doubling{.stride = 2, .padding = 1};
    generator.append<nn::ConvTranspose2d>(kLatent, 64, 7);
    generator.append<nn::GroupNorm>(8, 64);
    generator.append<nn::ReLU>();
    generator.append<nn::ConvTranspose2d>(64, 32, 4, doubling);
    generator.append<nn::GroupNorm>(8, 32);
    generator.append<nn::ReLU>();
    generator.append<nn::ConvTranspose2d>(32, 1, 4, doubling);
    generator.append<nn::Tanh>();

    const Conv2dOptions halving{.stride = 2, .padding = 1};
    discriminator.append<nn::Conv2d>(1, 32, 4, halving);
    discriminator.append<nn::LeakyReLU>(0.2);
    discriminator.append<nn::Conv2d>(32, 64, 4, halving);
    discriminator.append<nn::GroupNorm>(8, 64);
    discriminator.append<nn::LeakyReLU>(0.2);
    discriminator.append<nn::Conv2d>(64, 1, 7);

    for (const Tensor& parameter : parameters()) {
      if (parameter.dim() == 4) nn::init::normal_(parameter, 0, 0.02);
    }
  }
};

static Tensor loss_against(double label, const Tensor& logits) {
  return binary_cross_entropy_with_logits(logits, zeros_like(logits) + label);
}

// Gradients pass through the layer, but its own are neither computed nor reduced.
static Tensor call_frozen(nn::Layer& layer, const Tensor& x) {
  for (const Tensor& parameter : layer.parameters()) parameter.requires_grad_(false);
  const Tensor y = layer(x);
  for (const Tensor& parameter : layer.parameters()) parameter.requires_grad_();
  return y;
}

// One file, so that a kill cannot leave the weights and the optimizers at different steps.
static void save(const std::filesystem::path& file, Gan& gan, nn::Optimizer& optimizers,
                 int64_t step) {
  NamedTensors state = gan.state_dict();
  for (const auto& [name, value] : optimizers.state_dict()) state.set("optimizer." + name, value);
  state.set("step", tensor<int64_t>({step}));
  save_safetensors(file, state);
}

static int64_t resume(const std::filesystem::path& file, Gan& gan, nn::Optimizer& optimizers) {
  const NamedTensors state = load_safetensors(file).tensors;
  NamedTensors weights, moments;
  for (const auto& [name, value] : gan.state_dict()) weights.set(name, state[name]);
  for (const auto& [name, value] : state) {
    if (name.starts_with("optimizer.")) moments.set(name.substr(name.find('.') + 1), value);
  }
  gan.load_state_dict(weights);
  optimizers.load_state_dict(moments);
  return state["step"].item<int64_t>();
}

int main(int argc, char** argv) try {
  const int64_t steps = argc > 3 ? std::atoll(argv[3]) : 2000;
  if (argc < 3 || steps < 1) throw InputError("usage: example_dcgan IDX_FOLDER OUT_FOLDER [STEPS]");
  const std::filesystem::path out = argv[2], checkpoint = out / "checkpoint.safetensors";
  const dist::ProcessGroup group = dist::init_process_group();
  std::filesystem::create_directories(out);

  Gan gan;
  dist::DistributedDataParallel generator(gan.generator, group);
  dist::DistributedDataParallel discriminator(gan.discriminator, group);
  const nn::AdamOptions adam{.lr = 2e-4, .betas = {0.5, 0.999}};
  nn::Adam generator_optimizer(gan.generator.parameters(), adam);
  nn::Adam discriminator_optimizer(gan.discriminator.parameters(), adam);
  nn::CombinedOptimizer optimizers({generator_optimizer, discriminator_optimizer});
  nn::DataLoader loader(nn::load_idx_dataset(argv[1], nn::Split::train),
                        {.batch_size = 64, .shard = {group.rank(), group.world_size()}});
  if (exists(checkpoint)) loader.seek(resume(checkpoint, gan, optimizers));

  for (int64_t step = loader.position() + 1; step <= steps; ++step) {
    const nn::Batch batch = loader.next().to(group.device());
    const nn::RandomScope random(0, step, batch.first_row, batch.rows);  // Noise goes by row.
    const Tensor real = 2 * batch["x"] - 1;
    const Tensor fake =
        generator(randn_like(empty({batch.rows, kLatent, 1, 1}, DType::f32, group.device())));

    gan.zero_grad();
    const Tensor on_real = loss_against(1, discriminator(real));
    const Tensor discriminator_loss = on_real + loss_against(0, discriminator(fake.detach()));
    discriminator.backward(discriminator_loss, batch.rows);
    discriminator_optimizer.step();

    const Tensor generator_loss = loss_against(1, call_frozen(gan.discriminator, fake));
    generator.backward(generator_loss, batch.rows);
    generator_optimizer.step();

    if (step <= 5 || step % 100 == 0) {
      const Tensor own = stack({discriminator_loss, generator_loss}).detach();
      const Tensor total = batch.rows > 0 ? own * batch.rows / batch.global_rows : zeros_like(own);
      group.all_reduce(total);
      if (group.rank() == 0) {
        std::cout << "step " << step << " loss " << std::fixed << total[0].item()
                  << " and the generator's " << total[1].item() << std::endl;
      }
    }
    if (group.rank() == 0 && (step % 500 == 0 || step == steps))
      save(checkpoint, gan, optimizers, step);
  }
  if (group.rank() != 0) return 0;

  const NoGrad no_grad;
  const Tensor images = gan.generator(randn({8, kLatent, 1, 1}).to(group.device()));
  const auto pixels = ((images + 1) * 127.5).to(DType::u8).to_vector<uint8_t>();
  write_file_atomically(out / "samples.pgm",
                        "P5 28 224 255\n" + std::string(pixels.begin(), pixels.end()));
  save_safetensors(out / "model.safetensors", gan.state_dict());
  return 0;
} catch (const std::exception& error) {
  return dist::report_error(error);
}
