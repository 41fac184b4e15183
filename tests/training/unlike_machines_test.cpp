// Ranks of unlike speeds and processors: unequal shares, and the same bytes.
#include <chrono>
#include <thread>

#include "tests/support/notices.h"
#include "tests/training/harness.h"

namespace lockstep::test {
namespace {

// Notes this rank's rows in each step, and sleeps for each row as a slow machine would.
struct SharedRun {
  SharedRun(Group group, dist::TrainerOptions options)
      : session(net, optimizer, net_rows(80), 32, group, loss(), counting(std::move(options))) {}

  dist::LossFunction loss() {
    return [this](const nn::Batch& batch) {
      std::this_thread::sleep_for(pause * batch.rows);
      return net.loss(batch);
    };
  }
  dist::TrainerOptions counting(dist::TrainerOptions options) {
    options.before_step = [this](std::span<const nn::Batch> share) {
      rows.push_back(0);
      for (const nn::Batch& batch : share) rows.back() += batch.rows;
    };
    return options;
  }
  std::string weights() const {
    std::string bytes;
    for (const Tensor& parameter : net.parameters())
      bytes.append(static_cast<const char*>(parameter.raw_data()), parameter.nbytes());
    return bytes;
  }

  Net net{0.2};
  nn::AdamW optimizer{net.parameters(), {.lr = 0.01}};
  std::chrono::milliseconds pause{0};
  std::vector<int64_t> rows;
  Session session;
};

TEST(Shares, GivenOnesCutTrainingAndEvaluationAndLeaveTheResult) {
  on_ranks({3}, [](Group group) {
    for (const bool exact : {false, true}) {
      SharedRun equal(group, {.exact = exact}),
          unequal(group, {.exact = exact, .shares = {1, 0, 3}});
      equal.session.trainer.train(4);
      unequal.session.trainer.train(4);
      const int64_t own = std::array{8, 0, 24}[group.rank()];
      EXPECT_EQ(unequal.rows, (std::vector{own, own, own / 2, own}));
      EXPECT_TRUE(same_weights(unequal.net, equal.net));
      EXPECT_TRUE(!exact || unequal.weights() == equal.weights());

      nn::DataLoader held_out(as_dataset(net_rows(32, 2)), {.batch_size = 32});
      int64_t measured = 0;
      const dist::Totals totals =
          unequal.session.trainer.evaluate(held_out, [&](const nn::Batch& batch) {
            measured += batch.rows;
            return dist::Totals{{"rows", batch.rows}};
          });
      EXPECT_EQ(measured, own);
      EXPECT_EQ(totals.at("rows"), 32);
    }
  });
}

TEST(Shares, MistakesAreRefused) {
  on_ranks({2}, [](Group group) {
    const auto refused = [&](const dist::TrainerOptions& options, Phrases phrases) {
      return throws([&] { SharedRun(group, options); }, phrases);
    };
    EXPECT_TRUE(refused({.shares = {1, 2, 3}}, {"1,2,3", "the job has 2"}));
    EXPECT_TRUE(refused({.shares = {0, 0}}, {"not all 0"}));
    EXPECT_TRUE(refused({.shares = {-1, 2}}, {"-1,2", "from 0"}));
    EXPECT_TRUE(refused({.shares = {1, 2 + group.rank()}}, {"shares", "1,2", "1,3"}));
    EXPECT_TRUE(refused({.auto_shares = group.rank() == 0}, {"shares", "auto", "equal"}));
    EXPECT_TRUE(refused({.cuda_graph = true, .auto_shares = true}, {"CUDA graph", "Give numbers"}));

    SharedRun run(group, {.exact = true, .shares = {3, 1}});
    run.session.loader.set_shard({group.rank(), 2, 4, true});
    EXPECT_TRUE(throws([&] { run.session.trainer.train(1); }, {"this rank's", "Trainer's loader"}));
  });
}

// A rank sleeps until it has lost most of its rows, however loaded the machine is.
TEST(Shares, I6ASlowRankIsGivenFewerRowsAndTheBytesStay) {
  on_ranks({2}, [](Group group) {
    Notices notices;
    SharedRun run(group, {.exact = true, .auto_shares = true});
    if (group.rank() == 0) run.pause = std::chrono::milliseconds(5);
    const Tensor slow_rows = tensor<int64_t>({16});
    while (slow_rows.item<int>() > 8 && run.session.trainer.steps() < 400) {
      run.session.trainer.train(run.session.trainer.steps() + 3);  // An epoch.
      slow_rows.fill_(run.rows[run.rows.size() - 2]);
      group.broadcast(slow_rows, 0);
    }
    EXPECT_EQ(run.rows.front(), 16);
    EXPECT_LE(slow_rows.item<int>(), 8);
    EXPECT_TRUE(group.rank() != 0 || contains(notices.take(), {"the ranks now take"}));

    SharedRun equal(group, {.exact = true});
    equal.session.trainer.train(run.session.trainer.steps());
    EXPECT_TRUE(run.weights() == equal.weights());
  });
}

TEST(Shares, I6OtherProcessorsAndSharesGiveTheSameBytesAcrossAResume) {
  const TempDir folder;
  const std::string flags =
      "mlp --data synthetic --width 24 --batch 32 --exact --dropout 0.2 --clip 0.5 --optimizer "
      "adamw --device cpu --resume --steps ";
  const Outcome alone = run(train_command(flags + "8", folder / "alone"));
  ASSERT_EQ(alone.code, 0) << alone;

  const FreePort port;
  const Args mixed = train_command(flags + "4 --shares 3,1", folder / "mixed");
  Process old_machine(mixed, rank_env(1, 2, port, {{"LOCKSTEP_ISA", "baseline"}}));
  for (const Outcome& outcome : {run(mixed, rank_env(0, 2, port)), old_machine.wait()})
    ASSERT_EQ(outcome.code, 0) << outcome;
  const Outcome resumed = run(train_command(flags + "8 --shares auto --nproc 3", folder / "mixed"),
                              {{"LOCKSTEP_ISA", "baseline"}});
  ASSERT_EQ(resumed.code, 0) << resumed;
  EXPECT_FALSE(contains(resumed.err, {"last bits"}));
  EXPECT_TRUE(read_file(folder / "mixed" / "model.safetensors") ==
              read_file(folder / "alone" / "model.safetensors"));
}

TEST(Shares, TheFlagTakesOnlyAutoOrWholeNumbers) {
  const TempDir folder;
  for (const char* text : {"3,", "3,,1", "1.5,1", "-1,2", "0,0", "fast", "", "1,9999999"}) {
    const Outcome outcome =
        run(train_command("toy --data synthetic", folder / "out", {"--shares", text}));
    EXPECT_EQ(outcome.code, 2) << text << outcome;
    EXPECT_TRUE(contains(outcome.err, {"--shares"}));
  }
}

// The first release wrote the fixture after three of these steps. Never make it again. It holds the
// fingerprint of `synthetic`, and so of randn's bits.
TEST(Checkpoint, ARunWithOlderRoundingResumesWithANotice) {
  const TempDir folder;
  write_file(folder / "checkpoint.safetensors",
             read_file(fixture("checkpoint_v1_exact.safetensors")));
  const Outcome outcome = run(
      train_command("toy --data synthetic --exact --device cpu --steps 5 --resume", folder.path()));
  EXPECT_EQ(outcome.code, 0) << outcome;
  EXPECT_TRUE(contains(outcome.err, {"last bits will differ", "Resuming after step 3"}));
}

}  // namespace
}  // namespace lockstep::test
