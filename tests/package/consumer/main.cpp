// A user's program with its own op, model and dataset, which trains on two ranks.

#include <lockstep/lockstep.h>

#include <cstdio>

using namespace lockstep;

namespace {

Tensor square_of(const Tensor& x) {
  const Tensor plain = x.detach();
  return autograd::record("square_of", plain * plain, {x},
                          [x = autograd::Saved(x)](const Tensor& dy, autograd::Gradients& dx) {
                            dx.add(0, 2 * *x * dy);
                          });
}

struct Quadratic : nn::Module {
  nn::Linear& inner = add<nn::Linear>("inner", 2, 8);
  nn::Linear& outer = add<nn::Linear>("outer", 8, 1);
  Tensor operator()(const Tensor& x) { return outer(square_of(inner(x))); }
};

// Points on the saddle z = x * y.
struct Saddle : nn::Dataset {
  int64_t size() const override { return 256; }
  nn::Sample get(int64_t index, Generator&) const override {
    const int64_t column = index % 16, row = index / 16;
    const float x = static_cast<float>(column) / 8 - 1, y = static_cast<float>(row) / 8 - 1;
    return {{"point", tensor<float>({x, y})}, {"height", tensor<float>({x * y})}};
  }
};

void train() {
  auto group = dist::init_process_group();
  Quadratic model;
  nn::SGD optimizer(model.parameters(), {.lr = 0.05, .momentum = 0.9});
  nn::DataLoader loader(std::make_shared<Saddle>(), {.batch_size = 32});

  double last_loss = 0;
  const auto loss = [&](const nn::Batch& batch) {
    return dist::Loss{mse_loss(model(batch["point"]), batch["height"]), double(batch.rows)};
  };
  dist::Trainer trainer(model, optimizer, loader, group, loss,
                        {.on_step = [&](const dist::StepReport& step) { last_loss = step.loss; }});
  trainer.train(200);
  trainer.check_replicas();
  std::printf("rank %d of %d: loss %.3f\n", group.rank(), group.world_size(), last_loss);
}

}  // namespace

int main(int, char** argv) {
  try {
    if (auto code = dist::launch(2, argv)) return *code;
    train();
  } catch (const std::exception& error) {
    return dist::report_error(error);
  }
}
