#include "lockstep/nn/recompute.h"

#include "lockstep/nn/dropout.h"
#include "lockstep/nn/layers.h"
#include "lockstep/tensor/memory.h"
#include "lockstep/tensor/random.h"
#include "lockstep/tensor/safetensors.h"
#include "tests/support/expect.h"

namespace lockstep::test {
namespace {

// Draws from every source of random numbers, and counts its calls in a buffer.
struct NoisyBlock : nn::Layer {
  nn::LayerNorm& norm = add<nn::LayerNorm>("norm", 8);
  nn::Linear& qkv = add<nn::Linear>("qkv", 8, 24);
  nn::Dropout& drop = add<nn::Dropout>("drop", 0.3);
  const Tensor calls = add_buffer("calls", zeros({}));
  Generator own{7};

  Tensor operator()(const Tensor& x) override {
    if (!nn::is_recomputing()) calls.add_(ones({}));
    const Tensor mixed = drop(self_attention(qkv(norm(x)), 2));
    return x + drop(mixed) * randn_like(x) * shared_rand({}) * randn({8}) * randn({8}, own);
  }
};

enum class Keeping { all, by_block, nested };

// The loss, the gradients, the buffers and the next random numbers.
std::string after_backward(Keeping keeping, bool in_scope, DType precision) {
  manual_seed(1);
  nn::Module model;
  auto& tokens = model.add<nn::Embedding>("tokens", 5, 8);
  auto &first = model.add<NoisyBlock>("first"), &second = model.add<NoisyBlock>("second");
  tokens.weight.requires_grad_(false);
  const auto body = [&](const Tensor& ids) {
    const std::vector<nn::Layer*> blocks{&first, &second, &first};
    Tensor x = tokens(ids);
    if (keeping == Keeping::all) return first(second(first(x)));
    for (nn::Layer* block : blocks) x = nn::recompute(*block, x);
    return x;
  };
  const Tensor ids = randint(0, 5, {3, 4});
  Tensor loss;
  {
    const Autocast autocast(precision);
    std::optional<nn::RandomScope> scope;
    if (in_scope) scope.emplace(2, 3, 4, 3);
    loss = mean(pow(keeping == Keeping::nested ? nn::recompute(body, ids) : body(ids), 2));
  }
  loss.backward();
  NamedTensors all = model.named_buffers();
  for (const auto& [name, value] : model.named_parameters()) {
    if (value.requires_grad()) all.set(name, value.grad());
  }
  all.set("loss", loss);
  all.set("next", randn({2}) + randn({2}, first.own) + randn_like(ones({2})));
  return serialize_safetensors(all);
}

TEST(Recompute, GivesThePlainRunsBytes) {
  for (const bool in_scope : {false, true}) {
    for (const DType precision : {DType::f32, DType::bf16}) {
      const std::string plain = after_backward(Keeping::all, in_scope, precision);
      EXPECT_TRUE(after_backward(Keeping::by_block, in_scope, precision) == plain);
      EXPECT_TRUE(after_backward(Keeping::nested, in_scope, precision) == plain);
    }
  }
}

TEST(Recompute, KeepsOnlyTheInputsAndFreesThemAfterwards) {
  const Tensor x = randn({64, 64}).requires_grad_();
  const auto chain = [](const Tensor& start, int length) {
    std::array<Tensor, 2> pair{start, start};
    for (int i = 0; i < length; ++i) pair = {tanh(pair[1]), sin(pair[0])};
    return pair;
  };
  const auto held = [] { return memory_stats(Device::cpu).tensor_bytes; };
  const size_t before = held();
  const auto [a, b] = nn::recompute(chain, x, 10);
  EXPECT_EQ(held() - before, 2 * x.nbytes());
  sum(a + b).backward();
  EXPECT_EQ(held() - before, 3 * x.nbytes());
}

TEST(Recompute, IsNamedToAnOpThatGoesBackwardWithinBackward) {
  const Tensor x = ones({}).requires_grad_();
  const Tensor y = autograd::record("again", ones({}), {x},
                                    [&](const Tensor& dy, auto&) { exp(x).backward(dy); });
  EXPECT_TRUE(throws([&] { y.backward(); }, {"nn::recompute"}));
}

TEST(Recompute, RefusesWhatChangedSinceTheForwardPass) {
  nn::Sequential block;
  const auto& dense = block.append<nn::Linear>(4, 4);
  block.append<nn::Dropout>();
  const Tensor x = randn({2, 4});
  for (const Tensor& changed : {x, dense.bias.detach()}) {
    const Tensor loss = sum(nn::recompute(block, x));
    changed.mul_(2);
    EXPECT_TRUE(throws([&] { loss.backward(); }, {"recompute", "written in place"}));
  }
  const Tensor loss = sum(nn::recompute(block, x));
  block.eval();
  EXPECT_TRUE(throws([&] { loss.backward(); }, {"op 2 was dropout [2, 4] and is now nothing"}));
  EXPECT_FALSE(nn::is_recomputing());
}

}  // namespace
}  // namespace lockstep::test
