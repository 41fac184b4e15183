// Trains the built-in models in exact mode, and compares their bits with pinned hashes. They must
// be the same for every CPU variant, compiler and number of ranks. A change that is meant to move
// them must raise kCpuArithmetic in checkpoint.cpp, so that stored runs get a notice.
#include <cstdio>
#include <cstring>

#include "apps/models/cnn.h"
#include "apps/models/gpt/model.h"
#include "apps/models/mlp.h"
#include "lockstep/dist/trainer.h"
#include "lockstep/kernels/portable.h"
#include "lockstep/nn/init.h"
#include "lockstep/nn/recurrent.h"

namespace {

using namespace lockstep;

constexpr int64_t kRows = 14, kBatch = 6, kSteps = 4;

// FNV-1a, a value at a time.
struct Hash {
  void add(const Tensor& values) {
    for (const float value : values.to_vector()) {
      uint32_t bits = 0;
      std::memcpy(&bits, &value, sizeof bits);
      state = (state ^ bits) * 0x100000001B3;
    }
  }
  uint64_t state = 0xCBF29CE484222325;
};

// The losses, the norms and the final weights.
template <class Model>
uint64_t train(Model& model, const Tensor& x, const Tensor& y, const dist::ProcessGroup& group) {
  Hash hash;
  nn::AdamW optimizer(model.parameters(), {.lr = 0.01});
  nn::DataLoader loader(
      std::make_shared<nn::TensorDataset>(nn::TensorDataset({{"x", x}, {"y", y}})),
      {.batch_size = kBatch});
  const auto loss = [&](const nn::Batch& batch) {
    const Tensor logits = model(batch["x"]), labels = batch["y"].flatten();
    return dist::Loss{cross_entropy(logits.reshape({labels.numel(), -1}), labels), labels.numel()};
  };
  const auto note = [&](const dist::StepReport& report) {
    hash.add(tensor({static_cast<float>(report.loss), static_cast<float>(report.grad_norm)}));
  };
  dist::Trainer(model, optimizer, loader, group, loss,
                {.micro_batch = 2,
                 .exact = true,
                 .clip = 0.1,
                 .schedule = nn::cosine_schedule(kSteps, 1),
                 .on_step = note})
      .train(kSteps);
  for (const Tensor& parameter : model.parameters()) hash.add(parameter);
  return hash.state;
}

// The sizes leave a tail at every vector width.
template <class Model>
uint64_t classify(const dist::ProcessGroup& group) {
  // With so many channels, the second convolution takes Winograd's method.
  const apps::ModelSpec spec{.input = {1, 19, 17},
                             .outputs = 10,
                             .width = 75,
                             .layers = 2,
                             .channels = 18,
                             .dropout = 0.2};
  Model model(spec);
  const Tensor x = randn({kRows, 1, 19, 17}), y = randint(0, 10, {kRows});
  return train(model, x, y, group);
}

uint64_t predict_tokens(const dist::ProcessGroup& group) {
  apps::Gpt model(
      {.vocabulary = 61, .context = 53, .width = 42, .heads = 2, .layers = 2, .dropout = 0.1});
  model.initialize();
  const Tensor x = randint(0, 61, {kRows, 53}), y = randint(0, 61, {kRows, 53});
  return train(model, x, y, group);
}

// What those models do not call.
uint64_t other_functions(const dist::ProcessGroup&) {
  const portable::KernelScope scope;
  Hash hash;
  const Tensor x = nn::init::trunc_normal_(zeros({5, 3, 203}), 0, 9, -12, 30), size = abs(x);
  nn::LSTM lstm(203, 21);
  const auto [sequence, state] = lstm(x);
  for (const Tensor& y : {x, exp(x), log(size), sin(x), cos(x * 1e5), tanh(x), gelu(x), sqrt(size),
                          pow(size, 0.3), pow(x, -3), log_softmax(x), sum(x), sequence}) {
    hash.add(y);
  }
  hash.add(linear(x[0].slice(0, 0, 1), x[1]));  // One row, as in generation.
  const Tensor images = randn({2, 70, 5, 5}).requires_grad_();
  const Tensor filters = randn({131, 70, 3, 3}).requires_grad_();
  const Tensor maps = conv2d(images, filters, {}, {.padding = 1});  // Winograd's wide form.
  sum(maps * maps).backward();
  for (const Tensor& y : {maps, images.grad(), filters.grad()}) hash.add(y);
  return hash.state;
}

struct Pinned {
  const char* name;
  uint64_t (*run)(const dist::ProcessGroup&);
  uint64_t hash;
};
constexpr Pinned kPinned[] = {{"mlp", classify<apps::Mlp>, 0x0029b5f0eab6f60f},
                              {"cnn", classify<apps::Cnn>, 0xc0bc19d41e215375},
                              {"gpt", predict_tokens, 0x266f59e3298bca6c},
                              {"functions", other_functions, 0xf6b7c1f8df322d41}};

}  // namespace

int main() {
  const dist::ProcessGroup group = dist::init_process_group({.device = "cpu"});
  bool all_match = true;
  for (const auto& [name, run, pinned] : kPinned) {
    manual_seed(1);
    const uint64_t hash = run(group);
    std::printf("%-9s %016llx %s\n", name, static_cast<unsigned long long>(hash),
                hash == pinned ? "as pinned" : "DIFFERS from the pinned hash");
    all_match = all_match && hash == pinned;
  }
  return all_match ? 0 : 1;
}
