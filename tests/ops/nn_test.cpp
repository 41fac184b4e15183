// The parts of nn/ that have kernels of their own, on the device under test.
#include <cmath>

#include "lockstep/autograd/autograd.h"
#include "lockstep/nn/custom_optim.h"
#include "lockstep/nn/dropout.h"
#include "lockstep/nn/layers.h"
#include "lockstep/nn/optim.h"
#include "lockstep/nn/plateau.h"
#include "lockstep/tensor/random.h"
#include "lockstep/tensor/safetensors.h"
#include "tests/ops/device.h"
#include "tests/support/expect.h"
#include "tests/support/files.h"

namespace lockstep::test {
namespace {

Tensor from_pytorch(const char* name) {
  return load_safetensors(fixture("nn.safetensors")).tensors[name].to(test_device());
}

Tensor ones_on_device(const Shape& shape) { return ones(shape, DType::f32, test_device()); }

// Mirrors descend in make_nn.py. Halfway, a new optimizer takes over from the saved state.
template <class Optimizer, class Options>
Tensor descend(Options options) {
  const Tensor start = from_pytorch("start");
  const Tensor a = start[0].clone().requires_grad_(), b = start[1].clone().requires_grad_();
  const nn::Schedule schedule = nn::cosine_schedule(8);
  NamedTensors saved;
  for (int first : {0, 3}) {
    Optimizer optimizer({a}, options);
    Options slower = options;
    slower.lr = 0.03;
    optimizer.add_param_group({b}, slower);
    if (first > 0) optimizer.load_state_dict(saved);
    for (int step = first; step < first + 3; ++step) {
      optimizer.zero_grad();
      sum(step % 2 == 1 ? tanh(a * a * b) : a * a).backward();
      nn::clip_grad_norm_({a, b}, 5);
      optimizer.set_lr_factor(schedule(step));
      optimizer.step();
    }
    saved = optimizer.state_dict();
  }
  return stack({a, b});
}

TEST(Optimizers, FollowPyTorch) {
  using nn::SGDOptions;
  EXPECT_TRUE(close(descend<nn::SGD>(SGDOptions{.lr = 0.1}), from_pytorch("sgd")));
  EXPECT_TRUE(close(descend<nn::SGD>(SGDOptions{
                        .lr = 0.1, .momentum = 0.9, .dampening = 0.2, .weight_decay = 0.1}),
                    from_pytorch("momentum")));
  EXPECT_TRUE(close(descend<nn::SGD>(SGDOptions{.lr = 0.1, .momentum = 0.9, .nesterov = true}),
                    from_pytorch("nesterov")));
  EXPECT_TRUE(close(descend<nn::Adam>(nn::AdamOptions{.lr = 0.1, .weight_decay = 0.1}),
                    from_pytorch("adam")));
  EXPECT_TRUE(close(descend<nn::AdamW>(nn::AdamWOptions{.lr = 0.1, .betas = {0.8, 0.9}}),
                    from_pytorch("adamw")));
  using nn::RMSpropOptions;
  EXPECT_TRUE(close(descend<nn::RMSprop>(RMSpropOptions{.lr = 0.1}), from_pytorch("rmsprop")));
  const RMSpropOptions centered{
      .lr = 0.1, .alpha = 0.8, .weight_decay = 0.1, .momentum = 0.5, .centered = true};
  EXPECT_TRUE(close(descend<nn::RMSprop>(centered), from_pytorch("rmsprop_centered")));
}

// Mirrors plateau_rates in make_nn.py. For each metric, a new optimizer takes over.
Tensor plateau_rates(const Tensor& metrics, const nn::PlateauOptions& options) {
  const Tensor a = ones_on_device({}).requires_grad_(), b = ones_on_device({}).requires_grad_();
  NamedTensors saved;
  std::vector<float> rates;
  for (const float metric : metrics.to_vector()) {
    nn::SGD optimizer({a}, {.lr = 1});
    optimizer.add_param_group({b}, {.lr = 0.1});
    nn::ReduceLROnPlateau plateau(optimizer, options);
    if (!saved.empty()) optimizer.load_state_dict(saved);
    plateau.step(metric);
    for (const size_t group : {0, 1}) rates.push_back(static_cast<float>(optimizer.lr(group)));
    saved = optimizer.state_dict();
  }
  return tensor(rates, {metrics.numel(), 2});
}

TEST(Optimizers, LowerTheRateOnAPlateauAsPyTorchDoes) {
  const Tensor metrics = from_pytorch("metrics");
  const nn::PlateauOptions falling{
      .factor = 0.5, .patience = 1, .threshold = 0.05, .cooldown = 2, .min_lr = 0.02};
  EXPECT_TRUE(same_bits(plateau_rates(metrics, falling), from_pytorch("plateau")));
  const nn::PlateauOptions rising{
      .maximize = true, .factor = 0.5, .patience = 2, .threshold = 0.1, .relative = false};
  EXPECT_TRUE(same_bits(plateau_rates(-metrics, rising), from_pytorch("plateau_max")));
}

TEST(Optimizers, ScaleGradientsAndSkipWhenTheScaleIsNotFinite) {
  const Tensor weight = ones_on_device({70001}).requires_grad_();
  nn::SGD optimizer({weight}, {.lr = 1, .momentum = 0.5});
  sum(weight).backward();
  optimizer.step(ones_on_device({}) * NAN);
  EXPECT_TRUE(same_bits(weight, ones({70001})));
  EXPECT_EQ(optimizer.state_dict()["steps"].item<int64_t>(), 0);
  optimizer.step(ones_on_device({}) * 0.25);
  EXPECT_TRUE(same_bits(weight, full({70001}, 0.75)));
}

// One step with this gradient, and then `idle` steps with a gradient of zero.
void step_and_idle(nn::Optimizer& optimizer, double gradient, int idle) {
  for (int step = 0; step <= idle; ++step) {
    optimizer.zero_grad();
    sum(optimizer.parameters()[0] * (step == 0 ? gradient : 0)).backward();
    optimizer.step();
  }
}

TEST(Optimizers, LetIdleMomentsReachZeroAndNotStickInTheDenormals) {
  const Tensor weight = ones_on_device({19}).requires_grad_();
  nn::SGD sgd({weight}, {.momentum = 0.9});
  step_and_idle(sgd, 1e-36, 60);
  EXPECT_TRUE(same_bits(sgd.state_dict()["0.momentum"], zeros({19})));
  nn::Adam adam({weight}, {.betas = {0.44, 0.9}});
  step_and_idle(adam, 1e-18, 60);
  EXPECT_TRUE(same_bits(adam.state_dict()["0.exp_avg"], zeros({19})));
  EXPECT_TRUE(same_bits(adam.state_dict()["0.exp_avg_sq"], zeros({19})));
  step_and_idle(sgd, NAN, 0);
  EXPECT_TRUE(std::isnan(sgd.state_dict()["0.momentum"][18].item()));
}

TEST(Optimizers, AdamWithoutEpsStillDividesByADenormalMoment) {
  const Tensor weight = ones_on_device({19}).requires_grad_();
  nn::Adam adam({weight}, {.eps = 0});
  step_and_idle(adam, 1e-18, 0);
  EXPECT_TRUE(close(weight.detach(), ones_on_device({19}) * 0.999));
}

TEST(Optimizers, KeepNoStateForFrozenParametersAndFollowAMovedModel) {
  nn::Linear layer(3, 2);
  nn::AdamW optimizer(layer.parameters());
  layer.bias.requires_grad_(false);
  layer.to(test_device());
  const Tensor weight = layer.weight.detach().clone(), bias = layer.bias.clone();
  sum(layer(ones_on_device({1, 3}))).backward();
  optimizer.step();
  EXPECT_TRUE(close(layer.weight, weight * (1 - 1e-5) - 1e-3));
  EXPECT_TRUE(same_bits(layer.bias, bias));
  EXPECT_FALSE(optimizer.state_dict().contains("1.exp_avg"));
}

TEST(MultiheadAttention, LoadsPyTorchsWeightsAndGivesItsResults) {
  nn::MultiheadAttention attention(8, 2);
  attention.load_state_dict(load_safetensors(fixture("nn.safetensors")).tensors, false);
  attention.to(test_device());
  const Tensor x = from_pytorch("x"), memory = from_pytorch("memory");
  EXPECT_TRUE(close(attention(x, {.causal = true}), from_pytorch("causal")));
  EXPECT_TRUE(close(attention(x, memory, memory), from_pytorch("cross")));
}

TEST(Dropout, DropsItsShareAndUsesOneMaskBothWays) {
  nn::Dropout dropout(0.25);
  const Tensor x = ones_on_device({40, 251}).requires_grad_();
  const Tensor y = dropout(x);
  EXPECT_NEAR(mean(eq(y, 0).to(DType::f32)).item(), 0.25, 0.02);
  EXPECT_FLOAT_EQ(max(y).item(), 1 / 0.75f);
  sum(y).backward();
  EXPECT_TRUE(same_bits(x.grad(), y));
  EXPECT_FALSE(same_bits(dropout(x), y));
  EXPECT_TRUE(same_bits(nn::Dropout(1)(x), zeros_like(x)));
  dropout.eval();
  EXPECT_TRUE(dropout(x).is_same(x));
}

TEST(Dropout, MasksDependOnStepRowPathAndCallButNotOnTheShareOrDevice) {
  nn::Module model;
  auto& first = model.add<nn::Dropout>("first");
  auto& second = model.add<nn::Dropout>("second");
  const auto masks = [&](int64_t step, int64_t first_row, int64_t rows, Device device) {
    const nn::RandomScope scope(7, step, first_row, rows);
    const Tensor x = ones({rows, 67}, DType::f32, device);
    return stack({first(x), first(x), second(x)}, 1);
  };
  const Tensor whole = masks(1, 0, 5, Device::cpu);
  EXPECT_TRUE(
      same_bits(cat({masks(1, 0, 2, test_device()), masks(1, 2, 3, test_device())}), whole));
  EXPECT_FALSE(same_bits(masks(2, 0, 5, Device::cpu), whole));
  EXPECT_FALSE(same_bits(whole[0][0], whole[1][0]));
  EXPECT_FALSE(same_bits(whole[0][0], whole[0][1]));
  EXPECT_FALSE(same_bits(whole[0][0], whole[0][2]));
}

TEST(Indices, OutOfRangeAreReportedWithTheirValue) {
  const Tensor rows = ones_on_device({2, 3});
  const auto indices = [](int64_t bad) { return tensor<int64_t>({1, bad}).to(test_device()); };
  EXPECT_TRUE(throws([&] { cross_entropy(rows, indices(3)).item(); }, {"label 3", "3 classes"}));
  EXPECT_TRUE(throws([&] { index_rows(rows, indices(-1)).to_vector(); }, {"index -1", "2 rows"}));
  EXPECT_FLOAT_EQ(cross_entropy(rows, indices(2)).item(), std::log(3.f));
}

}  // namespace
}  // namespace lockstep::test
