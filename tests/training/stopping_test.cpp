// Every stop that can be caught saves, and a run writes over nobody's files.

#include <algorithm>
#include <csignal>

#include "tests/training/harness.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

const std::string kLongToy = "toy --data synthetic --exact --threads 1 --steps 1000000000 ";

int64_t steps_logged(const fs::path& run) {
  const std::string text = exists(run / "metrics.jsonl") ? read_file(run / "metrics.jsonl") : "";
  return std::count(text.begin(), text.end(), '\n');
}

int64_t step_saved(const fs::path& run) {
  const fs::path path = run / "checkpoint.safetensors";
  return exists(path) ? std::stoll(load_safetensors(path).metadata.at("step")) : -1;
}

bool is_under_way(const fs::path& run) {
  return eventually([&] { return steps_logged(run) > 0; });
}

std::map<fs::path, std::string> contents_of(const fs::path& folder) {
  std::map<fs::path, std::string> files;
  for (const auto& entry : fs::directory_iterator(folder)) files[entry] = read_file(entry);
  return files;
}

void expect_resumes_as_unbroken(const fs::path& stopped, const std::string& words) {
  const TempDir unbroken;
  for (const fs::path& folder : {stopped, unbroken.path()}) {
    const Outcome outcome = run(train_command(words + " --resume", folder));
    ASSERT_EQ(outcome.code, 0) << outcome;
  }
  EXPECT_EQ(read_file(stopped / "metrics.jsonl"), read_file(unbroken / "metrics.jsonl"));
  EXPECT_TRUE(read_file(stopped / "model.safetensors") ==
              read_file(unbroken / "model.safetensors"));
}

TEST(Stopping, H1_AClosedTerminalOrASchedulersWarningSaves) {
  for (const int number : {SIGHUP, SIGUSR2, SIGXCPU}) {
    for (const char* ranks : {"--nproc 1", "--nproc 2"}) {
      const TempDir folder;
      Process job(train_command(kLongToy + ranks, folder.path()));
      ASSERT_TRUE(is_under_way(folder.path()));
      job.signal(number);
      const Outcome outcome = job.wait();
      EXPECT_EQ(outcome.code, 128 + number) << outcome;
      EXPECT_EQ(step_saved(folder.path()), steps_logged(folder.path())) << outcome;
    }
  }
}

TEST(Stopping, H1_UnderNohupAClosedTerminalDoesNotStopTheRun) {
  const TempDir folder;
  Args command = train_command(kLongToy, folder.path());
  command.insert(command.begin(), {"sh", "-c", "trap '' HUP; exec \"$@\"", "sh"});
  Process job(command);
  ASSERT_TRUE(is_under_way(folder.path()));
  job.signal(SIGHUP);
  job.signal(SIGTERM);
  EXPECT_EQ(job.wait().code, 128 + SIGTERM);
}

TEST(Stopping, H1_ARunWhoseReaderHasGoneSaves) {
  for (const int way : {0, 1, 2}) {
    const TempDir folder;
    Args command =
        train_command(kLongToy + "--eval-every 5" + (way == 1 ? " --nproc 2" : ""), folder.path());
    if (way == 2) command.insert(command.begin(), {program("lockstep"), "run", "--nproc=2"});
    command.insert(command.begin(), {"sh", "-c", "\"$@\" 2>&1 | head -n 4", "sh"});
    const Outcome outcome = run(command);
    ASSERT_EQ(outcome.code, 0) << outcome;
    EXPECT_EQ(step_saved(folder.path()), steps_logged(folder.path())) << way << outcome;
  }
}

TEST(Stopping, H1_AStopOnAnEvaluationsStepLosesNoEvaluation) {
  const TempDir folder;
  const std::string words = "toy --data synthetic --exact --eval-every 1 --nproc 2 --steps ";
  Process job(train_command(words + "1000000000", folder.path()));
  ASSERT_TRUE(is_under_way(folder.path()));
  job.signal(SIGTERM);
  ASSERT_EQ(job.wait().code, 128 + SIGTERM);
  expect_resumes_as_unbroken(folder.path(), words + std::to_string(step_saved(folder.path()) + 2));
}

TEST(Stopping, H1_AKillWhileTheLastLineGetsItsEvaluationLosesNothing) {
  const std::string words = "toy --data synthetic --steps 3";
  for (const int past_the_cut : {0, 5, 15}) {
    const TempDir folder;
    ASSERT_EQ(run(train_command(words, folder.path())).code, 0);
    const std::string lines = read_file(folder / "metrics.jsonl");
    write_file(folder / "metrics.jsonl", lines.substr(0, lines.find(", \"test_") + past_the_cut));
    expect_resumes_as_unbroken(folder.path(), words);
  }
}

TEST(Stopping, H1_AStopDuringALongEvaluationSaves) {
  const TempDir folder;
  write_file(folder / "test.txt", std::string(30 << 20, 'a'));  // Hours of evaluation.
  const Args more{"--test-data", folder / "test.txt"};
  const std::string words =
      "gpt --data synthetic --layers 2 --width 64 --heads 2 --context 8 --batch 2 --nproc 2 "
      "--eval-every 3 --steps ";
  for (const char* steps : {"9", "3"}) {
    Process job(train_command(words + steps, folder / steps, more));
    ASSERT_TRUE(eventually([&] { return steps_logged(folder / steps) >= 2; })) << job.err();
    job.signal(SIGTERM);
    const Outcome outcome = job.wait();
    EXPECT_EQ(outcome.code, 128 + SIGTERM) << outcome;
    EXPECT_TRUE(contains(outcome.err, {"Stopped after step 3"}));
    EXPECT_EQ(step_saved(folder / steps), 3);
    EXPECT_EQ(steps_logged(folder / steps), 3);
  }
}

