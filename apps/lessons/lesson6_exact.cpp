// Lesson 6: sums of floats depend on their order, so exact mode fixes the order.
// See docs/lessons/6-exact.md.

#include "apps/lessons/lesson.h"

using namespace lockstep;

static void add_four_numbers() {
  const float a = 1e8f, b = 1, c = -1e8f, d = 1;
  const float one_rank = ((a + b) + c) + d, two_ranks = (a + b) + (c + d);
  fmt::print("1e8 + 1 - 1e8 + 1 is {} from left to right, and {} in two halves\n", one_rank,
             two_ranks);
  lesson::claim(one_rank != two_ranks, "the order of a sum matters");
}

static Tensor train(const dist::ProcessGroup& group, bool exact) {
  constexpr int64_t kWidth = 16;
  Generator random(/*seed=*/1);
  const Tensor x = randn({256, kWidth}, random), y = randn({256, kWidth}, random);
  const nn::TensorDataset rows({{"x", x}, {"y", y}});
  nn::DataLoader loader(std::make_shared<nn::TensorDataset>(rows), {.batch_size = 64});
  lesson::Network model(2, kWidth);
  nn::SGD optimizer(model.parameters(), {.lr = 0.1});
  const auto loss = [&](const nn::Batch& batch) {
    return dist::Loss{mse_loss(model(batch["x"]), batch["y"]), static_cast<double>(batch.rows)};
  };
  dist::Trainer(model, optimizer, loader, group, loss, {.exact = exact}).train(50);
  return lesson::weights_of(model);
}

static void compare(const dist::ProcessGroup& group) {
  if (group.rank() == 0) add_four_numbers();
  const Tensor together[] = {train(group, false), train(group, true)};
  if (group.rank() != 0) return;

  const dist::ProcessGroup alone = dist::init_process_group({.rank = 0, .world_size = 1});
  for (const bool exact : {false, true}) {
    const Tensor weights = train(alone, exact);
    const auto differing = sum(ne(weights, together[exact])).item<int64_t>();
    const float most = lesson::largest_difference(weights, together[exact]);
    fmt::print("{} mode, 1 rank against {}: {} of {} weights differ, by at most {:.1e}\n",
               exact ? "Exact" : "Usual", group.world_size(), differing, weights.numel(), most);
    lesson::claim(exact ? differing == 0 : most < 1e-4,
                  "rounding differs, and in exact mode nothing");
  }
}

int main(int argc, char** argv) {
  return lesson::run_on_ranks(argc, argv, 3, "Why sums differ, and exact mode", compare);
}
