// Inputs on which a careless formula loses its accuracy, on the device under test. The references
// are worked out in f64. Kinks are rows of the op table.
#include <cmath>

#include "lockstep/autograd/autograd.h"
#include "lockstep/kernels/detail/backend.h"
#include "lockstep/nn/dropout.h"
#include "lockstep/nn/functional.h"
#include "lockstep/tensor/random.h"
#include "tests/ops/device.h"
#include "tests/support/expect.h"

namespace lockstep::test {
namespace {

namespace F = nn::functional;

Tensor filled(const Shape& shape, double value) {
  return full(shape, value, DType::f32, test_device());
}

Tensor scattered(const Shape& shape, uint64_t seed) {
  Generator generator(seed);
  return randn(shape, generator).to(test_device());
}

// The output, and the gradient that a fixed seed gives the input.
std::array<Tensor, 2> both_ways(const std::function<Tensor(const Tensor&)>& function,
                                const Tensor& values) {
  const Tensor x = values.clone().requires_grad_(), y = function(x);
  y.backward(scattered(y.shape(), 9));
  return {y.detach(), x.grad()};
}

// For a function that a shift of its input must not change. The shift is exact.
void expect_unmoved_by(double shift, const Tensor& x,
                       const std::function<Tensor(const Tensor&)>& function) {
  const Tensor far = x + shift;
  const auto got = both_ways(function, far), want = both_ways(function, far - shift);
  EXPECT_TRUE(close(got[0], want[0], 2e-6)) << "output, shifted by " << shift;
  EXPECT_TRUE(close(got[1], want[1], 2e-6)) << "gradient, shifted by " << shift;
}

// Each test runs on the plainest CPU variant, and on the best.
class Numerics : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (GetParam() == std::string("best")) return;
    if (test_device() != Device::cpu) GTEST_SKIP() << "a GPU has no variants";
    kernels::use_cpu_variant(GetParam());
  }
  void TearDown() override { kernels::use_cpu_variant(best_); }

  const std::string best_ = cpu_variant();
};

INSTANTIATE_TEST_SUITE_P(Ops, Numerics, testing::Values("baseline", "best"),
                         [](const auto& info) { return std::string(info.param); });

TEST_P(Numerics, LogitsMayLieFarFromZero) {
  const Tensor labels = tensor<int64_t>({1, 3}).to(test_device());
  for (const double level : {1e8, -1e9, 3e38}) {
    const Tensor x = filled({2, 4}, level).requires_grad_(), loss = cross_entropy(x, labels);
    loss.backward();
    EXPECT_FLOAT_EQ(loss.item(), std::log(4.f));
    EXPECT_TRUE(close(x.grad() * 8, tensor({1, -3, 1, 1, 1, 1, 1, -3}, {2, 4}), 1e-6));
    EXPECT_TRUE(close(softmax(x), full({2, 4}, 0.25), 1e-7));
    EXPECT_TRUE(close(log_softmax(x), full({2, 4}, -std::log(4)), 1e-7));
  }
  for (const double shift : {1e4, 1e8, -1e9}) {
    const Tensor x = scattered({2, 19}, 1);
    expect_unmoved_by(shift, x, [](const Tensor& z) { return softmax(z); });
    expect_unmoved_by(shift, x, [](const Tensor& z) { return log_softmax(z); });
    expect_unmoved_by(shift, x, [&](const Tensor& z) { return cross_entropy(z, labels); });
    expect_unmoved_by(shift, x, [&](const Tensor& z) {
      return cross_entropy(z, labels, {.label_smoothing = 0.1});
    });
  }
}

// Beside -1e9 the scores are rounded away, so the row sees all keys alike.
TEST_P(Numerics, AnAttentionRowMayBeMaskedWithALargeNumber) {
  const Tensor q = scattered({2, 2, 1, 4}, 1), k = scattered({2, 2, 5, 4}, 2);
  const auto got = both_ways(
      [&](const Tensor& v) {
        return scaled_dot_product_attention(q, k, v, {.mask = filled({5}, -1e9)});
      },
      k);
  const auto want = both_ways([](const Tensor& v) { return mean(v, 2, true); }, k);
  EXPECT_TRUE(close(got[0], want[0]));
  EXPECT_TRUE(close(got[1], want[1]));
}

TEST_P(Numerics, AConstantIsNormalizedToZero) {
  for (const double level : {0.1, 12345.678, -1e8, 1e30}) {
    const Tensor x = filled({2, 6, 171}, level);
    for (const Tensor& y : {layer_norm(x), add_layer_norm(x, x * 0.3, {}, {})[1], group_norm(x, 2),
                            x.var(), x.std({0, 2})}) {
      EXPECT_EQ(max(abs(y)).item(), 0) << level;
    }
  }
}

