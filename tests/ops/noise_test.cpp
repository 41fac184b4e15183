// Noise and dropout masks belong to a step and a row, on the device under test.
#include "lockstep/nn/noise.h"

#include "lockstep/autograd/ops.h"
#include "lockstep/nn/detail/draws.h"
#include "lockstep/nn/dropout.h"
#include "tests/ops/device.h"
#include "tests/support/expect.h"
#include "tests/support/notices.h"

namespace lockstep::test {
namespace {

Tensor blank(const Shape& shape, DType dtype = DType::f32) {
  return ones(shape, dtype, test_device());
}

TEST(Noise, HasItsDistribution) {
  const Tensor model = blank({40, 1001});
  const Tensor uniform = rand_like(model), normal = randn_like(model);
  EXPECT_GE(min(uniform).item(), 0);
  EXPECT_LT(max(uniform).item(), 1);
  EXPECT_LT(max(rand_like(model.to(DType::bf16))).item(), 1);
  EXPECT_NEAR(mean(uniform).item(), 0.5, 0.01);
  EXPECT_NEAR(mean(normal).item(), 0, 0.02);
  EXPECT_NEAR(mean(pow(normal, 2)).item(), 1, 0.03);
  EXPECT_NEAR(mean(pow(normal, 4)).item(), 3, 0.2);
  EXPECT_NEAR(mean(normal * uniform).item(), 0, 0.02);
  const Tensor dice = randint_like(model.to(DType::i32), -2, 4);
  EXPECT_EQ(dice.dtype(), DType::i32);
  for (int face = -3; face < 5; ++face) {
    EXPECT_NEAR(mean(eq(dice, face).to(DType::f32)).item(), face < -2 || face > 3 ? 0 : 1. / 6,
                0.01);
  }
  EXPECT_EQ(randn_like(blank({0, 3})).shape(), Shape({0, 3}));
  EXPECT_TRUE(throws([&] { randint_like(model, 3, 3); }, {"low (3)", "high (3)"}));
  EXPECT_TRUE(throws([&] { randint_like(blank({2}, DType::u8), 300); }, {"u8[2]", "299"}));
}

TEST(Noise, DependsOnStepRowAndCallButNotOnTheShareOrDevice) {
  const auto draws = [](int64_t step, int64_t first_row, int64_t rows, Device device) {
    const nn::RandomScope scope(7, step, first_row, rows);
    const Tensor x = ones({rows, 67}, DType::f32, device);
    const Tensor tokens = rand_like(x.reshape({rows * 67})).reshape(x.shape());
    return stack({randn_like(x), randn_like(x), randint_like(x, 1000), tokens,
                  shared_randn({67}, device).expand(x.shape())},
                 1);
  };
  const Generator before = default_generator();
  const Tensor whole = draws(1, 0, 5, Device::cpu);
  EXPECT_TRUE(
      same_bits(cat({draws(1, 0, 2, test_device()), draws(1, 2, 3, test_device())}), whole));
  const Tensor later = draws(2, 0, 5, Device::cpu);
  for (int64_t call = 0; call < 5; ++call) {
    EXPECT_FALSE(same_bits(later[0][call], whole[0][call]));
    EXPECT_EQ(static_cast<bool>(same_bits(whole[0][call], whole[1][call])), call == 4);
  }
  EXPECT_FALSE(same_bits(whole[0][0], whole[0][1]));
  EXPECT_FALSE(same_bits(whole[0][0], whole[0][4]));
  EXPECT_TRUE(default_generator() == before);
}

TEST(Noise, IsSharedThroughTheDefaultGeneratorOutsideAScope) {
  manual_seed(3);
  const Generator before = default_generator();
  const Tensor first = shared_randint(0, 1000, {9}, test_device());
  EXPECT_FALSE(default_generator() == before);
  manual_seed(3);
  rand_like(first);
  EXPECT_TRUE(same_bits(shared_randint(0, 1000, {9}), first));
}

TEST(Noise, RepeatsUnderAReplayAndThenGoesOn) {
  nn::Dropout dropout;
  const Tensor x = blank({2, 50});
  const auto draw = [&] {
    return stack({dropout(x), randn_like(x), shared_rand({2, 50}, x.device()),
                  randn({2, 50}).to(x.device())});
  };
  for (const bool scoped : {false, true}) {
    std::vector<Tensor> afterwards;
    for (const bool replays : {false, true}) {
      manual_seed(1);
      std::optional<nn::RandomScope> scope;
      if (scoped) scope.emplace(1, 2, 3, 2);
      draw();
      const auto state = nn::detail::RandomState::current();
      const Tensor second = draw();
      scope.reset();
      draw();
      if (replays) {
        const nn::detail::RandomReplay replay(state);
        EXPECT_TRUE(same_bits(draw(), second));
      }
      afterwards.push_back(draw());
    }
    EXPECT_TRUE(same_bits(afterwards[1], afterwards[0]));
  }
}

TEST(Dropout, GivesIndependentMasksToModulesThatShareAPath) {
  nn::Dropout first, second;
  const nn::RandomScope scope(0, 0, 0, 2);
  EXPECT_FALSE(same_bits(first(blank({2, 99})), second(blank({2, 99}))));
}

TEST(Dropout, CountsACallOnNoRows) {
  nn::Module model;
  auto& dropout = model.add<nn::Dropout>("shared_by_experts");
  const auto mask_after = [&](int64_t routed) {
    const nn::RandomScope scope(0, 0, 0, 4);
    EXPECT_EQ(dropout(blank({routed, 9})).shape(), Shape({routed, 9}));
    return dropout(blank({4, 99}));
  };
  Notices notices;
  const Tensor after_none = mask_after(0);
  EXPECT_TRUE(contains(notices.take(), {"shared_by_experts", "[0, 9]"}));
  EXPECT_TRUE(same_bits(after_none, mask_after(3)));
}

TEST(Dropout, SaysOnceIfItsRowsAreNotTheBatchs) {
  nn::Module model;
  const auto notices = [&](const std::string& name, const Tensor& x) {
    auto& dropout = model.add<nn::Dropout>(name);
    const nn::RandomScope scope(0, 0, 8, 4);
    Notices said;
    EXPECT_FALSE(same_bits(dropout(x), x));
    const std::string text = said.take();
    dropout(x);
    EXPECT_EQ(said.take(), "");
    return text;
  };
  EXPECT_EQ(notices("rows", blank({4, 4, 9})), "");
  EXPECT_EQ(notices("tokens", blank({12, 4})), "");
  EXPECT_TRUE(contains(notices("expert", blank({3, 9})), {"\"expert\"", "[3, 9]", "4 rows"}));
  EXPECT_TRUE(contains(notices("time_major", blank({8, 4, 9})), {"Put the batch first"}));
  EXPECT_TRUE(contains(notices("weight", blank({8, 9}).requires_grad_()), {"shared_rand"}));
}

TEST(Noise, SaysIfItsRowsAreNotTheBatchs) {
  const nn::RandomScope scope(0, 0, 0, 4);
  Notices notices;
  randn_like(blank({}));
  EXPECT_TRUE(contains(notices.take(), {"randn_like", "rank count"}));
}

}  // namespace
}  // namespace lockstep::test
