// What only the emulator can show: which launches a step takes, and the addresses that they reach.
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cstdlib>

#include "apps/models/gpt/model.h"
#include "lockstep/autograd/fast_kernels.h"
#include "lockstep/kernels/detail/backend.h"
#include "lockstep/kernels/detail/fast_table.h"
#include "lockstep/nn/optim.h"
#include "tests/emulator/emulator.h"
#include "tests/support/expect.h"

namespace lockstep::test {
namespace {

using Names = std::vector<std::string>;
using emulator::launches_of;

constexpr apps::LanguageConfig kSmallGpt{
    .vocabulary = 43, .context = 8, .width = 16, .heads = 2, .layers = 1};

class Launches : public testing::Test {
 protected:
  void SetUp() override {
    for (const gpu::KernelCheck& check : gpu::check_fast_kernels()) ASSERT_EQ(check.problem, "");
  }
};

// docs/gpu.md has these lists too, with the bytes that each launch moves.
TEST_F(Launches, OfOneTransformerBlockInBf16) {
  const Autocast bf16(DType::bf16, DType::bf16);
  apps::GptBlock block(kSmallGpt);
  block.to(Device::cuda);
  nn::AdamW optimizer(block.parameters());
  // These stand for the blocks before and after, and launch nothing.
  const Tensor leaf = zeros({}, DType::f32, Device::cuda).requires_grad_();
  const auto from_earlier = [&](DType dtype) {
    return autograd::record("earlier", randn({2, 8, 16}).to(Device::cuda).to(dtype), {leaf},
                            [](const Tensor&, autograd::Gradients&) {});
  };
  Names forward, backward;
  for (int step = 0; step < 2; ++step) {
    apps::ResidualStream stream{from_earlier(DType::f32), from_earlier(DType::bf16)};
    forward = launches_of([&] { stream = block(stream, nullptr); });
    Tensor gradient = randn({2, 8, 16}).to(Device::cuda);
    const Tensor loss = autograd::record("later", leaf.detach(), {stream.pending, stream.sum},
                                         [&](const Tensor&, autograd::Gradients& dx) {
                                           dx.add(0, gradient);
                                           dx.add(1, std::move(gradient));
                                         });
    backward = launches_of([&] { loss.backward(leaf.detach()); });
    optimizer.step();
    optimizer.zero_grad();
  }
  EXPECT_EQ(forward, (Names{"fast_layer_norm", "cublasLt_bias", "fast_attention", "cublasLt_bias",
                            "fast_layer_norm", "cublasLt_bias", "activation", "cublasLt_bias"}));
  const Names linear{"product_gradient", "reduce_columns", "cublasLt", "cublasLt"};
  const Names norm{"fast_layer_norm_backward", "reduce_columns"};
  Names expected;
  for (const Names& op :
       {linear, linear, norm, linear, Names{"query_gradient", "key_gradient"}, linear, norm})
    expected.insert(expected.end(), op.begin(), op.end());
  EXPECT_EQ(backward, expected);
}

TEST_F(Launches, OfAWholeStepCastAndCopyNoWeightOrActivation) {
  const Autocast bf16(DType::bf16, DType::bf16);
  apps::LanguageConfig config = kSmallGpt;
  config.dropout = 0.1;
  apps::Gpt model(config);
  model.to(Device::cuda);
  nn::AdamW optimizer(model.parameters());
  const Tensor tokens = randint(0, 43, {2, 8}).to(Device::cuda);
  const auto step = [&] {
    optimizer.zero_grad();
    const Tensor loss = cross_entropy(model(tokens), tokens);
    loss.backward();
    optimizer.step();
  };
  step();
  const Names all = launches_of(step);
  const auto count = [&](const char* name) { return std::count(all.begin(), all.end(), name); };
  EXPECT_EQ(count("copy"), 1);  // It hands the loss's gradient to each row.
  EXPECT_EQ(count("epilogue") + count("cublas"), 0);
  EXPECT_EQ(count("fast_cross_entropy") + count("fast_cross_entropy_backward"), 2);
}

TEST_F(Launches, InF32TakeTheBiasInTheProductAndConvolveInCudnn) {
  const auto ones_on_gpu = [](const Shape& shape) { return ones(shape, DType::f32, Device::cuda); };
  const Tensor x = ones_on_gpu({80, 80}), b = ones_on_gpu({80}), image = ones_on_gpu({2, 2, 3, 3});
  EXPECT_EQ(launches_of([&] { linear(x, x, b); }), Names{"cublasLt_bias"});
  EXPECT_EQ(launches_of([&] { conv2d(image, image); }), Names{"cudnn"});
}

// In a new process, where no kernel has been checked yet.
TEST(FirstUseDeathTest, TheProgramsOwnErrorIsNotBlamedOnAKernel) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto normalize_a_missing_row = [] {
    const Autocast bf16(DType::bf16, DType::bf16);
    const Tensor table = ones({10, 8}, DType::f32, Device::cuda);
    const Tensor rows = index_rows(table, tensor<int64_t>({1, 99}).to(Device::cuda));
    const bool was_thrown = throws([&] { layer_norm(rows); }, {"index 99"});
    std::_Exit(was_thrown && layer_norm(table).dtype() == DType::bf16 ? 0 : 1);
  };
  EXPECT_EXIT(normalize_a_missing_row(), testing::ExitedWithCode(0), "");
}

// Three rows of logits that lie 2^31 elements apart, in memory that is mostly never touched.
TEST_F(Launches, OfCrossEntropyReachBeyondTwoBillionLogits) {
  using kernels::BFloat16;
  constexpr int64_t kLeading = (int64_t{1} << 31) + 64, kWidth = 43;
  constexpr size_t kBytes = 3 * kLeading * sizeof(BFloat16);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  ASSERT_EQ(cudaHostRegister(memory, kBytes, 0), cudaSuccess);
  const auto row = [&](int64_t i) {
    return from_blob(static_cast<BFloat16*>(memory) + i * kLeading, {kWidth}, DType::bf16);
  };
  const Tensor values = randn({3, kWidth}).to(DType::bf16).to(DType::f32).requires_grad_();
  for (int64_t i = 0; i < 3; ++i) row(i).copy_(values.detach()[i]);
  const Tensor labels = tensor<int64_t>({42, 0, 17}), labels_on_gpu = labels.to(Device::cuda);
  const Tensor results = ones({4, 3}, DType::f32, Device::cuda);
  const kernels::HalfLogits logits{{3, kWidth}, static_cast<BFloat16*>(memory),
                                   kLeading,    labels_on_gpu.data<int64_t>(),
                                   -100,        results[2].data<float>()};
  const kernels::Context& context = kernels::cuda_backend().context;
  kernels::fast_table().cross_entropy(context, logits, results[0].data<float>(),
                                      results[1].data<float>());
  // Every row counts, so that row of the results serves as a gradient of ones.
  kernels::fast_table().cross_entropy_backward(context, logits, results[1].data<float>(),
                                               static_cast<BFloat16*>(memory));
  synchronize(Device::cuda);

  const Tensor losses = cross_entropy(values, labels, {.reduction = Reduction::none});
  sum(losses).backward();
  EXPECT_TRUE(close(results[0], losses));
  EXPECT_TRUE(close(stack({row(0), row(1), row(2)}), values.grad(), 4e-3));
  cudaHostUnregister(memory);
  munmap(memory, kBytes);
}

}  // namespace
}  // namespace lockstep::test