TEST_P(Numerics, ALargeMeanCostsANormalizationNoAccuracy) {
  const Tensor x = scattered({3, 4, 67}, 1), scales = scattered({67}, 2);
  for (const double shift : {1e3, -1e6}) {
    expect_unmoved_by(shift, x, [&](const Tensor& z) { return layer_norm(z, scales); });
    expect_unmoved_by(shift, x, [](const Tensor& z) { return add_layer_norm(z, z, {}, {})[1]; });
    expect_unmoved_by(shift, x, [](const Tensor& z) { return group_norm(z, 2); });
    expect_unmoved_by(shift, x, [](const Tensor& z) { return z.std(1); });
    const auto weight_gradient = [&](const Tensor& z) {
      return both_ways([&](const Tensor& weight) { return layer_norm(z, weight); }, scales)[1];
    };
    EXPECT_TRUE(close(weight_gradient(x + shift), weight_gradient(x + shift - shift), 2e-6));
  }
}

// Equal terms are the worst case, since their roundings all lean one way.
TEST_P(Numerics, LongSumsStayAccurateAlongAnyDimension) {
  constexpr int64_t kCount = 1 << 21;
  const auto expect_total = [](const Tensor& sums, int64_t count, const char* what) {
    const double total = double{0.1f} * static_cast<double>(count);
    EXPECT_TRUE(close(sums, full(sums.shape(), total), 2e-6)) << what;
  };
  const Tensor tenths = filled({kCount, 2}, 0.1);
  expect_total(sum(tenths), 2 * kCount, "all");
  expect_total(sum(tenths, 0), kCount, "columns");
  expect_total(sum(tenths.reshape({2, kCount}), 1), kCount, "rows");
  expect_total(sum(tenths.reshape({-1, 1 << 10, 2}), {0, 1}), kCount, "two dimensions");
  expect_total(sum(filled({600, 1100}, 0.1), 0), 600, "many columns");

  const Tensor bias = filled({2}, 0).requires_grad_();
  const auto expect_bias_gradient = [&](const Tensor& y, const char* what) {
    y.backward(filled(y.shape(), 0.1));
    expect_total(bias.grad(), y.numel() / 2, what);
    bias.zero_grad();
  };
  expect_bias_gradient(tenths + bias, "broadcast");
  // The emulator is slow on many short rows.
  const int64_t rows = test_device() == Device::cpu ? kCount : 1 << 12;
  expect_bias_gradient(linear(filled({rows, 1}, 1), filled({2, 1}, 1), bias), "linear");
  expect_bias_gradient(layer_norm(filled({rows, 2}, 1), {}, bias), "layer_norm");
  expect_bias_gradient(conv2d(filled({rows / 16, 1, 4, 4}, 1), filled({2, 1, 1, 1}, 1), bias),
                       "images");
  expect_bias_gradient(conv2d(filled({1, 1, rows / 16, 16}, 1), filled({2, 1, 1, 1}, 1), bias),
                       "pixels");
}

TEST_P(Numerics, LongRowsAreNormalizedAccurately) {
  constexpr int64_t kPairs = 1 << 19;
  const Tensor x = tensor({0, 0.3f}).to(test_device()).expand({kPairs, 2}).reshape({1, -1});
  EXPECT_TRUE(close(layer_norm(x, {}, {}, 0).slice(1, 0, 2), tensor({-1, 1}, {1, 2}), 2e-6));
  EXPECT_NEAR(softmax(x)[0][0].item() * (1 + std::exp(0.3)) * kPairs, 1, 1e-6);
}

TEST_P(Numerics, NoOpHidesANaN) {
  const Tensor x = tensor({1, NAN, 2, 3}, {1, 1, 2, 2}).to(test_device());
  const Tensor labels = zeros({1, 1, 2}, DType::i64, x.device());
  for (const Tensor& y : {relu(x),
                          maximum(x, 9),
                          minimum(0, x),
                          clamp(x, 0, 1),
                          max(x),
                          min(x),
                          tanh(x),
                          exp(x),
                          sin(x),
                          cos(x),
                          pow(x, 1.5),
                          sigmoid(x),
                          gelu(x),
                          gelu_tanh(x),
                          softmax(x),
                          log_softmax(x),
                          layer_norm(x),
                          cross_entropy(x, labels),
                          max_pool2d(x, 2),
                          nn::Dropout(1)(x),
                          linear(x, x[0][0], {}, Activation::relu),
                          conv2d(x, x, {}, {}, Activation::relu),
                          x.flatten().topk(1).values,
                          F::silu(x),
                          binary_cross_entropy(x / 4, zeros_like(x)),
                          scaled_dot_product_attention(x, x, ones_like(x))}) {
    EXPECT_TRUE(std::isnan(sum(y).item())) << y;
  }
  EXPECT_EQ(argmax(x.flatten(), 0).item<int64_t>(), 1);
}

