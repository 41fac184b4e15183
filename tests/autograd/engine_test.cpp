#include <pthread.h>

#include <thread>

#include "lockstep/autograd/autograd.h"
#include "lockstep/autograd/ops.h"
#include "lockstep/tensor/memory.h"
#include "lockstep/tensor/random.h"
#include "tests/support/expect.h"

namespace lockstep::test {
namespace {

Tensor leaf_of(const std::vector<float>& values) { return tensor(values).requires_grad_(); }

Tensor cube(const Tensor& x, double factor = 3) {
  const Tensor plain = x.detach();
  return autograd::record(
      "cube", plain * plain * plain, {x},
      [factor, x = autograd::Saved(x)](const Tensor& dy, autograd::Gradients& dx) {
        dx.add(0, factor * *x * *x * dy);
      });
}

TEST(Backward, AddsUpEveryUseAndEveryPass) {
  const Tensor x = leaf_of({1, 2});
  EXPECT_FALSE(x.grad().defined());
  const Tensor shared = x * 2;
  sum(shared * shared + shared + x).backward();
  EXPECT_TRUE(close(x.grad(), tensor({11, 19})));
  sum(x).backward();
  EXPECT_TRUE(close(x.grad(), tensor({12, 20})));
  x.zero_grad();
  EXPECT_FALSE(x.grad().defined());
  x.backward(tensor({5, 6}));
  EXPECT_TRUE(close(x.grad(), tensor({5, 6})));
}

TEST(Backward, AddsUpOneTensorGivenTwiceToOneKernel) {
  manual_seed(0);
  autograd::gradcheck([](const auto& x) { return conv2d(x[0], x[0], {}, {.padding = 1}); },
                      {randn({2, 2, 3, 3}).requires_grad_()});
  autograd::gradcheck([](const auto& x) { return layer_norm(x[0], x[0], x[0]); },
                      {randn({5}).requires_grad_()});
}

TEST(Backward, NeverWritesToTheSeedOrToASharedGradient) {
  const Tensor a = leaf_of({-1, 2}), b = leaf_of({3, -4}), seed = tensor({1, 1});
  (relu(a) + relu(b)).backward(seed);
  relu(a).backward(seed);
  EXPECT_TRUE(close(seed, tensor({1, 1})));
  EXPECT_TRUE(close(a.grad(), tensor({0, 2})));
  EXPECT_TRUE(close(b.grad(), tensor({1, 0})));
}

TEST(Backward, StopsAtDetachNoGradAndFrozenLeaves) {
  const Tensor x = leaf_of({3}), frozen = leaf_of({2}).requires_grad_(false);
  const Tensor unrecorded = [&] {
    const NoGrad no_grad;
    return x * x;
  }();
  (x * x.detach() * frozen + unrecorded).backward();
  EXPECT_EQ(x.grad().item(), 6);
  EXPECT_FALSE(frozen.grad().defined());
  EXPECT_TRUE(throws([&] { unrecorded.backward(); }, {"NoGrad"}));
}

TEST(Backward, HooksSeeOnePassAndMayReplaceIt) {
  const Tensor x = leaf_of({1});
  std::vector<float> seen;
  x.register_hook([&](const Tensor& grad) {
    seen.push_back(grad.item());
    return Tensor();
  });
  for (int pass = 0; pass < 2; ++pass) {
    const Tensor middle = x * 2;
    middle.register_hook([](const Tensor& grad) { return grad * 10; });
    (middle + x).backward();
  }
  EXPECT_EQ(seen, (std::vector<float>{21, 21}));
  EXPECT_EQ(x.grad().item(), 42);
}

TEST(Backward, NoticesWritesInPlaceAndRecovers) {
  const Tensor x = leaf_of({1}), factor = tensor({2, 3});
  const Tensor loss = sum(x * factor);
  factor[0].fill_(9);
  EXPECT_TRUE(throws([&] { loss.backward(); }, {"backward of mul", "in place"}));
  sum(x * factor).backward();
  EXPECT_EQ(x.grad().item(), 12);
  EXPECT_TRUE(throws([&] { x.mul_(2); }, {"mul_", "NoGrad"}));
  EXPECT_TRUE(throws([&] { factor.add_(x); }, {"add_", "source"}));
}

TEST(Backward, FreesTheGraphAndSaysSo) {
  const Tensor x = ones({1000}).requires_grad_();
  sum(x).backward();
  const size_t before = memory_stats(Device::cpu).tensor_bytes;
  const Tensor loss = sum(exp(tanh(x)));
  EXPECT_GT(memory_stats(Device::cpu).tensor_bytes, before + 8000);
  loss.backward();
  EXPECT_LT(memory_stats(Device::cpu).tensor_bytes, before + 1000);
  EXPECT_TRUE(throws([&] { loss.backward(); }, {"freed the graph"}));
  EXPECT_TRUE(throws([&] { exp(x).backward(); }, {"seed", "f32[1000]"}));
}

TEST(Backward, RunsAndFreesAChainOf100000OpsOnASmallStack) {
  const auto chains = [](void*) -> void* {
    const Tensor x = leaf_of({1}), one = ones({1});
    for (const bool runs_backward : {true, false}) {
      Tensor y = x;
      for (int i = 0; i < 50'000; ++i) {
        // A user's closure may hold its input itself, and not a Saved.
        y = autograd::record("keep", y.detach(), {y},
                             [y](const Tensor& dy, auto& dx) { dx.add(0, dy); }) *
            one;
      }
      if (runs_backward) y.backward();
    }
    EXPECT_EQ(x.grad().item(), 1);
    return nullptr;
  };
  const size_t before = memory_stats(Device::cpu).tensor_bytes;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 1 << 20);
  pthread_t thread;
  ASSERT_EQ(pthread_create(&thread, &attributes, chains, nullptr), 0);
  pthread_join(thread, nullptr);
  EXPECT_EQ(memory_stats(Device::cpu).tensor_bytes, before);
}

TEST(OwnOps, AreCheckedAgainstFiniteDifferences) {
  const Tensor x = leaf_of({0.5, -1, 2});
  autograd::gradcheck([](const auto& in) { return cube(in[0]); }, {x});
  EXPECT_FALSE(x.grad().defined());
  EXPECT_TRUE(
      throws([&] { autograd::gradcheck([](const auto& in) { return cube(in[0], 2); }, {x}); },
             {"gradcheck", "input 0"}));
  const Tensor misshapen =
      autograd::record("odd", zeros({}), {x}, [](const Tensor& dy, auto& dx) { dx.add(0, dy); });
  EXPECT_TRUE(throws([&] { misshapen.backward(); }, {"backward of odd", "f32[3]", "f32[]"}));
}

TEST(NoGrad, AllowsForwardPassesFromSeveralThreads) {
  set_num_threads(2);
  const Tensor weight = randn({200, 100}).requires_grad_(), x = randn({90, 100});
  const Tensor expected = softmax(linear(x, weight));
  std::vector<std::thread> threads;
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&] {
      const NoGrad no_grad;
      for (int repeat = 0; repeat < 20; ++repeat)
        EXPECT_TRUE(same_bits(softmax(linear(x, weight)), expected));
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_TRUE(is_grad_enabled());
}

TEST(Ops, ClampPassesNoGradientAtItsBoundsAsInPyTorch) {
  const Tensor x = leaf_of({-2, 0, 0.5, 1, 3});
  clamp(x, 0, 1).backward(ones_like(x));
  EXPECT_TRUE(close(x.grad(), tensor({0, 0, 1, 0, 0})));
}

// Each of these would compile, and silently do something else than in PyTorch.
template <class T>
concept NamesADimension = requires(Tensor x, T dim) { max(x, dim); };
static_assert(NamesADimension<int> && NamesADimension<int64_t> && !NamesADimension<double>);
static_assert(!std::is_assignable_v<decltype(Tensor()[0]), Tensor>);
static_assert(!std::is_reference_v<decltype(Tensor().requires_grad_())>);

TEST(Ops, RefuseWrongShapesWithTheValues) {
  const Tensor x = zeros({20, 12}), image = zeros({1, 2, 4, 4});
  EXPECT_TRUE(throws([&] { linear(x, zeros({5, 10})); },
                     {"linear: the input has 12 features (shape [20, 12]) but the weight expects "
                      "10 (shape [5, 10])"}));
  EXPECT_TRUE(throws([&] { linear(x, x, zeros({3})); }, {"bias", "[20]", "[3]"}));
  EXPECT_TRUE(throws([&] { linear(x.to(DType::u8), x); }, {"u8[20, 12]", "to(DType::f32)"}));
  EXPECT_TRUE(throws([&] { matmul(x, x); }, {"matmul", "[20, 12]"}));
  EXPECT_TRUE(throws([&] { mse_loss(zeros({3, 1}), zeros({3})); }, {"mse_loss", "[3, 1]", "[3]"}));
  EXPECT_TRUE(throws([&] { cross_entropy(x, arange(3)); }, {"[20]", "[3]"}));
  EXPECT_TRUE(throws([&] { cross_entropy(x, zeros({20})); }, {"labels must be i64"}));
  EXPECT_TRUE(throws([&] { binary_cross_entropy(x + 2, x); }, {"[0, 1]", "with_logits"}));
  EXPECT_TRUE(throws([&] { cat({x, zeros({2, 3})}); }, {"tensor 1", "[2, 3]"}));
  EXPECT_TRUE(throws([&] { x.chunk(5, 1); }, {"[20, 12]", "5 equal parts"}));
  EXPECT_TRUE(throws([&] { mean(x, {1, -1}); }, {"mean", "twice"}));
  EXPECT_TRUE(throws([&] { max(zeros({0})); }, {"no elements"}));
  EXPECT_TRUE(throws([&] { conv2d(image, zeros({1, 3, 1, 1})); }, {"2 channels", "expects 3"}));
  EXPECT_TRUE(throws([&] { conv2d(image, zeros({1, 2, 5, 5})); }, {"spans 5", "only 4"}));
  EXPECT_TRUE(throws([&] { max_pool2d(image, 0); }, {"positive"}));
  EXPECT_TRUE(throws([&] { group_norm(image, 3); }, {"3 groups"}));
  EXPECT_TRUE(throws([&] { self_attention(zeros({1, 2, 9}), 2); }, {"2 heads"}));
}

}  // namespace
}  // namespace lockstep::test
