// The GPU against the CPU at sizes where its kernels change their method, and the GPU's runtime.
// The op table is linked in too.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdio>
#include <thread>

#include "lockstep/autograd/ops.h"
#include "lockstep/kernels/detail/gpu_runtime.h"
#include "lockstep/kernels/gpu.h"
#include "lockstep/tensor/detail/allocator.h"
#include "lockstep/tensor/memory.h"
#include "lockstep/tensor/random.h"
#include "tests/support/expect.h"

namespace lockstep::test {
namespace {

using Operands = std::vector<Tensor>;
using GpuFunction = std::function<Tensor(const Operands&)>;

// The output, and then each gradient after two passes, of which the second accumulates.
Operands results_on(Device device, const GpuFunction& function, const Operands& values) {
  Operands inputs;
  for (const Tensor& value : values) {
    inputs.push_back(value.clone().to(device).requires_grad_(value.dtype() == DType::f32));
  }
  Operands results(1);
  for (int pass = 0; pass < 2; ++pass) {
    results[0] = function(inputs);
    if (!results[0].requires_grad()) return results;
    Generator seeds(pass);
    results[0].backward(randn(results[0].shape(), seeds).to(device));
  }
  for (const Tensor& input : inputs) {
    if (input.requires_grad()) results.push_back(input.grad());
  }
  return results;
}

void expect_like_cpu(const GpuFunction& function, const Operands& values, double tolerance = 2e-4) {
  const Operands got = results_on(Device::cuda, function, values);
  const Operands want = results_on(Device::cpu, function, values);
  for (size_t i = 0; i < got.size(); ++i)
    EXPECT_TRUE(close(got[i], want[i], tolerance)) << "result " << i;
}

Tensor on_gpu(const Tensor& values) { return values.to(Device::cuda); }

TEST(GpuKernels, LongReductionsAreCutIntoPieces) {
  const Tensor wide = randn({2, 20'011}), tall = randn({2, 700, 37});
  for (const Tensor& values : {wide, tall}) {
    expect_like_cpu([](const Operands& x) { return sum(x[0], 1); }, {values});
    expect_like_cpu([](const Operands& x) { return min(x[0], 1); }, {values});
  }
  expect_like_cpu([](const Operands& x) { return sum(x[0], 1); }, {randint(-9, 9, wide.shape())},
                  0);
}

TEST(GpuKernels, ArgmaxTakesTheFirstMaximumOrNanAcrossPieces) {
  const Tensor values = zeros({3, 20'000});
  for (const int64_t column : {19'000, 7'001, 12'345}) {
    values[0][column].fill_(5);
    values[1][column].fill_(NAN);
  }
  values[1][3].fill_(INFINITY);
  values[2].fill_(-INFINITY);
  EXPECT_TRUE(same_bits(argmax(on_gpu(values), 1), tensor<int64_t>({7'001, 7'001, 0})));
}

TEST(GpuKernels, WideRowsTakeABlockEach) {
  const Tensor rows = randn({35, 1'203}), weight = randn({1'203});
  expect_like_cpu([](const Operands& x) { return log_softmax(x[0]); }, {rows});
  expect_like_cpu([](const Operands& x) { return cross_entropy(x[0], x[1]) * 100; },
                  {rows, randint(0, 1'203, {35})});
  expect_like_cpu([](const Operands& x) { return add_layer_norm(x[0], x[1], x[2], x[3])[1]; },
                  {rows, randn(rows.shape()), weight, weight});
}

TEST(GpuKernels, LayerNormSumsManyRowsInPieces) {
  expect_like_cpu([](const Operands& x) { return layer_norm(x[0], x[1], x[2]); },
                  {randn({300, 10}), randn({10}), randn({10})});
}

TEST(GpuKernels, SoftmaxPassesOnInfinitiesAndNanAsTheCpuDoes) {
  const Tensor rows = randn({4, 200});
  rows[0].slice(0, 0, 150).fill_(-INFINITY);
  rows[1].fill_(-INFINITY);
  rows[2][170].fill_(NAN);
  EXPECT_TRUE(close(softmax(on_gpu(rows)), softmax(rows)));
}

TEST(GpuKernels, EmbeddingGradientsAreAddedInTheOrderOfTheRows) {
  expect_like_cpu([](const Operands& x) { return index_rows(x[0], x[1]); },
                  {randn({7, 130}), randint(0, 6, {2'100})}, 0);
}

TEST(GpuKernels, AttentionSpansTilesInEveryDirection) {
  const Operands qkv{randn({1, 2, 130, 70}), randn({1, 2, 75, 70}), randn({1, 2, 75, 70})};
  const Tensor mask = gt(rand({130, 75}), 0.5);
  mask[3].zero_();
  mask[70].slice(0, 0, 64).zero_();
  for (const bool causal : {false, true}) {
    expect_like_cpu(
        [&](const Operands& x) {
          return scaled_dot_product_attention(x[0], x[1], x[2], {causal, mask.to(x[0].device())});
        },
        qkv);
  }
  expect_like_cpu([](const Operands& x) { return self_attention(x[0], 2, {.causal = true}); },
                  {randn({2, 129, 3 * 16})});
}

// On the emulator, whose workspace has 2 MiB: two images at a time, and then half an image.
TEST(GpuKernels, ConvolutionTakesWhatFitsTheWorkspace) {
  const auto convolve = [](const Operands& x) {
    return conv2d(x[0], x[1], x[2], {.padding = 3, .groups = 2}) * 0.01;
  };
  expect_like_cpu(convolve, {randn({5, 4, 31, 32}), randn({4, 2, 7, 7}), randn({4})});
  expect_like_cpu(convolve, {randn({2, 4, 60, 61}), randn({4, 2, 7, 7}), randn({4})});
}

TEST(GpuKernels, LargeProductsGoThroughCublasInEveryForm) {
  const Tensor a = randn({3, 33, 70}), b = randn({3, 70, 21});
  expect_like_cpu([](const Operands& x) { return matmul(x[0], x[1]); }, {a, b});
  expect_like_cpu(
      [](const Operands& x) { return matmul(x[1].transpose(1, 2), x[0].transpose(1, 2)); }, {a, b});
  const Operands layer{a, randn({21, 70}), randn({21})};
  expect_like_cpu([](const Operands& x) { return linear(x[0], x[1], x[2], Activation::gelu_tanh); },
                  layer);
  if (gpu::survey().cards[*gpu::selected()].capability < 80) return;
  const Autocast halves(DType::bf16);
  expect_like_cpu([](const Operands& x) { return linear(x[0], x[1], x[2]); }, layer);
}

TEST(GpuKernels, Tf32IsOptIn) {
  const Tensor a = randn({128, 128}), exact = matmul(a, a);
  EXPECT_TRUE(close(matmul(on_gpu(a), on_gpu(a)), exact, 1e-4));
  if (gpu::survey().cards[*gpu::selected()].capability < 80)
    GTEST_SKIP() << "this card has no TF32";
  gpu::allow_tf32(true);
  const Tensor rounded = matmul(on_gpu(a), on_gpu(a));
  gpu::allow_tf32(false);
  EXPECT_FALSE(close(rounded, exact, 1e-4));
  EXPECT_TRUE(close(rounded, exact, 5e-2));
}

TEST(GpuRuntime, UploadsMayOutrunTheDeviceByMoreThanTheRing) {
  const Tensor host = empty({700'001});
  Operands copies;
  for (int i = 0; i < 5; ++i) copies.push_back(on_gpu(host.fill_(i)));
  for (int i = 0; i < 5; ++i) EXPECT_TRUE(same_bits(copies[i], host.fill_(i)));
}

TEST(GpuRuntime, AnIndexOutOfRangeIsThrownOnceAtTheNextWait) {
  const Tensor rows = index_rows(on_gpu(randn({4, 3})), on_gpu(tensor<int64_t>({1, 9})));
  EXPECT_TRUE(throws([] { synchronize(Device::cuda); }, {"index 9", "4 rows"}));
  EXPECT_NO_THROW(synchronize(Device::cuda));
}

TEST(GpuRuntime, OutOfMemoryGivesTheSizesAndIsSurvived) {
  EXPECT_TRUE(throws([] { empty({int64_t{1} << 40}, DType::u8, Device::cuda); },
                     {"out of memory on cuda", "asked for 1048576.0 MiB", "in use", "MiB free"}));
  EXPECT_EQ(sum(ones({3}, DType::f32, Device::cuda)).item(), 3);
}

TEST(GpuRuntime, AProcessKeepsOneCard) {
  synchronize(Device::cuda);
  const int own = *gpu::selected();
  EXPECT_NO_THROW(gpu::select(own));
  EXPECT_TRUE(throws([&] { gpu::select(own + 1); }, {"cannot use GPU"}));
  EXPECT_EQ(gpu::devices_with_context(), std::vector{own});
}

TEST(GpuRuntime, ThreadsShareTheWorkspaceSafely) {
  const auto add_up = [](float value) {
    const Tensor values = full({30'000}, value, DType::f32, Device::cuda);
    for (int i = 0; i < 10; ++i) EXPECT_EQ(sum(values).item(), 30'000 * value);
  };
  const std::jthread other(add_up, 2.f);
  add_up(3);
}

// The result's memory comes from the cache, so nothing else makes the thread's context current.
TEST(GpuRuntime, ANewThreadsFirstCallMayBeToCublas) {
  const Tensor square = ones({80, 80}, DType::f32, Device::cuda);
  const auto multiply = [&] { EXPECT_EQ(matmul(square, square)[0][0].item(), 80); };
  multiply();
  const std::jthread other(multiply);
}

TEST(GpuGraph, ReplayFollowsItsInputAndSparesLaterTensors) {
  const Tensor input = zeros({100}, DType::f32, Device::cuda), output = zeros_like(input);
  std::unique_ptr<kernels::GpuGraph> graph;
  const detail::Reservation memory([&] {
    graph = kernels::gpu_runtime().capture(
        [&] { output.copy_(input * 2 + on_gpu(arange(100, DType::f32))); });
  });
  EXPECT_TRUE(same_bits(output, zeros({100})));
  empty_cache(Device::cuda);
  for (const double value : {1, 5}) {
    const Tensor bystander = full({100}, -1, DType::f32, Device::cuda);
    input.fill_(value);
    graph->launch();
    EXPECT_TRUE(same_bits(output, arange(100, DType::f32) + 2 * value));
    EXPECT_TRUE(same_bits(bystander, full({100}, -1)));
  }
}

TEST(GpuGraph, ReadingAValueWhileRecordingIsRefused) {
  const Tensor value = ones({1}, DType::f32, Device::cuda);
  EXPECT_TRUE(throws([&] { kernels::gpu_runtime().capture([&] { value.item(); }); },
                     {"recorded as a CUDA graph", "item()"}));
  EXPECT_EQ(value.item(), 1);
}

}  // namespace
}  // namespace lockstep::test

int main(int argc, char** argv) {
  setenv("LOCKSTEP_TEST_DEVICE", "cuda", 1);
  testing::InitGoogleTest(&argc, argv);
  if (lockstep::gpu::available()) return RUN_ALL_TESTS();
  std::printf("Skipped, as no GPU works: %s\n", lockstep::gpu::survey().problem.c_str());
  return 77;
}
