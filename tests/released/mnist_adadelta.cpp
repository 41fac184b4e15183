// The mnist example: two convolutions, dropout, log_softmax with NLL, Adadelta and StepLR. Adadelta
// is written by hand, so the loop is the classic one. Usage: mnist_adadelta [RANKS=3] [IDX FOLDER]
#include <lockstep/lockstep.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>

using namespace lockstep;

struct Net : nn::Module {
  explicit Net(int64_t c)
      : conv1(add<nn::Conv2d>("conv1", 1, c, 3)),
        conv2(add<nn::Conv2d>("conv2", c, 2 * c, 3)),
        fc1(add<nn::Linear>("fc1", 2 * c * 144, 4 * c)),
        fc2(add<nn::Linear>("fc2", 4 * c, 10)) {}
  nn::Conv2d &conv1, &conv2;
  nn::Linear &fc1, &fc2;
  nn::Dropout& dropout1 = add<nn::Dropout>("dropout1", 0.25);
  nn::Dropout& dropout2 = add<nn::Dropout>("dropout2", 0.5);
  Tensor operator()(const Tensor& input) {
    const Tensor x = dropout1(max_pool2d(conv2(relu(conv1(input)), Activation::relu), 2));
    return log_softmax(fc2(dropout2(fc1(x.flatten(1), Activation::relu))), 1);
  }
};

struct Adadelta {
  explicit Adadelta(std::vector<Tensor> given) : parameters(std::move(given)) {
    for (const Tensor& p : parameters)
      squares.push_back(zeros_like(p)), deltas.push_back(zeros_like(p));
  }
  void step() {
    const NoGrad no_grad;
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Tensor g = parameters[i].grad();
      squares[i].mul_(0.9).add_(0.1 * g * g);
      const Tensor delta = sqrt(deltas[i] + 1e-6) / sqrt(squares[i] + 1e-6) * g;
      deltas[i].mul_(0.9).add_(0.1 * delta * delta);
      parameters[i].sub_(lr * delta);
    }
  }
  std::vector<Tensor> parameters, squares, deltas;
  double lr = 1;
};

// Class k is a bright bar at row 2k + 4, in noise.
struct Bars : nn::Dataset {
  int64_t size() const override { return 640; }
  nn::Sample get(int64_t index, Generator& random) const override {
    const Tensor image = 0.3 * rand({1, 28, 28}, random);
    image[0].slice(0, 2 * (index % 10) + 4, 2 * (index % 10) + 6).fill_(1);
    return {{"x", image}, {"y", full({}, index % 10, DType::i64)}};
  }
};

int main(int argc, char** argv) {
  try {
    if (auto code = dist::launch(argc > 1 ? std::atoi(argv[1]) : 3, argv)) return *code;
    const auto group = dist::init_process_group();
    const bool real = argc > 2 && nn::has_idx_split(argv[2], nn::Split::train);
    const auto load = [&](nn::Split split) {
      std::shared_ptr<const nn::Dataset> data = std::make_shared<Bars>();
      if (real) data = nn::load_idx_dataset(argv[2], split);
      std::vector<int64_t> first =
          arange(std::min<int64_t>(data->size(), 4000)).to_vector<int64_t>();
      return nn::transformed(nn::subset(data, first), [](nn::Sample s, Generator&) {
        s.set("x", (s["x"] - 0.1307) / 0.3081);
        return s;
      });
    };
    const nn::Shard shard{group.rank(), group.world_size()};
    nn::DataLoader train(load(nn::Split::train), {.batch_size = 64, .shard = shard, .workers = 1});
    nn::DataLoader test(load(nn::Split::test),
                        {.batch_size = 500, .shuffle = false, .seed = 9, .shard = shard});

    manual_seed(1);
    Net model(real ? 32 : 8);
    dist::DistributedDataParallel ddp(model, group);
    Adadelta optimizer(model.parameters());
    for (int epoch = 0; epoch < (real ? 1 : 3); ++epoch, optimizer.lr *= 0.7) {
      for (const nn::Batch& batch : train) {
        model.zero_grad();
        const nn::RandomScope scope(1, train.position(), batch.first_row, batch.rows);
        // There is no nll_loss; cross_entropy of log-probabilities is the same number.
        cross_entropy(ddp(batch["x"]), batch["y"].to(group.device())).backward();
        optimizer.step();
      }
    }
    model.eval();
    const NoGrad no_grad;
    const Tensor counts = zeros({2}, DType::i64);
    for (const nn::Batch& batch : test) {
      const nn::Batch here = batch.to(group.device());
      counts.add_(tensor<int64_t>(
          {sum(eq(argmax(model(here["x"]), 1), here["y"])).item<int64_t>(), batch.rows}));
    }
    group.all_reduce(counts);
    ddp.check_replicas();
    const double accuracy = counts[0].item<double>() / counts[1].item<double>();
    if (group.rank() == 0) std::printf("mnist_adadelta: accuracy %.4f\n", accuracy);
    return accuracy > (real ? 0.6 : 0.95) ? 0 : 1;
  } catch (const std::exception& error) {
    return dist::report_error(error);
  }
}
