// Lesson 4: DDP is one broadcast at the start, and one all-reduce of the gradients in each step.
// See docs/lessons/4-ddp.md.

#include "apps/lessons/lesson.h"

using namespace lockstep;

constexpr int64_t kRows = 25, kWidth = 8;

// Takes some steps. `backward` leaves the gradients in the model.
static Tensor train(nn::Module& model, const std::function<void()>& backward) {
  nn::SGD optimizer(model.parameters(), {.lr = 0.1});
  for (int step = 0; step < 20; ++step) {
    optimizer.zero_grad();
    backward();
    optimizer.step();
  }
  return lesson::weights_of(model);
}

static Tensor by_hand(const dist::ProcessGroup& group, const Tensor& x, const Tensor& y) {
  lesson::Network model(2, kWidth, /*seed=*/group.rank());  // The ranks start out different.
  model.to(group.device());
  for (const Tensor& parameter : model.parameters()) group.broadcast(parameter.detach());

  return train(model, [&] {
    // This rank's part of the mean over all rows, so that the ranks' gradients only need adding.
    (mse_loss(model(x), y, Reduction::sum) / (kRows * kWidth)).backward();
    for (const Tensor& parameter : model.parameters()) group.all_reduce(parameter.grad());
  });
}

static Tensor with_wrapper(const dist::ProcessGroup& group, const Tensor& x, const Tensor& y) {
  lesson::Network model(2, kWidth, /*seed=*/group.rank());
  dist::DistributedDataParallel ddp(model, group);
  return train(model, [&] { mse_loss(ddp(x), y).backward(); });
}

static void compare(const dist::ProcessGroup& group) {
  Generator random(/*seed=*/1);
  const Tensor all_x = randn({kRows, kWidth}, random), all_y = randn({kRows, kWidth}, random);
  lesson::Network model(2, kWidth);
  const Tensor alone = train(model, [&] { mse_loss(model(all_x), all_y).backward(); });

  const auto [first, rows] = nn::Shard{group.rank(), group.world_size()}.share_of(kRows);
  const Tensor x = all_x.slice(0, first, first + rows).to(group.device());
  const Tensor y = all_y.slice(0, first, first + rows).to(group.device());
  const float hand_error = lesson::largest_difference(by_hand(group, x, y), alone);
  const float wrapper_error = lesson::largest_difference(with_wrapper(group, x, y), alone);

  lesson::print_in_order(
      group,
      fmt::format("rank {}, {} rows: off one process's weights by {:.1e} by hand, {:.1e} with DDP",
                  group.rank(), rows, hand_error, wrapper_error));
  lesson::claim(hand_error < 1e-5 && wrapper_error < 1e-5, "all three differ only by rounding");
}

int main(int argc, char** argv) {
  return lesson::run_on_ranks(argc, argv, 2, "DDP by hand", compare);
}
