#include <cmath>

#include "lockstep/nn/custom_optim.h"
#include "lockstep/nn/layers.h"
#include "lockstep/nn/plateau.h"
#include "lockstep/tensor/random.h"
#include "lockstep/tensor/safetensors.h"
#include "tests/support/expect.h"
#include "tests/support/lion.h"

namespace lockstep::test {
namespace {

struct TwoLayers : nn::Sequential {
  TwoLayers() {
    manual_seed(3);
    append<nn::Linear>(3, 3);
    append<nn::Linear>(3, 1);
  }
  std::vector<Tensor> of(int layer) { return modules()[1 + layer]->parameters(); }
  void descend(nn::Optimizer& optimizer, int steps) {
    for (int step = 0; step < steps; ++step) {
      zero_grad();
      sum(pow((*this)(ones({2, 3}))-3, 2)).backward();
      optimizer.step();
    }
  }
  std::string bytes() const { return serialize_safetensors(state_dict()); }
};

TEST(CustomOptimizer, ScalesGradientsAndLeavesAloneWhatHasNone) {
  const Tensor used = ones({2}).requires_grad_(), idle = ones({2}).requires_grad_();
  Lion lion({used, idle}, 0.25);
  sum(used * 8).backward();
  lion.step(full({}, NAN));
  EXPECT_TRUE(same_bits(used, ones({2})));
  lion.set_lr_factor(2);
  lion.step(full({}, 0.5));
  EXPECT_TRUE(same_bits(used, full({2}, 0.5)));
  EXPECT_TRUE(same_bits(idle, ones({2})));
  EXPECT_TRUE(same_bits(used.grad(), full({2}, 8)));
  EXPECT_TRUE(close(lion.state_dict()["0.average"], full({2}, 0.04)));
  EXPECT_TRUE(same_bits(lion.state_dict()["steps"], tensor<int64_t>({1, 0})));
  EXPECT_EQ(lion.describe(), "lion(lr=0.25)");
}

TEST(CombinedOptimizer, DoesWhatItsPartsDoAndCarriesTheirState) {
  TwoLayers apart, together;
  Lion lone_lion(apart.of(0), 0.01);
  nn::Adam lone_adam(apart.of(1));
  for (int step = 0; step < 4; ++step) {
    apart.descend(lone_lion, 1);
    lone_adam.step();
  }
  NamedTensors saved;
  for (int half = 0; half < 2; ++half) {
    Lion lion(together.of(0), 0.01);
    nn::Adam adam(together.of(1));
    const nn::ReduceLROnPlateau plateau(adam);
    nn::CombinedOptimizer both({lion, adam});
    if (half > 0) both.load_state_dict(saved);
    together.descend(both, 2);
    saved = both.state_dict();
    both.set_lr(0.5, 1);
    both.set_lr_factor(0.5);
    EXPECT_EQ(adam.lr(), 0.25);
    EXPECT_EQ(lion.lr(), 0.005);
    EXPECT_FALSE(both.is_capturable());
  }
  EXPECT_EQ(together.bytes(), apart.bytes());
  EXPECT_TRUE(saved.contains("1.average") && saved.contains("2.exp_avg") &&
              saved.contains("2/plateau"));
}

TEST(CombinedOptimizer, RefusesAParameterThatTwoPartsHold) {
  TwoLayers model;
  nn::SGD first(model.of(0)), second(model.of(1)), all(model.parameters());
  EXPECT_TRUE(throws([&] { nn::CombinedOptimizer({first, all}); }, {"twice"}));
  nn::CombinedOptimizer both({first, second});
  second.add_param_group(model.of(0), {});
  EXPECT_TRUE(throws([&] { both.step(); }, {"twice"}));
}

TEST(Optimizer, StateDictCarriesALateGroupTheRatesAndAFrozenParametersState) {
  TwoLayers straight, restored;
  nn::AdamW first(straight.of(1));
  straight.descend(first, 2);
  first.add_param_group(straight.of(0), {.lr = 0.02});
  first.set_lr(0.1 / 3, 0);
  first.set_lr_factor(0.7);
  straight.descend(first, 2);

  restored.load_state_dict(straight.state_dict());
  nn::AdamW second(restored.of(1));
  EXPECT_TRUE(throws([&] { second.load_state_dict(first.state_dict()); }, {"every group"}));
  second.add_param_group(restored.of(0), {.lr = 0.02});
  for (const Tensor& parameter : restored.of(0)) parameter.requires_grad_(false);
  second.load_state_dict(first.state_dict());
  for (const Tensor& parameter : restored.of(0)) parameter.requires_grad_();
  EXPECT_EQ(second.lr(0), 0.1 / 3 * 0.7);
  straight.descend(first, 2);
  restored.descend(second, 2);
  EXPECT_EQ(restored.bytes(), straight.bytes());
}

TEST(Optimizer, KeepsItsRatesIfTheStateHasNoneAndRefusesBadOnes) {
  TwoLayers model;
  nn::SGD optimizer(model.parameters(), {.lr = 0.5});
  NamedTensors state{{"steps", tensor<int64_t>({1, 2, 3, 4})}};
  optimizer.load_state_dict(state);
  EXPECT_EQ(optimizer.lr(), 0.5);
  state = {{"steps", zeros({4}, DType::i64)}, {"rates", full({1, 2}, -1, DType::i64)}};
  EXPECT_TRUE(throws([&] { optimizer.load_state_dict(state); }, {"a saved rate", "nan"}));
  EXPECT_EQ(optimizer.state_dict()["steps"][3].item<int>(), 4);
  EXPECT_TRUE(throws([&] { optimizer.add_state("a.b", ones({})); }, {"no dot", "a.b"}));
  EXPECT_TRUE(throws([&] { nn::ReduceLROnPlateau(optimizer, {.factor = 1}); }, {"factor"}));
  EXPECT_TRUE(throws([&] { nn::RMSprop(model.parameters(), {.alpha = 2}); }, {"alpha"}));
}

}  // namespace
}  // namespace lockstep::test
