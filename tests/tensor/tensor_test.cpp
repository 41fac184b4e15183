#include <cmath>

#include "lockstep/autograd/ops.h"
#include "lockstep/kernels/detail/philox.h"
#include "lockstep/tensor/memory.h"
#include "lockstep/tensor/named_tensors.h"
#include "lockstep/tensor/random.h"
#include "tests/support/expect.h"

namespace lockstep::test {
namespace {

Tensor counting(const Shape& shape) { return arange(shape.numel(), DType::f32).reshape(shape); }

TEST(Views, ShareMemory) {
  const Tensor x = zeros({2, 3});
  x.transpose(0, 1)[2].fill_(5);
  x.reshape({-1}).slice(0, 0, 4, 3).add_(ones({}));
  EXPECT_EQ(x.to_vector(), (std::vector<float>{1, 0, 5, 1, 0, 5}));
}

TEST(Views, ReshapeKeepsTheOrderOfAnyView) {
  Generator random(1);
  const std::vector<Shape> shapes = {{24},      {4, 6},       {6, 4},         {2, 12},
                                     {2, 3, 4}, {3, 1, 2, 4}, {2, 2, 3, 2, 1}};
  int views = 0;
  for (int trial = 0; trial < 300; ++trial) {
    const Shape order(randperm(4, random).to_vector<int64_t>());
    const int64_t step = 1 + trial % 2;
    const Tensor x = counting({2, 1, 3, 8}).slice(3, 0, 4 * step, step).permute(order);
    const Tensor reshaped = x.reshape(shapes[random.next() % shapes.size()]);
    ASSERT_EQ(reshaped.to_vector(), x.to_vector());
    views += reshaped.raw_data() == x.raw_data() ? 1 : 0;
  }
  EXPECT_GT(views, 10);
}

TEST(Views, OverlappingWritesReadTheOldValues) {
  const Tensor x = counting({5}), square = counting({2, 2});
  x.slice(0, 1, 5).copy_(x.slice(0, 0, 4));
  EXPECT_EQ(x.to_vector(), (std::vector<float>{0, 0, 1, 2, 3}));
  EXPECT_EQ(square.add_(square.transpose(0, 1)).to_vector(), (std::vector<float>{0, 3, 3, 6}));
}

TEST(Tensors, WrapTheCallersMemoryAndHoldItsOwner) {
  auto memory = std::make_shared<std::vector<float>>(4, 1.f);
  const std::weak_ptr<void> watcher = memory;
  Tensor view = from_blob(memory->data(), {2, 2}, DType::f32, Device::cpu, memory)[1].mul_(3);
  EXPECT_EQ(*memory, (std::vector<float>{1, 1, 3, 3}));
  memory.reset();
  EXPECT_FALSE(watcher.expired());
  view = {};
  EXPECT_TRUE(watcher.expired());
}

TEST(Tensors, RoundToTheNearestEvenBf16) {
  const Tensor x = tensor({1.00390625f, 1.01171875f, -INFINITY, NAN});
  EXPECT_TRUE(close(x.to(DType::bf16), tensor({1, 1.015625f, -INFINITY, NAN}), 0));
}

TEST(Tensors, Print) {
  EXPECT_EQ(to_string(counting({2, 2}) / 2), "[[0, 0.5],\n [1, 1.5]] f32[2, 2]");
  EXPECT_EQ(to_string(arange(2000)), "[0, 1, 2, ..., 1997, 1998, 1999] i64[2000]");
  EXPECT_EQ(to_string(zeros({0, 3})), "[] f32[0, 3]");
  EXPECT_EQ(to_string(Tensor()), "undefined");
}

TEST(Tensors, RefuseBadRequestsWithTheValues) {
  const Tensor x = zeros({2, 3});
  EXPECT_TRUE(throws([&] { x.reshape({4, -1}); }, {"reshape", "[2, 3]", "[4, -1]"}));
  EXPECT_TRUE(throws([&] { x.reshape({-1, -1}); }, {"negative"}));
  EXPECT_TRUE(throws([&] { x.permute({0, 0}); }, {"permute", "once"}));
  EXPECT_TRUE(throws([&] { x.size(2); }, {"dimension 2", "[2, 3]"}));
  EXPECT_TRUE(throws([&] { x[2]; }, {"index 2"}));
  EXPECT_TRUE(throws([&] { x.item(); }, {"one element", "f32[2, 3]"}));
  EXPECT_TRUE(throws([&] { x.data<int64_t>(); }, {"f32[2, 3]", "i64"}));
  EXPECT_TRUE(throws([&] { x + zeros({2}); }, {"add", "[2, 3]", "[2]"}));
  EXPECT_TRUE(throws([&] { x - arange(3); }, {"sub", "i64[3]", "promoted"}));
  EXPECT_TRUE(throws([&] { arange(3) * 0.5; }, {"0.5", "i64[3]"}));
  EXPECT_TRUE(throws([&] { arange(3) / 0.0; }, {"div", "f32"}));
  EXPECT_TRUE(throws([&] { x[0].copy_(x); }, {"larger"}));
  EXPECT_TRUE(throws([&] { ones({1}).expand({3}).zero_(); }, {"expanded"}));
  EXPECT_TRUE(throws([] { tensor({1, 2, 3}, {2, 2}); }, {"4 values", "3 were"}));
  EXPECT_TRUE(throws([] { Tensor().shape(); }, {"undefined"}));
  EXPECT_TRUE(throws([] { empty({1, 1, 1, 1, 1, 1, 1, 1}).unsqueeze(0); }, {"at most 8"}));
  EXPECT_TRUE(throws([] { empty({1LL << 40, 1LL << 40}); }, {"2^56"}));
  EXPECT_TRUE(throws([] { empty({1LL << 50}); }, {"out of memory on cpu", "in use", "free"}));
}

TEST(Allocator, ReusesFreedBlocksAndWastesAtMostAnEighth) {
  for (int64_t bytes = 1; bytes < 3'000'000; bytes += bytes / 7 + 1) {
    const size_t before = memory_stats(Device::cpu).tensor_bytes;
    size_t held = 0;
    {
      const Tensor block = zeros({bytes}, DType::u8);
      held = memory_stats(Device::cpu).tensor_bytes - before;
    }
    ASSERT_GE(held, static_cast<size_t>(bytes));
    ASSERT_LE(held, static_cast<size_t>(bytes + bytes / 8 + 256));
    const int64_t allocations = memory_stats(Device::cpu).system_allocations;
    empty({bytes}, DType::u8);
    ASSERT_EQ(memory_stats(Device::cpu).system_allocations, allocations);
  }
  empty_cache(Device::cpu);
  EXPECT_EQ(memory_stats(Device::cpu).cached_bytes, 0U);
}

TEST(NamedTensors, KeepTheirOrderAndAreFoundAtAnyCount) {
  NamedTensors tensors;
  for (int i = 40; i > 0; --i) tensors.set(std::to_string(i), full({}, i));
  tensors.set("40", full({}, -1));
  EXPECT_EQ(tensors.size(), 40U);
  EXPECT_EQ(tensors.begin()->second.item(), -1);
  EXPECT_EQ(tensors["7"].item(), 7);
  EXPECT_TRUE(throws([&] { tensors["x"]; }, {"\"x\"", "40, 39"}));
}

TEST(Random, PhiloxGivesItsPublishedAnswers) {
  EXPECT_EQ(kernels::philox(0, 0, 0).word[0], 0x6627e8d5U);
  EXPECT_EQ(kernels::philox(~0ULL, ~0ULL, ~0ULL).word[3], 0x6d5451fdU);
}

TEST(Random, RepeatsBySeedAndDiffersByStream) {
  Generator a(3, 1), b(3, 1), other(3, 2);
  const Tensor first = randn({7}, a);
  EXPECT_TRUE(same_bits(randn({7}, b), first));
  EXPECT_FALSE(same_bits(randn({7}, other), first));
  EXPECT_FALSE(same_bits(randn({7}, a), first));
}

TEST(Random, HasTheRightDistributions) {
  Generator random(5);
  const Tensor normal = randn({40001}, random), uniform = rand({40001}, random);
  EXPECT_NEAR(mean(normal).item(), 0, 0.02);
  EXPECT_NEAR(mean(pow(normal, 2)).item(), 1, 0.03);
  EXPECT_NEAR(mean(pow(normal, 4)).item(), 3, 0.2);
  EXPECT_NEAR(mean(pow(uniform, 2)).item(), 1.0 / 3, 0.01);
  const Tensor dice = randint(-2, 4, {600}, random);
  EXPECT_EQ(min(dice).item<int>(), -2);
  EXPECT_EQ(max(dice).item<int>(), 3);
  std::vector<int64_t> order = randperm(100, random).to_vector<int64_t>();
  EXPECT_FALSE(std::is_sorted(order.begin(), order.end()));
  std::sort(order.begin(), order.end());
  EXPECT_EQ(order, arange(100).to_vector<int64_t>());
}

TEST(Memory, TheCacheStaysBoundedWhileShapesKeepChanging) {
  for (int64_t size = 1000; size < 10'000'000; size += size / 20) {
    std::vector<Tensor> live(10'000'000 / size / 8 + 1);
    for (Tensor& value : live) value = empty({size});
    const MemoryStats stats = memory_stats(Device::cpu);
    ASSERT_LE(stats.tensor_bytes + stats.cached_bytes, 2 * stats.peak_tensor_bytes + (64 << 20));
  }
}

}  // namespace
}  // namespace lockstep::test
