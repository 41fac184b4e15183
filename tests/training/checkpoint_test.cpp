#ifndef _WIN32
#include <sys/resource.h>
#endif

#include <csignal>

#include "tests/training/harness.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

#ifdef _WIN32
constexpr int kStops[] = {SIGTERM, SIGINT, 0};
#else
constexpr int kStops[] = {SIGTERM, SIGUSR1, SIGINT, 0};
#endif

struct RunSettings {
  bool exact = true;
  int64_t batch = 10;
  uint64_t seed = 0, data = 1;
  int64_t every = 0;
};

// With shuffling, prefetching, dropout, a schedule and AdamW: all that has a position or a state.
struct SavedRun {
  SavedRun(Group group, const std::string& name, const RunSettings& settings = {})
      // Other ranks get a path that leads nowhere, as on a machine of their own.
      : path(shared_folder() / (group.rank() == 0 ? name : "elsewhere/" + name)),
        loader(as_dataset(net_rows(33, settings.data)),
               {.batch_size = settings.batch, .seed = settings.seed, .workers = 2}),
        trainer(model, optimizer, loader, group,
                [this](const nn::Batch& batch) { return model.loss(batch); },
                {.micro_batch = 2,
                 .exact = settings.exact,
                 .schedule = nn::cosine_schedule(20, 3),
                 .seed = settings.seed,
                 .checkpoint = path,
                 .checkpoint_every = settings.every,
                 .stop_on_signals = true,
                 .on_step =
                     [this](const dist::StepReport& report) {
                       losses[report.step] = report.loss;
                       if (after_step) after_step(report.step);
                     },
                 .before_save = [this] { ++saves; }}) {}

  std::string weights() const { return serialize_safetensors(model.state_dict()); }

  fs::path path;
  Net model{0.2};
  nn::AdamW optimizer{model.parameters(), {.lr = 0.03}};
  nn::DataLoader loader;
  std::map<int64_t, double> losses;
  std::function<void(int64_t)> after_step;
  int saves = 0;
  dist::Trainer trainer;
};

TEST(Checkpoint, SevenStepsAndThirteenMoreGiveTheBitsOfTwenty) {
  on_ranks({2}, [](Group group) {
    for (bool exact : {false, true}) {
      const std::string name = exact ? "exact" : "ordinary";
      SavedRun unbroken(group, "unused", {.exact = exact});
      unbroken.trainer.train(20);
      SavedRun first(group, name, {.exact = exact, .every = 7});
      EXPECT_FALSE(first.trainer.resume());
      first.trainer.train(9);
      SavedRun second(group, name, {.exact = exact});
      ASSERT_TRUE(second.trainer.resume());
      EXPECT_EQ(second.trainer.steps(), 7);
      second.trainer.train(20);
      EXPECT_EQ(second.losses.size(), 13u);
      EXPECT_TRUE(second.weights() == unbroken.weights());
    }
  });
}

TEST(Checkpoint, ResumesAtAnotherWorldSize) {
  on_ranks({4, 3, 1}, [](Group group) {
    for (bool exact : {false, true}) {
      SavedRun run(group, exact ? "exact" : "ordinary", {.exact = exact});
      SavedRun unbroken(group, "unbroken", {.exact = exact});
      EXPECT_EQ(run.trainer.resume(), group.world_size() != 4);
      run.trainer.train(run.trainer.steps() + 6);
      run.trainer.save();
      unbroken.trainer.train(run.trainer.steps());
      unbroken.trainer.save();
      for (const auto& [step, loss] : run.losses) EXPECT_NEAR(loss, unbroken.losses[step], 1e-5);
      if (exact && group.rank() == 0) {
        EXPECT_TRUE(read_file(run.path) == read_file(unbroken.path));
      }
    }
  });
}

TEST(Checkpoint, KeepsRatesSetByHandAndTheStateOfParametersThawedOnTheWay) {
  on_ranks({2}, [](Group group) {
    const auto freeze = [](SavedRun& run, bool frozen) {
      run.model.fc1.weight.requires_grad_(!frozen);
    };
    SavedRun first(group, "staged", {.every = 6}), second(group, "staged");
    freeze(first, true);
    first.trainer.train(3);
    freeze(first, false);
    first.trainer.train(6);
    first.optimizer.set_lr(0.1 / 7);  // After that step's own save.
    first.trainer.save();
    first.trainer.train(9);

    freeze(second, true);
    ASSERT_TRUE(second.trainer.resume());
    EXPECT_FALSE(second.model.fc1.weight.requires_grad());
    freeze(second, false);
    second.trainer.train(9);
    EXPECT_TRUE(second.weights() == first.weights());
  });
}

TEST(Checkpoint, BatchesThatWereTakenAheadComeAgain) {
  on_ranks({2}, [](Group group) {
    SavedRun first(group, "ahead"), second(group, "ahead");
    const auto one = first.loader.next_micro_batches(), two = first.loader.next_micro_batches();
    first.trainer.train_on(one);
    first.trainer.save();
    first.trainer.train_on(two);
    ASSERT_TRUE(second.trainer.resume());
    second.trainer.train(2);
    EXPECT_TRUE(second.weights() == first.weights());
  });
}

