// Lesson 7: a slow, a dead and a mismatched rank all make the others wait, and can be told apart.
// See docs/lessons/7-failures.md.

#include <chrono>
#include <cstdlib>
#include <thread>

#include "apps/cli/refuse.h"
#include "apps/lessons/lesson.h"

using namespace lockstep;

constexpr int kCulprit = 1;

// Rank 1's disk is slow: each of its batches takes 50 ms longer.
static void slow(const dist::ProcessGroup& group) {
  const nn::TensorDataset rows({{"x", randn({64, 8})}});
  const auto collate = [&](const std::vector<nn::Sample>& samples) {
    if (group.rank() == kCulprit) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    return nn::stack_samples(samples);
  };
  nn::DataLoader loader(std::make_shared<nn::TensorDataset>(rows),
                        {.batch_size = 32, .collate = collate});
  lesson::Network model(2, 8);
  nn::SGD optimizer(model.parameters());
  dist::Trainer trainer(model, optimizer, loader, group, [&](const nn::Batch& batch) {
    return dist::Loss{mse_loss(model(batch["x"]), batch["x"]), static_cast<double>(batch.rows)};
  });

  const dist::Profiler profiler(group);
  trainer.train(20);
  const dist::Profile profile = profiler.gather();
  if (group.rank() == 0) fmt::print("{}\n", to_string(profile));
  lesson::claim(profile.slowest_rank == kCulprit && profile.cause == "loading",
                "the profile blames rank 1's loading");
}

// Makes `call`, which must throw an error with these words in it.
static void expect_error(const dist::ProcessGroup& group, std::string_view words,
                         const std::function<void()>& call) {
  std::string message;
  try {
    call();
  } catch (const Error& error) {
    message = error.what();
  }
  if (group.rank() == 0) fmt::print("Rank 0 caught this error:\n{}\n", message);
  lesson::claim(message.find(words) != std::string::npos,
                fmt::format("the error says '{}'", words));
}

// Rank 1 vanishes without a goodbye. Its exit code is 0, so the launcher leaves the others alone.
static void dead(const dist::ProcessGroup& group) {
  if (group.rank() == kCulprit) {
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
    std::_Exit(0);
  }
  expect_error(group, "rank 1", [&] { group.all_reduce(ones({1000})); });
}

// Rank 1 takes another branch than the rest.
static void mismatched(const dist::ProcessGroup& group) {
  expect_error(group, "disagree", [&] {
    if (group.rank() == kCulprit) {
      group.barrier();
    } else {
      group.all_reduce(ones({1000}));
    }
  });
}

int main(int argc, char** argv) {
  std::string fault = "slow";
  cli::Command command("lesson7_failures", "What a slow, a dead and a mismatched rank look like");
  command.flag("fault", fault, "What is wrong with rank 1").one_of({"slow", "dead", "mismatched"});
  command.runs_on_ranks(3);
  command.action([&] {
    const dist::ProcessGroup group = dist::init_process_group();
    if (group.world_size() < 2) apps::refuse("this lesson needs a rank 1. Use --nproc 2 or more");
    (fault == "slow" ? slow : fault == "dead" ? dead : mismatched)(group);
  });
  return command.main(argc, argv);
}
