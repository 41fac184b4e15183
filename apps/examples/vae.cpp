// A variational autoencoder for 28 x 28 images, in exact mode. Its noise comes from randn_like, so
// any number of ranks gives the same bytes. Run it again with more steps to resume.
//
//   lockstep run --nproc 2 example_vae /usr/share/datasets/fashion-mnist runs/vae
#include <lockstep/lockstep.h>

#include <cstdlib>
#include <iostream>

using namespace lockstep;

constexpr int64_t kPixels = 28 * 28, kWidth = 400, kLatent = 20;

struct Vae : nn::Module {
  nn::Linear& encoder = add<nn::Linear>("encoder", kPixels, kWidth);
  nn::Linear& to_mean = add<nn::Linear>("to_mean", kWidth, kLatent);
  nn::Linear& to_log_variance = add<nn::Linear>("to_log_variance", kWidth, kLatent);
  nn::Linear& decoder = add<nn::Linear>("decoder", kLatent, kWidth);
  nn::Linear& to_logits = add<nn::Linear>("to_logits", kWidth, kPixels);

  Tensor decode(const Tensor& z) { return to_logits(relu(decoder(z))); }

  // The negative evidence lower bound, for each image on average.
  dist::Loss loss(const nn::Batch& batch) {
    const Tensor x = batch["x"].flatten(1), hidden = relu(encoder(x));
    const Tensor mu = to_mean(hidden), log_variance = to_log_variance(hidden);
    const Tensor z = mu + exp(log_variance / 2) * randn_like(mu);
    const Tensor error = binary_cross_entropy_with_logits(decode(z), x, Reduction::sum);
    const Tensor divergence = sum(mu * mu + exp(log_variance) - log_variance - 1) / 2;
    return {(error + divergence) / batch.rows, batch.rows};
  }
};

int main(int argc, char** argv) try {
  const int64_t steps = argc > 3 ? std::atoll(argv[3]) : 5000;
  if (argc < 3 || steps < 1) throw InputError("usage: example_vae IDX_FOLDER OUT_FOLDER [STEPS]");
  const std::filesystem::path out = argv[2];
  const dist::ProcessGroup group = dist::init_process_group();

  Vae model;
  nn::Adam optimizer(model.parameters(), {.lr = 1e-3});
  nn::DataLoader loader(nn::load_idx_dataset(argv[1], nn::Split::train), {.batch_size = 128});
  const auto show = [&](const dist::StepReport& report) {
    if (group.rank() == 0 && (report.step <= 5 || report.step % 100 == 0))
      std::cout << "step " << report.step << " loss " << std::fixed << report.loss << std::endl;
  };
  dist::Trainer trainer(model, optimizer, loader, group,
                        [&](const nn::Batch& batch) { return model.loss(batch); },
                        {.micro_batch = 32,
                         .exact = true,
                         .checkpoint = out / "checkpoint.safetensors",
                         .checkpoint_every = 1000,
                         .on_step = show});
  trainer.resume();
  trainer.train(steps);
  trainer.save();
  if (group.rank() != 0) return 0;

  const NoGrad no_grad;
  const Tensor images = sigmoid(model.decode(randn({8, kLatent}).to(group.device())));
  const auto pixels = (images * 255).to(DType::u8).to_vector<uint8_t>();
  write_file_atomically(out / "samples.pgm",
                        "P5 28 224 255\n" + std::string(pixels.begin(), pixels.end()));
  save_safetensors(out / "model.safetensors", model.state_dict());
  return 0;
} catch (const std::exception& error) {
  return dist::report_error(error);
}
