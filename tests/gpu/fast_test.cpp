// The fast kernels where they could go wrong: odd lengths, extreme values, many rows, and weights
// that change behind their bf16 copies. Their everyday cases are rows of the op table.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "lockstep/autograd/autograd.h"
#include "lockstep/autograd/fast_kernels.h"
#include "lockstep/autograd/ops.h"
#include "lockstep/kernels/gpu.h"
#include "lockstep/nn/dropout.h"
#include "lockstep/nn/layers.h"
#include "lockstep/nn/optim.h"
#include "lockstep/tensor/memory.h"
#include "lockstep/tensor/random.h"
#include "tests/support/expect.h"

namespace lockstep::test {
namespace {

// Random, and exact in bf16.
Tensor halves(const Shape& shape, double scale = 1) {
  return (randn(shape) * scale).to(DType::bf16).to(DType::f32);
}

Tensor gpu_leaf(const Tensor& values) { return values.to(Device::cuda).requires_grad_(); }

// Rounding errors go with the size of a tensor's values as a whole.
testing::AssertionResult near_in_bf16(const Tensor& got, const Tensor& want, double share = 0.012) {
  const double largest = std::max(max(abs(want)).item<double>(), 1e-3);
  return close((got.detach().to(DType::f32).to(Device::cpu) - want) / largest, zeros_like(want),
               share);
}

class FastKernels : public testing::Test {
 protected:
  void SetUp() override {
    synchronize(Device::cuda);
    if (card().capability < 80) GTEST_SKIP() << "this card has no bf16";
  }

  static const gpu::Card& card() { return gpu::survey().cards[gpu::selected().value_or(0)]; }

  // The output is bf16, and it and the gradients are near those of f32 on the CPU.
  static void expect_like_f32(const std::function<Tensor(const std::vector<Tensor>&)>& function,
                              const std::vector<Tensor>& values) {
    std::vector<Tensor> fast, plain;
    for (const Tensor& value : values) {
      fast.push_back(gpu_leaf(value));
      plain.push_back(value.clone().requires_grad_());
    }
    const Tensor got = function(fast);
    const Autocast singles(DType::f32);
    const Tensor want = function(plain), seed = halves(want.shape());
    ASSERT_EQ(got.dtype(), DType::bf16);
    got.backward(seed.to(Device::cuda));
    want.backward(seed);
    EXPECT_TRUE(near_in_bf16(got, want.detach()));
    for (size_t i = 0; i < values.size(); ++i)
      EXPECT_TRUE(near_in_bf16(fast[i].grad(), plain[i].grad())) << "gradient " << i;
  }