TEST(Checkpoint, APathIsMadeOrRefusedBeforeTheFirstStep) {
  on_ranks({2}, [](Group group) {
    SavedRun(group, "new/folder/saved", {.every = 1}).trainer.train(1);
    EXPECT_TRUE(exists(shared_folder() / "new/folder/saved"));
    for (const char* name : {"new/folder", "new/folder/saved/below"}) {
      SavedRun run(group, name);
      EXPECT_TRUE(throws([&] { run.trainer.train(3); }, {"cannot be saved", name}));
      EXPECT_EQ(run.trainer.steps(), 0);
    }
  });
}

TEST(Checkpoint, AStopOnOneRankOrAllIsAgreedAndSavesOnce) {
  on_ranks({3}, [](Group group) {
    // With 10 rows in exact mode every rank has work; with 2, rank 2 has only its vote to give.
    for (const RunSettings& settings : {RunSettings{.exact = false}, {}, {.batch = 2}}) {
      for (int signal : kStops) {
        SavedRun run(group, "stopped", settings);
        run.after_step = [&](int64_t step) {
          if (step != 4 || (group.rank() != 2 && signal != SIGINT)) return;
          signal == 0 ? run.trainer.request_stop() : void(std::raise(signal));
        };
        EXPECT_FALSE(run.trainer.train(20));
        EXPECT_EQ(run.trainer.steps(), 5);
        EXPECT_EQ(run.trainer.stop_signal(), signal);
        EXPECT_EQ(run.saves, 1);
        EXPECT_TRUE(run.trainer.train(7));
        EXPECT_TRUE(run.trainer.resume() && run.trainer.steps() == 5);
      }
    }
    EXPECT_EQ(std::signal(SIGTERM, SIG_DFL), SIG_DFL);
  });
}

#ifndef _WIN32
TEST(Checkpoint, AFullDiskFailsOnEveryRankAndLeavesTheOldFileWhole) {
  on_ranks({2}, [](Group group) {
    SavedRun run(group, "full");
    run.trainer.train(3);
    run.trainer.save();
    const std::string old = read_file(shared_folder() / "full");
    run.trainer.train(5);

    std::signal(SIGXFSZ, SIG_IGN);
    rlimit roomy{};
    getrlimit(RLIMIT_FSIZE, &roomy);
    for (size_t room : {size_t{0}, size_t{9}, old.size() / 2, old.size() - 1}) {
      const rlimit tight{room, roomy.rlim_max};
      setrlimit(RLIMIT_FSIZE, &tight);
      const testing::AssertionResult failed = throws([&] { run.trainer.save(); }, {"full"});
      setrlimit(RLIMIT_FSIZE, &roomy);
      EXPECT_TRUE(failed);
      EXPECT_TRUE(read_file(shared_folder() / "full") == old);
    }
    EXPECT_TRUE(run.trainer.resume() && run.trainer.steps() == 3);
  });
}
#endif

TEST(Checkpoint, RefusesAnotherRunAndNamesTheDifference) {
  on_ranks({2}, [](Group group) {
    SavedRun(group, "saved", {.every = 2}).trainer.train(2);
    const std::string saved = read_file(shared_folder() / "saved");
    const auto refuses = [&](const RunSettings& settings, Phrases phrases) {
      SavedRun run(group, "saved", settings);
      const std::string before = run.weights();
      EXPECT_TRUE(throws([&] { run.trainer.resume(); }, phrases));
      EXPECT_THROW(run.trainer.resume(), InputError);
      EXPECT_TRUE(run.weights() == before && run.trainer.steps() == 0);
    };
    refuses({.batch = 12}, {"batch size was 10, and is now 12"});
    refuses({.seed = 5}, {"seed was 0, and is now 5"});
    refuses({.data = 2}, {"dataset was 33 rows"});
    refuses({.exact = false}, {"exact mode was on", "now off"});
    EXPECT_TRUE(read_file(shared_folder() / "saved") == saved);
  });
}

TEST(Checkpoint, NoTruncatedOrAlteredFileChangesTheRun) {
  on_ranks({1}, [](Group group) {
    SavedRun(group, "saved", {.every = 2}).trainer.train(2);
    SavedRun run(group, "saved");
    const std::string intact = read_file(run.path), fresh = run.weights();
    for (size_t at = 0; at < intact.size(); at += 7) {
      std::string altered = intact;
      altered[at] = static_cast<char>(altered[at] ^ 1);
      for (const std::string& bytes : {intact.substr(0, at), altered}) {
        write_file(run.path, bytes);
        ASSERT_THROW(run.trainer.resume(), InputError) << "byte " << at;
      }
    }
    EXPECT_TRUE(run.weights() == fresh);

    Safetensors newer = parse_safetensors(Bytes::copy_of(intact), "the checkpoint");
    newer.metadata["checkpoint_version"] = "3";
    save_safetensors(run.path, newer.tensors, newer.metadata);
    EXPECT_TRUE(throws([&] { run.trainer.resume(); }, {"format version 3", "newer"}));
    save_safetensors(run.path, run.model.state_dict());
    EXPECT_TRUE(throws([&] { run.trainer.resume(); }, {"no checkpoint"}));
  });
}

}  // namespace
}  // namespace lockstep::test