// Winograd's method for many channels, against nine convolutions of one tap each. The sizes leave
// a part of a block, and need two runs of images.
TEST_P(Numerics, WideFiltersAreTheSumOfTheirTaps) {
  if (test_device() != Device::cpu) GTEST_SKIP() << "only the CPU has that method";
  const int threads = num_threads();
  for (const auto& [batch, padding] :
       {std::pair<int64_t, int64_t>{25, 1}, {2, 0}, {1, 2}, {0, 1}}) {
    const auto results = [&, batch = batch, padding = padding](bool by_taps) {
      const Tensor x = scattered({batch, 70, 7, 9}, 1).requires_grad_();
      const Tensor weight = (scattered({131, 70, 3, 3}, 2) / 25).requires_grad_();
      const Tensor bias = scattered({131}, 3),
                   padded = F::pad(x, {padding, padding, padding, padding});
      Tensor y =
          by_taps ? bias.reshape({131, 1, 1}) : conv2d(x, weight, bias, {.padding = padding});
      for (int64_t tap = 0; by_taps && tap < 9; ++tap) {
        const int64_t i = tap / 3, j = tap % 3;
        y = y + conv2d(padded.slice(2, i, i + 5 + 2 * padding).slice(3, j, j + 7 + 2 * padding),
                       weight.slice(2, i, i + 1).slice(3, j, j + 1));
      }
      // Gradients that are there already must be added to.
      (sum(y * scattered(y.shape(), 4)) / 10 + sum(x) + sum(weight)).backward();
      return std::array{y.detach(), x.grad(), weight.grad()};
    };
    set_num_threads(1);
    const auto got = results(false), want = results(true);
    set_num_threads(3);
    const auto threaded = results(false);
    for (size_t i = 0; i < got.size(); ++i) {
      EXPECT_TRUE(close(got[i], want[i], 5e-5)) << "result " << i << " of " << batch << " images";
      EXPECT_TRUE(same_bits(threaded[i], got[i]));
    }
  }
  set_num_threads(threads);
}

TEST_P(Numerics, OneRowOfALinearLayerIsAsAmongOthers) {
  const Tensor x = scattered({2, 1100}, 1), weight = scattered({45, 1100}, 2) / 33,
               bias = scattered({45}, 3);
  for (const Activation fused : {Activation::none, Activation::relu, Activation::gelu_tanh}) {
    EXPECT_TRUE(close(linear(x.slice(0, 1, 2), weight, bias, fused),
                      linear(x, weight, bias, fused).slice(0, 1, 2), 1e-5));
  }
}

void expect_wild_pixels_to_stay_near(int64_t channels) {
  const Tensor weight = scattered({channels, channels, 3, 3}, 1) / (3 * std::sqrt(channels));
  const Tensor calm = scattered({2, channels, 9, 10}, 2);
  const auto convolve = [&](const Tensor& x) { return conv2d(x, weight, {}, {.padding = 1}); };
  const auto carry_back = [&](const Tensor& dy) {
    const Tensor x = calm.clone().requires_grad_();
    convolve(x).backward(dy);
    return x.grad();
  };
  const Tensor is_near = zeros(calm.shape(), DType::u8, calm.device());
  is_near[1].slice(1, 4, 7).slice(2, 1, 4).fill_(1);
  for (const double value : {double{NAN}, double{INFINITY}, 1e30, -1e6, 1e4}) {
    const Tensor wild = calm.clone();
    wild[1][3][5][2].fill_(value);
    for (const auto& function :
         std::array<std::function<Tensor(Tensor)>, 2>{convolve, carry_back}) {
      const Tensor got = function(wild), want = function(calm);
      EXPECT_TRUE(close(where(is_near, want, got), want, 2e-5)) << value;
      EXPECT_TRUE(same_bits(got[0], want[0])) << value;
      EXPECT_FALSE(std::abs(got[1][0][5][2].item()) < 10) << value;
    }
  }
}

// The shapes are those for which the CPU takes each form of Winograd's method.
TEST_P(Numerics, AWildPixelReachesOnlyTheWindowsThatHoldIt) {
  expect_wild_pixels_to_stay_near(16);
  if (test_device() == Device::cpu) expect_wild_pixels_to_stay_near(96);
}

}  // namespace
}  // namespace lockstep::test