  const Autocast bf16_{DType::bf16, DType::bf16};
};

TEST_F(FastKernels, AgreeWithThePlainOnes) {
  for (const gpu::KernelCheck& check : gpu::check_fast_kernels())
    EXPECT_FALSE(check.is_wrong) << check.kernel << ": " << check.problem;
}

// The output, dq, dk and dv in float64, for one batch item.
std::vector<Tensor> exact_attention(const std::vector<Tensor>& qkv, const Tensor& seed,
                                    bool causal) {
  const int64_t heads = qkv[0].size(1), queries = qkv[0].size(2), depth = qkv[0].size(3);
  const int64_t group = heads / qkv[1].size(1), keys = qkv[1].size(2);
  const float *q = qkv[0].data<float>(), *k = qkv[1].data<float>(), *v = qkv[2].data<float>();
  const float* dout = seed.data<float>();
  const double scale = 1 / std::sqrt(static_cast<double>(depth));
  std::vector<double> out(qkv[0].numel()), dq(out), dk(qkv[1].numel()), dv(dk);
  const auto dot = [depth](const float* a, const float* b) {
    double total = 0;
    for (int64_t d = 0; d < depth; ++d) total += double{a[d]} * b[d];
    return total;
  };
  for (int64_t row = 0; row < heads * queries; ++row) {
    const int64_t at = row * depth, first = row / queries / group * keys * depth;
    std::vector<double> weights(causal ? std::min(row % queries + 1, keys) : keys), slopes(weights);
    double total = 0, expected = 0;
    for (int64_t j = 0; j < std::ssize(weights); ++j) {
      total += weights[j] = std::exp(scale * dot(q + at, k + first + j * depth));
      expected += weights[j] * (slopes[j] = dot(dout + at, v + first + j * depth));
    }
    for (int64_t j = 0; j < std::ssize(weights); ++j) {
      const double weight = weights[j] / total,
                   dscore = scale * weight * (slopes[j] - expected / total);
      for (int64_t d = 0, key = first + j * depth; d < depth; ++d, ++key) {
        out[at + d] += weight * v[key];
        dq[at + d] += dscore * k[key];
        dk[key] += dscore * q[at + d];
        dv[key] += weight * dout[at + d];
      }
    }
  }
  const auto shaped = [](const std::vector<double>& values, const Tensor& model) {
    return tensor(std::vector<float>(values.begin(), values.end()), model.shape());
  };
  return {shaped(out, qkv[0]), shaped(dq, qkv[0]), shaped(dk, qkv[1]), shaped(dv, qkv[1])};
}

void expect_exact_attention(const std::vector<Tensor>& qkv, bool causal, double share) {
  const std::vector<Tensor> x{gpu_leaf(qkv[0]), gpu_leaf(qkv[1]), gpu_leaf(qkv[2])};
  const Tensor seed = halves(qkv[0].shape());
  const Tensor out = scaled_dot_product_attention(x[0], x[1], x[2], {.causal = causal});
  ASSERT_EQ(out.dtype(), DType::bf16);
  out.backward(seed.to(Device::cuda));
  const std::vector<Tensor> want = exact_attention(qkv, seed, causal);
  EXPECT_TRUE(near_in_bf16(out, want[0]));
  for (size_t i = 0; i < 3; ++i)
    EXPECT_TRUE(near_in_bf16(x[i].grad(), want[i + 1], share)) << "gradient " << i;
}

TEST_F(FastKernels, AttentionIsNearFloat64AtTheEdgesOfTiles) {
  for (const int64_t length : {1, 63, 64, 65, 192}) {
    for (const int64_t depth : {24, 128}) {
      for (const bool causal : {false, true}) {
        SCOPED_TRACE(testing::Message() << length << " by " << depth << ", causal " << causal);
        const int64_t kv_heads = length == 65 ? 2 : 1;
        const Shape keys{1, kv_heads, length, depth};
        expect_exact_attention(
            {halves({1, 2 * kv_heads, length, depth}), halves(keys), halves(keys)}, causal, 0.012);
      }
    }
  }
}

TEST_F(FastKernels, AttentionTakesMoreKeysThanQueriesOrFewer) {
  for (const auto& [queries, keys] : {std::pair(5, 140), std::pair(140, 5)}) {
    const Shape shape{1, 1, keys, 64};
    expect_exact_attention({halves({1, 3, queries, 64}), halves(shape), halves(shape)}, true,
                           0.012);
  }
}

// exp(-120) is zero in f32, and exp(120) infinite, as it would be for keys past the end.
TEST_F(FastKernels, AttentionSurvivesScoresNearMinus120) {
  for (const int64_t length : {1, 63, 65, 192}) {
    const Shape keys{1, 1, length, 16};
    const std::vector<Tensor> qkv{halves({1, 2, length, 16}), halves(keys), halves(keys)};
    qkv[0].select(3, 0).fill_(60);
    qkv[1].select(3, 0).fill_(-8);
    // The large column magnifies the rounding of dscores, whose sum over the keys should be zero.
    expect_exact_attention(qkv, length % 2 == 1, 0.03);
  }
}

TEST_F(FastKernels, AttentionLeavesMasksAndOddDepthsToThePlainKernel) {
  const auto attend = [](int64_t depth, const AttentionOptions& options) {
    const Tensor x = halves({1, 1, 3, depth}).to(Device::cuda).to(DType::bf16);
    return scaled_dot_product_attention(x, x, x, options).dtype();
  };
  EXPECT_EQ(attend(8, {}), DType::bf16);
  EXPECT_EQ(attend(8, {.mask = ones({3, 3}, DType::u8, Device::cuda)}), DType::f32);
  EXPECT_EQ(attend(8, {.scale = -1}), DType::f32);
  EXPECT_EQ(attend(12, {}), DType::f32);
  EXPECT_EQ(attend(136, {}), DType::f32);
}

TEST_F(FastKernels, ThirtyBackwardPassesGiveTheSameBytes) {
  nn::LayerNorm norm(16);
  nn::Linear to_qkv(16, 48), up(16, 43);
  for (nn::Module* module : std::initializer_list<nn::Module*>{&norm, &to_qkv, &up})
    module->to(Device::cuda);
  const Tensor x = gpu_leaf(randn({1, 70, 16})), labels = randint(0, 43, {1, 70}).to(Device::cuda);
  const Tensor leaves[] = {x,           norm.weight, norm.bias, to_qkv.weight,
                           to_qkv.bias, up.weight,   up.bias};
  Tensor first;
  for (int pass = 0; pass < 30; ++pass) {
    const Tensor mixed = self_attention(to_qkv(norm(x)), 2, {.causal = true});
    cross_entropy(up(norm(mixed, x)[1], Activation::gelu_tanh), labels).backward();
    std::vector<Tensor> gradients;
    for (const Tensor& leaf : leaves) gradients.push_back(leaf.grad().flatten());
    const Tensor all = cat(gradients);
    for (const Tensor& leaf : leaves) leaf.zero_grad();
    if (pass == 0) first = all;
    ASSERT_TRUE(same_bits(all, first)) << "pass " << pass;
  }
}

// In bf16, 1000 has steps of 4, and a sum stops growing at 256 terms.
TEST_F(FastKernels, NormStatisticsAreF32) {
  const auto normalize = [](const std::vector<Tensor>& x) { return layer_norm(x[0]); };
  expect_like_f32(normalize, {randn({3, 4096}) + 1000});
  expect_like_f32(
      [](const std::vector<Tensor>& x) {
        return add_layer_norm(x[0].to(DType::bf16), x[1], {}, {})[1];
      },
      {halves({5, 768}), randn({5, 768}) + 1000});
  const Tensor constant = full({2, 768}, 12345.678, DType::f32, Device::cuda);
  EXPECT_TRUE(same_bits(layer_norm(constant).to(DType::f32), zeros({2, 768})));
}

TEST_F(FastKernels, GradientsOfBiasesAndNormsAreSummedInPieces) {
  expect_like_f32([](const std::vector<Tensor>& x) { return layer_norm(x[0], x[1], x[2]); },
                  {randn({2'101, 8}), randn({8}), randn({8})});
  expect_like_f32(
      [](const std::vector<Tensor>& x) { return linear(x[0], x[1], x[2], Activation::gelu_tanh); },
      {halves({17'001, 8}), halves({8, 8}), halves({8})});
}

TEST_F(FastKernels, NoneHidesANan) {
  const Tensor x = ones({2, 1, 8}, DType::f32, Device::cuda),
               w = ones({24, 8}, DType::f32, Device::cuda);
  x[1][0][3].fill_(NAN);
  const Tensor labels = zeros({2, 1}, DType::i64, Device::cuda);
  for (const Tensor& y :
       {linear(x, w, {}, Activation::relu), linear(x, w, {}, Activation::gelu_tanh), layer_norm(x),
        self_attention(linear(x, w), 1),
        cross_entropy(x.to(DType::bf16), labels, {.reduction = Reduction::none})}) {
    EXPECT_TRUE(std::isfinite(sum(y[0]).item()));
    EXPECT_TRUE(std::isnan(sum(y[1]).item()));
  }
}

TEST_F(FastKernels, CrossEntropyIsRightFarFromZeroAndUnderMasks) {
  const Tensor x = gpu_leaf(tensor({1e8, 1e8, 1e8, 1e8, -INFINITY, 0, 0, -1e9}, {2, 4}));
  const Tensor losses = cross_entropy(x.to(DType::bf16), tensor<int64_t>({1, 1}).to(Device::cuda),
                                      {.reduction = Reduction::none});
  sum(losses).backward();
  EXPECT_TRUE(close(losses, tensor({std::log(4.f), std::log(2.f)})));
  EXPECT_TRUE(close(x.grad(), tensor({0.25, -0.75, 0.25, 0.25, 0, -0.5, 0.5, 0}, {2, 4})));
  cross_entropy(x.to(DType::bf16), tensor<int64_t>({1, 4}).to(Device::cuda));
  EXPECT_TRUE(throws([] { synchronize(Device::cuda); }, {"label 4"}));
}

TEST_F(FastKernels, LogitsBecomeTheirGradientUnlessSomeoneHoldsThem) {
  const Tensor x = gpu_leaf(halves({64, 8})), w = gpu_leaf(halves({4'001, 8}));
  const Tensor labels = randint(0, 4'001, {64}).to(Device::cuda);
  Tensor gradients[2];
  for (const bool holds : {true, false}) {
    Tensor logits = linear(x, w);
    EXPECT_EQ(logits.strides()[0], 4'032);
    const Tensor before = logits.detach().to(Device::cpu), loss = cross_entropy(logits, labels);
    size_t during = 0;
    logits.register_hook([&](const Tensor&) {
      during = memory_stats(Device::cuda).tensor_bytes;
      return Tensor();
    });
    const size_t size = logits.nbytes(), start = memory_stats(Device::cuda).tensor_bytes;
    if (!holds) logits = {};
    loss.backward();
    // The hook is given an f32 copy.
    EXPECT_EQ(during > start + 3 * size / 2, holds);
    if (holds) {
      EXPECT_TRUE(same_bits(logits.detach(), before));
    }
    gradients[holds] = x.grad().clone();
    x.zero_grad();
  }
  EXPECT_TRUE(same_bits(gradients[0], gradients[1]));
}

TEST_F(FastKernels, MoreThanTwoBillionLogitsAreRightInBoundedMemory) {
  constexpr int64_t kRows = 43'000, kClasses = 50'257, kLast = 8;
  if (card().memory_bytes < size_t{8} << 30) GTEST_SKIP() << "this needs a card with 8 GiB";
  const Tensor x = halves({kRows, 8}), w = halves({kClasses, 8}), y = randint(0, kClasses, {kRows});
  const auto last_gradients = [&](Device device, int64_t first) {
    const Tensor rows = x.slice(0, first).clone().to(device).requires_grad_();
    const Tensor loss = cross_entropy(linear(rows, w.to(device)), y.slice(0, first).to(device),
                                      {.reduction = Reduction::sum});
    loss.backward();
    return rows.grad().slice(0, -kLast);
  };
  EXPECT_TRUE(near_in_bf16(last_gradients(Device::cuda, 0),
                           last_gradients(Device::cpu, kRows - kLast), 0.05));
  EXPECT_LT(memory_stats(Device::cuda).peak_tensor_bytes, 1.5 * kRows * kClasses * 2);
  empty_cache(Device::cuda);
}

TEST_F(FastKernels, AWeightsCopyFollowsEveryKindOfWrite) {
  nn::Linear layer(8, 5);
  layer.to(Device::cuda);
  nn::AdamW optimizer(layer.parameters(), {.lr = 0.3});
  const Tensor x = randn({4, 8}).to(Device::cuda);
  const auto expect_current = [&](const char* after) {
    const Tensor anew = linear(x, layer.weight.detach(), layer.bias.detach());
    EXPECT_TRUE(same_bits(layer(x).detach(), anew)) << after;
  };
  const auto halve = [&] {
    const NoGrad no_grad;
    layer.weight[1].mul_(0.5);
  };
  sum(layer(x)).backward();
  optimizer.step();
  expect_current("a step");
  halve();
  expect_current("a write through a view");
  halve();
  optimizer.step(full({}, NAN, DType::f32, Device::cuda));
  expect_current("a write, and then a step that was dropped");
  for (int trip = 0; trip < 2; ++trip) {
    layer.to(Device::cpu);
    halve();
    layer.to(Device::cuda);
    expect_current("a trip to the CPU");
  }

  const Tensor loss = sum(layer(gpu_leaf(randn({4, 8}))));
  sum(layer(x)).backward();
  optimizer.step();
  EXPECT_TRUE(throws([&] { loss.backward(); }, {"written in place"}));
}

TEST_F(FastKernels, DropoutKeepsBf16AndItsMask) {
  nn::Dropout dropout(0.5);
  const Tensor x = halves({3, 37});
  const auto drop = [&](const Tensor& input) {
    const nn::RandomScope scope(1, 2, 0, 3);
    return dropout(input);
  };
  expect_like_f32(
      [&](const std::vector<Tensor>& values) { return drop(values[0].to(DType::bf16)); }, {x});
}

TEST_F(FastKernels, AutocastOfOperandsAloneStillGivesF32) {
  const Autocast operands(DType::bf16);
  const Tensor x = randn({1, 4, 24}).to(Device::cuda), w = randn({24, 24}).to(Device::cuda);
  for (const Tensor& y : {linear(x, w), layer_norm(x), self_attention(x, 1)})
    EXPECT_EQ(y.dtype(), DType::f32);
  EXPECT_TRUE(
      throws([] { const Autocast odd(DType::f32, DType::bf16); }, {"activations", "f32 operands"}));
}

}  // namespace
}  // namespace lockstep::test