TEST(Stopping, H1_AnEvaluationThatFailsOnOneRankSavesAndThrowsOnAll) {
  on_ranks({1, 3}, [](Group group) {
    Net net;
    nn::SGD optimizer(net.parameters(), {.lr = 0.1});
    const fs::path folder = shared_folder() / std::to_string(group.world_size());
    Session session(net, optimizer, net_rows(24), 6, group,
                    [&](const nn::Batch& batch) { return net.loss(batch); },
                    {.checkpoint = folder / "checkpoint.safetensors"});
    session.trainer.train(4);
    nn::DataLoader held_out(as_dataset(net_rows(60)), {.batch_size = 6, .shuffle = false});
    int calls = 0;
    const auto measure = [&](const nn::Batch&) {
      if (group.rank() == group.world_size() - 1 && ++calls == 5) throw Error("no such label");
      return dist::Totals{{"pieces", 1}};
    };
    EXPECT_TRUE(throws([&] { session.trainer.evaluate_or_save(held_out, measure); },
                       {"no such label", group.rank() + 1 < group.world_size() ? "rank 2" : ""}));
    EXPECT_EQ(step_saved(folder), 4);
    EXPECT_EQ(session.trainer.evaluate_or_save(held_out, measure)->at("pieces"),
              10 * group.world_size());
  });
}

TEST(OutFolder, H6_ARunWhoseFolderWasMovedOrRemovedSparesTheRunThatTookItsName) {
  for (const bool is_moved : {true, false}) {
    const TempDir folder;
    const fs::path out = folder / "o";
    Process first(train_command(kLongToy + "--nproc 2", out));
    ASSERT_TRUE(is_under_way(out));
    is_moved ? fs::rename(out, folder / "moved") : void(fs::remove_all(out));
    ASSERT_EQ(run(train_command("toy --data synthetic --steps 3 --seed 2", out)).code, 0);
    const auto before = contents_of(out);

    first.signal(SIGTERM);
    const Outcome outcome = first.wait();
    EXPECT_EQ(outcome.code, 128 + SIGTERM) << outcome;
    EXPECT_TRUE(contents_of(out) == before);
    // Not every system can tell where an open file has gone.
    const bool followed = is_moved && step_saved(folder / "moved") > 0;
    const fs::path found = folder / (followed ? "moved" : "o.rescued-1");
    EXPECT_TRUE(contains(outcome.err, {"was moved, replaced", found.filename().string()}));
    EXPECT_EQ(step_saved(found), steps_logged(found));
    EXPECT_TRUE(exists(found / "model.safetensors"));
  }
}

TEST(OutFolder, H6_ResumeRefusesAFolderOfOtherThings) {
  for (const char* name : {"model.safetensors", "schema.json", "config.json", "metrics.jsonl"}) {
    const TempDir folder;
    write_file(folder / name, "{\"step\": 1, \"mine\": 1}\n");
    const auto before = contents_of(folder.path());
    const Outcome outcome =
        run(train_command("toy --data synthetic --steps 1 --resume --nproc 2", folder.path()));
    EXPECT_EQ(outcome.code, 2) << outcome;
    EXPECT_TRUE(contains(outcome.err, {name, "another --out"}));
    EXPECT_TRUE(contents_of(folder.path()) == before);
  }
}

TEST(HeldOutData, H7_RanksWithDifferentTestDataAreRefusedBeforeTheyTrain) {
  const TempDir folder;
  for (const int rank : {0, 1}) {
    std::string table = "x,y\n";
    for (int row = 0; row < 40; ++row)
      table += std::to_string(row % 10) + ((row % 10 > 4) == rank ? ",a\n" : ",b\n");
    write_file(folder / (std::to_string(rank) + ".csv"), table);
  }
  Args command =
      train_command("mlp --target y --width 4", folder / "o", {"--data", folder / "0.csv"});
  command.insert(command.begin(), {program("lockstep"), "run", "--nproc=2", "sh", "-c",
                                   R"(exec "$@" --test-data "$0/$RANK.csv")", folder.path()});
  const Outcome outcome = run(command);
  EXPECT_EQ(outcome.code, 2) << outcome;
  EXPECT_TRUE(contains(outcome.err, {"different runs", "test data: 40 rows"}));
  EXPECT_FALSE(exists(folder / "o"));
}

TEST(HeldOutData, H7_EvaluateRefusesLoadersThatDiffer) {
  on_ranks({2}, [](Group group) {
    Net net;
    nn::SGD optimizer(net.parameters(), {.lr = 0.1});
    Session session(net, optimizer, net_rows(24), 6, group,
                    [&](const nn::Batch& batch) { return net.loss(batch); });
    nn::DataLoader held_out(as_dataset(net_rows(12, group.rank())), {.batch_size = 6});
    const auto measure = [](const nn::Batch&) { return dist::Totals{}; };
    EXPECT_TRUE(throws([&] { session.trainer.evaluate(held_out, measure); },
                       {"data to evaluate: 12 rows", "the same data"}));
  });
}

}  // namespace
}  // namespace lockstep::test
