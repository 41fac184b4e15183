// What the op table cannot show of the layers, initializers and draws that are composed from ops.
#include <array>
#include <cmath>

#include "lockstep/nn/init.h"
#include "lockstep/nn/layers.h"
#include "lockstep/nn/recurrent.h"
#include "lockstep/tensor/random.h"
#include "lockstep/tensor/safetensors.h"
#include "tests/ops/device.h"
#include "tests/support/expect.h"
#include "tests/support/files.h"
#include "tests/support/notices.h"

namespace lockstep::test {
namespace {

Tensor on_device(const Tensor& x) { return x.to(test_device()); }

// Mirrors make_layers.py.
struct AllLayers : nn::Module {
  nn::LSTM& lstm = add<nn::LSTM>(
      "lstm", 4, 3,
      nn::RecurrentOptions{.num_layers = 2, .batch_first = true, .bidirectional = true});
  nn::GRU& gru = add<nn::GRU>(
      "gru", 4, 3, nn::RecurrentOptions{.num_layers = 2, .bias = false, .bidirectional = true});
  nn::Sequential& chain = add<nn::Sequential>("chain");
  nn::Sequential& images = add<nn::Sequential>("images");

  AllLayers() {
    chain.append<nn::Conv1d>(5, 4, 2, nn::Conv1dOptions{.padding = 1});
    chain.append<nn::ELU>();
    chain.append<nn::AdaptiveAvgPool1d>(3);
    chain.append<nn::RMSNorm>(3);
    images.append<nn::ConvTranspose2d>(2, 6, Size2d(3, 2),
                                       nn::ConvTranspose2dOptions{.stride = 2, .groups = 2});
    images.append<nn::SiLU>();
    images.append<nn::Upsample>(
        nn::InterpolateOptions{.scale_factor = {2}, .mode = nn::InterpolateMode::bilinear});
    images.append<nn::LeakyReLU>();
    images.append<nn::AdaptiveAvgPool2d>(Size2d(3, 2));
  }
};

TEST(Layers, LoadPyTorchsWeightsAndGiveItsResults) {
  NamedTensors weights, values;
  for (const auto& [name, value] : load_safetensors(fixture("layers.safetensors")).tensors)
    (name[0] == '=' ? values : weights).set(name, on_device(value));
  AllLayers model;
  model.load_state_dict(weights);
  model.to(test_device());
  const Tensor x = values["=x"];
  const auto [output, state] = model.lstm(x, {values["=h"], values["=c"]});
  EXPECT_TRUE(close(output, values["=lstm"]));
  EXPECT_TRUE(close(state.h, values["=lstm_h"]));
  EXPECT_TRUE(close(state.c, values["=lstm_c"]));
  EXPECT_TRUE(close(model.gru(x).output, values["=gru"]));
  EXPECT_TRUE(close(model.gru(x).h, values["=gru_h"]));
  EXPECT_TRUE(close(model.chain(x), values["=chain"]));
  EXPECT_TRUE(close(model.images(x.unsqueeze(0)), values["=images"]));
  EXPECT_TRUE(throws([&] { model.lstm(x[0]); }, {"[batch, time, 4]", "[5, 4]"}));
  EXPECT_TRUE(throws([&] { model.gru(x, values["=h"]); }, {"[4, 5, 3]", "[4, 2, 3]"}));
}

TEST(Layers, DropBetweenRecurrentOnesByRowEvenWithTimeFirst) {
  nn::LSTM lstm(3, 9, {.num_layers = 2, .dropout = 0.5});
  lstm.to(test_device());
  const Tensor x = on_device(randn({4, 6, 3}));
  const auto outputs = [&](int64_t first, int64_t rows) {
    const nn::RandomScope scope(0, 0, first, rows);
    return lstm(x.slice(1, first, first + rows)).output;
  };
  Notices notices;
  const Tensor whole = outputs(0, 6);
  EXPECT_TRUE(close(cat({outputs(0, 4), outputs(4, 2), outputs(6, 0)}, 1), whole));
  EXPECT_EQ(notices.take(), "");
  lstm.eval();
  EXPECT_FALSE(close(outputs(0, 6), whole));
}

TEST(Layers, StayNearF32WithBf16Activations) {
  nn::LSTM lstm(16, 16, {.num_layers = 2});
  nn::GRU gru(16, 16);
  nn::RMSNorm norm(16);
  for (nn::Module* layer : std::array<nn::Module*, 3>{&lstm, &gru, &norm}) layer->to(test_device());
  const Tensor values = on_device(randn({4, 8, 16}));
  const auto gradient_in = [&](DType precision) {
    const Autocast autocast(precision, precision);
    const Tensor x = values.clone().requires_grad_();
    sum(nn::functional::elu(norm(lstm(x).output + gru(x).output))).backward();
    return x.grad();
  };
  EXPECT_TRUE(close(gradient_in(DType::bf16), gradient_in(DType::f32), 0.03));
}

TEST(Initializers, HavePyTorchsDistributions) {
  using namespace nn::init;
  manual_seed(0);
  const Tensor weight = on_device(empty({100, 50, 2, 2})).requires_grad_();
  const auto expect_spread = [](const Tensor& x, double std, bool is_uniform) {
    EXPECT_NEAR(mean(x).item() / std, 0, 0.03);
    EXPECT_NEAR(x.std().item() / std, 1, 0.02);
    EXPECT_EQ(max(abs(x)).item() < 1.733 * std, is_uniform);
  };
  expect_spread(uniform_(weight, 1, 3) - 2, 1 / std::sqrt(3), true);
  expect_spread(normal_(weight, 5, 2) - 5, 2, false);
  expect_spread(xavier_uniform_(weight, 2), 2 * std::sqrt(2. / 600), true);
  expect_spread(xavier_normal_(weight), std::sqrt(2. / 600), false);
  expect_spread(kaiming_uniform_(weight, {.a = std::sqrt(5)}), std::sqrt(1. / 600), true);
  expect_spread(kaiming_normal_(weight), std::sqrt(2. / 200), false);
  expect_spread(
      kaiming_normal_(weight, {.mode = FanMode::fan_out, .nonlinearity = Nonlinearity::tanh}),
      5. / 3 / 20, false);
  expect_spread(trunc_normal_(weight, 0, 1, -1, 1), 0.53956, false);
  EXPECT_LE(max(abs(weight)).item(), 1);
  // Far in a tail, the mean is about a + 1 / a.
  EXPECT_NEAR(mean(trunc_normal_(weight, 0, 1, -99, -20)).item(), -20.04975, 0.002);
  EXPECT_TRUE(same_bits(ones_(weight), ones(weight.shape())));
  EXPECT_TRUE(throws([] { xavier_normal_(zeros({3})); }, {"[out, in, ...]", "[3]"}));
}

TEST(Initializers, MakeRowsOrColumnsOrthogonal) {
  const Tensor identity = eq(arange(20), arange(20).unsqueeze(1)).to(DType::f32);
  for (const Shape& shape : {Shape{20, 20}, Shape{20, 7, 5}, Shape{33, 20}}) {
    const Tensor weight = nn::init::orthogonal_(on_device(empty(shape)), 2).flatten(1);
    const Tensor wide = shape[0] == 20 ? weight : weight.transpose(0, 1);
    EXPECT_TRUE(close(matmul(wide, wide.transpose(0, 1)), 4 * identity));
  }
}

// The share of the samples that each class has.
Tensor shares_of(const Tensor& samples, int64_t classes) {
  return mean(nn::functional::one_hot(samples.flatten(), classes).to(DType::f32), 0);
}

TEST(Multinomial, DrawsByWeightAndNeverAWeightOfZero) {
  manual_seed(0);
  const Tensor weights = on_device(tensor({0, 5, 0, 3, 2, 0, 0})), rows = weights.expand({2000, 7});
  for (const Tensor& samples : {weights.multinomial(2000, true), rows.multinomial(1)}) {
    EXPECT_TRUE(close(shares_of(samples, 7), weights / 10, 0.03));
    EXPECT_EQ(min(index_rows(weights, samples)).item(), 2);
  }
  const Tensor all = rows.multinomial(3);
  EXPECT_TRUE(same_bits(all.sort().values, tensor<int64_t>({1, 3, 4}).expand({2000, 3})));
  // Second come 5 after 3 or 2, and so on.
  EXPECT_TRUE(
      close(shares_of(all.select(1, 1), 7), tensor({0, 0.3393, 0, 0.375, 0.2857, 0, 0}), 0.03));
  EXPECT_EQ(rows.slice(0, 0, 0).multinomial(2, true).shape(), Shape({0, 2}));
  EXPECT_TRUE(same_bits(on_device(ones({1})).multinomial(2, true), zeros({2}, DType::i64)));
  EXPECT_TRUE(throws([] { tensor({1, -1}).multinomial(1); }, {"-1", "softmax"}));
  EXPECT_TRUE(throws([] { tensor({1, NAN}).multinomial(1); }, {"finite"}));
  EXPECT_TRUE(throws([] { tensor({1, 0}).multinomial(2); }, {"1 weights above zero"}));
}

TEST(Multinomial, DependsOnTheRowAndNotOnTheShare) {
  const auto draws = [](int64_t first, int64_t rows) {
    const nn::RandomScope scope(0, 0, first, rows);
    const Tensor weights = on_device(ones({rows, 50}));
    return cat({weights.multinomial(3), weights.multinomial(3, true),
                weights[0].multinomial(3).expand({rows, 3})},
               1);
  };
  EXPECT_TRUE(same_bits(cat({draws(0, 2), draws(2, 3)}), draws(0, 5)));
}

TEST(EverydayOps, SayWhatIsWrongWithTheirArguments) {
  namespace F = nn::functional;
  const Tensor x = on_device(ones({2, 3})), three = on_device(tensor<int64_t>({3}, {1, 1}));
  EXPECT_TRUE(throws([&] { x.gather(1, three).item(); }, {"index 3"}));
  EXPECT_TRUE(throws([&] { F::one_hot(three, 3).to_vector<int64_t>(); }, {"index 3"}));
  EXPECT_TRUE(throws([&] { x.gather(1, three.expand({3, 1})); }, {"[3, 1]", "[2, 3]"}));
  EXPECT_TRUE(throws([&] { x.topk(4); }, {"k is 4", "3 elements"}));
  EXPECT_TRUE(throws([&] { x.split({1, 1}, 1); }, {"add up to 2", "3 elements"}));
  EXPECT_TRUE(throws([&] { x.flip({1, -1}); }, {"twice"}));
  EXPECT_TRUE(throws([&] { x[0].tril(); }, {"rows, columns", "[3]"}));
  EXPECT_TRUE(throws([&] { F::pad(x, {1}); }, {"two for each dimension"}));
  EXPECT_TRUE(throws([&] { F::pad(x, {-2, -2}); }, {"crop", "3 elements"}));
  EXPECT_TRUE(throws([&] { F::pad(x, {3, 0}, {nn::PadMode::reflect}); }, {"too short"}));
  EXPECT_TRUE(throws([&] { F::interpolate(x.unsqueeze(0), {}); }, {"either sizes or factors"}));
  EXPECT_TRUE(throws([&] { F::interpolate(x.unsqueeze(0), {{}, {1e9}}); }, {"2^24"}));
  EXPECT_TRUE(
      throws([&] { cross_entropy(x[0], three[0][0] - 1, {.weight = x}); }, {"weight", "[3]"}));
}

}  // namespace
}  // namespace lockstep::test

// A program's own functions still win, where it uses both namespaces.
namespace a_program {
using lockstep::Tensor;
int pad(const Tensor&), normalize(const Tensor&), flip(const Tensor&, int),
    randn_like(const Tensor&);
using namespace lockstep;
using namespace lockstep::nn;
static_assert(std::is_same_v<decltype(pad(Tensor()) + normalize(Tensor()) + flip(Tensor(), 0) +
                                      randn_like(Tensor())),
                             int>);
}  // namespace a_program
