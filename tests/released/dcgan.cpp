// The dcgan example: two wrapped models and two optimizers. ConvTranspose2d and LeakyReLU are made
// of other ops, and GroupNorm stands in for BatchNorm. Usage: dcgan [RANKS=3] [FOLDER]
#include <lockstep/lockstep.h>

#include <cstdio>
#include <cstdlib>

using namespace lockstep;

static Tensor leaky_relu(const Tensor& x) { return where(gt(x, 0), x, 0.2 * x); }

static Tensor flip(const Tensor& x, int dim) {
  std::vector<Tensor> parts;
  for (int64_t i = x.size(dim) - 1; i >= 0; --i) parts.push_back(x.slice(dim, i, i + 1));
  return cat(parts, dim);
}

// Zeros between the pixels, and then a convolution with the mirrored kernel.
struct ConvTranspose2d : nn::Layer {
  ConvTranspose2d(int64_t in, int64_t out, int64_t kernel, int64_t stride, int64_t padding)
      : weight(add_parameter("weight", zeros({in, out, kernel, kernel}))),
        stride(stride),
        padding(padding) {}
  Tensor operator()(const Tensor& input) override {
    Tensor x = input;
    for (int dim = 2; dim < 4 && stride > 1; ++dim) {
      std::vector<Tensor> spread(stride, zeros_like(x));
      spread[0] = x;
      x = stack(spread, dim + 1).flatten(dim, dim + 1).slice(dim, 0, 1 - stride);
    }
    return conv2d(x, flip(flip(weight, 2), 3).transpose(0, 1), {},
                  {.padding = weight.size(2) - 1 - padding});
  }
  const Tensor weight;
  int64_t stride, padding;
};

struct G : nn::Sequential {
  G() {
    append<ConvTranspose2d>(16, 32, 4, 1, 0), append<nn::GroupNorm>(4, 32), append<nn::ReLU>();
    append<ConvTranspose2d>(32, 16, 4, 2, 1), append<nn::GroupNorm>(4, 16), append<nn::ReLU>();
    append<ConvTranspose2d>(16, 1, 4, 2, 1), append<nn::Tanh>();
  }
};

struct D : nn::Sequential {
  D() {
    const Conv2dOptions halve{.stride = 2, .padding = 1};
    append<nn::Conv2d>(1, 16, 4, halve, false), append<nn::Apply<leaky_relu>>();
    append<nn::Conv2d>(16, 32, 4, halve, false), append<nn::GroupNorm>(4, 32),
        append<nn::Apply<leaky_relu>>();
    append<nn::Conv2d>(32, 1, 4, Conv2dOptions{}, false), append<nn::Sigmoid>(),
        append<nn::Flatten>();
  }
};

static void weights_init(nn::Module& model) {
  for (nn::Module* module : model.modules()) {
    if (auto* conv = dynamic_cast<nn::Conv2d*>(module))
      conv->weight.detach().copy_(0.02 * randn(conv->weight.shape()));
    if (auto* conv = dynamic_cast<ConvTranspose2d*>(module))
      conv->weight.detach().copy_(0.02 * randn(conv->weight.shape()));
  }
}

static Tensor bce(const Tensor& p, double label) {
  return binary_cross_entropy(p, full(p.shape(), label));
}

int main(int argc, char** argv) {
  try {
    if (auto code = dist::launch(argc > 1 ? std::atoi(argv[1]) : 3, argv)) return *code;
    const auto group = dist::init_process_group({.device = "cpu"});
    G g, lone_g;
    D d, lone_d;
    weights_init(g), weights_init(d);
    dist::DistributedDataParallel net_g(g, group);
    dist::DistributedDataParallel net_d(d, group);
    lone_g.load_state_dict(g.state_dict()), lone_d.load_state_dict(d.state_dict());
    const nn::AdamOptions adam{.lr = 2e-4, .betas = {0.5, 0.999}};
    nn::Adam opt_g(g.parameters(), adam), opt_d(d.parameters(), adam);
    nn::Adam lone_opt_g(lone_g.parameters(), adam), lone_opt_d(lone_d.parameters(), adam);
    NamedTensors dump;
    for (const auto& [name, value] : g.state_dict())
      dump.set("init.g." + name, value.detach().clone());
    for (const auto& [name, value] : d.state_dict())
      dump.set("init.d." + name, value.detach().clone());

    Generator random(4);
    const auto [first, rows] = nn::Shard{group.rank(), group.world_size()}.share_of(16);
    std::vector<float> losses;
    float off = 0;
    for (int step = 0; step < 8; ++step) {
      const Tensor all_real = tanh(randn({16, 1, 16, 16}, random)),
                   all_noise = randn({16, 16, 1, 1}, random);
      dump.set("real" + std::to_string(step), all_real),
          dump.set("noise" + std::to_string(step), all_noise);
      const Tensor real = all_real.slice(0, first, first + rows),
                   noise = all_noise.slice(0, first, first + rows);

      // PyTorch's example runs backward on each of D's two terms. Here they must be one loss.
      d.zero_grad();
      const Tensor fake = net_g(noise);
      net_d.backward(bce(net_d(real), 1) + bce(net_d(fake.detach()), 0), rows);
      opt_d.step();
      g.zero_grad(), d.zero_grad();  // D's too, or the next pass throws.
      const Tensor err_g = bce(net_d(fake), 1);
      const Tensor report = err_g.detach() * (rows / 16.0);
      net_g.backward(err_g, rows);
      opt_g.step();
      group.all_reduce(report);
      losses.push_back(report.item());

      lone_d.zero_grad();
      bce(lone_d(all_real), 1).backward();
      const Tensor lone_fake = lone_g(all_noise);
      bce(lone_d(lone_fake.detach()), 0).backward();
      lone_opt_d.step();
      lone_g.zero_grad();
      const Tensor lone_err = bce(lone_d(lone_fake), 1);
      off = std::max(off, std::abs(lone_err.item() - report.item()));
      lone_err.backward();
      lone_opt_g.step();
    }
    net_g.check_replicas(), net_d.check_replicas();
    if (group.rank() == 0) {
      std::printf("dcgan: generator's loss off one process by %.1e\n", off);
      for (const auto& [name, value] : g.state_dict()) dump.set("final.g." + name, value);
      for (const auto& [name, value] : d.state_dict()) dump.set("final.d." + name, value);
      dump.set("losses", tensor(losses));
      if (argc > 2) save_safetensors(std::filesystem::path(argv[2]) / "dcgan.safetensors", dump);
    }
    return off < 1e-3 ? 0 : 1;
  } catch (const std::exception& error) {
    return dist::report_error(error);
  }
}
