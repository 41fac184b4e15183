// toy_ddp, `lockstep train` and `lockstep bench step`, as a user runs them.

#include <algorithm>
#include <csignal>
#include <sstream>

#include "tests/training/harness.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

constexpr const char* kEndlessToy = "toy --data synthetic --steps 1000000000 ";

testing::AssertionResult succeeds(const Args& command) {
  const Outcome outcome = run(command);
  return outcome.code == 0 ? testing::AssertionSuccess() : testing::AssertionFailure() << outcome;
}

// Exit code 2, and one message.
testing::AssertionResult refused(const Args& command, Phrases phrases) {
  const Outcome outcome = run(command);
  const std::string_view first = *phrases.begin();
  if (outcome.code != 2 || outcome.err.find(first) != outcome.err.rfind(first)) {
    return testing::AssertionFailure() << outcome;
  }
  return contains(outcome.err, phrases);
}

std::map<std::string, std::string> files_in(const fs::path& folder) {
  std::map<std::string, std::string> files;
  for (const auto& entry : fs::directory_iterator(folder)) files[entry.path()] = read_file(entry);
  return files;
}

int64_t lines_in(const fs::path& path) {
  const std::string text = exists(path) ? read_file(path) : "";
  return std::count(text.begin(), text.end(), '\n');
}

TEST(ToyDdp, TrainsOnTwoRanksByDefault) {
  const Outcome outcome = run({program("toy_ddp"), "--device", "cpu"});
  EXPECT_EQ(outcome.code, 0) << outcome;
  EXPECT_TRUE(contains(
      outcome.out, {"Training ToyModel on rank 0 of 2\n", "Training ToyModel on rank 1 of 2\n",
                    "rank 1 on cpu: 20 rows, loss ", "Back end: shm", "replicas are identical"}));
}

TEST(ToyDdp, CopesWithFewerRowsThanRanks) {
  const Outcome outcome =
      run({program("toy_ddp"), "--nproc", "3", "--batch", "2", "--steps", "3", "--device", "cpu"});
  EXPECT_EQ(outcome.code, 0) << outcome;
  EXPECT_TRUE(contains(outcome.out, {"rank 2 on cpu: 0 rows\n", "replicas are identical"}));
}

TEST(TrainCommand, LearnsTheSyntheticSetAndReportsInJson) {
  const TempDir folder;
  const Outcome outcome = run(train_command(
      "mlp --data synthetic --width 32 --steps 60 --eval-every 25 --clip 5 --nproc 2 --json",
      folder / "run"));
  ASSERT_EQ(outcome.code, 0) << outcome;
  EXPECT_EQ(std::count(outcome.out.begin(), outcome.out.end(), '\n'), 1);
  EXPECT_TRUE(contains(outcome.out, {R"({"steps": 60, "loss": )",
                                     R"("ranks": 2, "backend": "shm", "device": "cpu")"}));
  EXPECT_GT(json_value(outcome.out, "test_accuracy"), 0.8);
  EXPECT_GT(json_value(outcome.out, "test_samples"), 0);

  std::istringstream metrics(read_file(folder / "run/metrics.jsonl"));
  int step = 0;
  for (std::string line; std::getline(metrics, line);) {
    EXPECT_EQ(json_value(line, "step"), ++step);
    EXPECT_GT(json_value(line, "grad_norm"), 0);
    EXPECT_EQ(bool(contains(line, {"test_accuracy"})), step % 25 == 0 || step == 60) << line;
  }
  EXPECT_EQ(step, 60);
}

TEST(TrainCommand, RefusesBadFlagsAndFilesWithOneMessageAndWritesNothing) {
  const TempDir folder;
  const fs::path out = folder / "run";
  const auto toy = [&](const std::string& words) {
    return train_command("toy --data synthetic " + words, out);
  };
  EXPECT_TRUE(refused(toy("--batch 0"), {"--batch"}));
  EXPECT_TRUE(refused(toy("--lr fast"), {"--lr"}));
  EXPECT_TRUE(refused(toy("--heads 2 --nproc 2"), {"--heads is for gpt"}));
  EXPECT_TRUE(refused(toy("--optimizer adam --momentum 0.9"), {"--momentum is for sgd"}));
  EXPECT_TRUE(refused(toy("--resume --overwrite"), {"choose one"}));
  EXPECT_TRUE(
      refused(train_command("mlp --data synthetic --width 9999999", out), {"parameters", "limit"}));
  EXPECT_TRUE(
      refused(train_command("mlp --nproc 2", out, {"--data", folder / "absent"}), {"absent"}));

  const fs::path data = folder / "data.safetensors";
  save_safetensors(data, {{"x", zeros({4, 3})}, {"y", tensor<int64_t>({0, 1, 1, 0})}});
  EXPECT_TRUE(refused(train_command("cnn", out, {"--data", data}), {"cnn takes images", "[3]"}));
  EXPECT_TRUE(refused(train_command("mlp --eval-every 2", out, {"--data", data}), {"--test-data"}));
  save_safetensors(data, {{"x", zeros({2, 3})}, {"y", tensor<int64_t>({0, -4})}});
  EXPECT_TRUE(refused(train_command("mlp", out, {"--data", data}), {"-4"}));
  EXPECT_FALSE(exists(out));
}

TEST(TrainCommand, TakesAModulePrefixAndListsAllOtherDifferences) {
  const TempDir folder;
  const NamedTensors weights{{"module.net1.weight", full({10, 10}, 0.25)},
                             {"module.net1.bias", zeros({10})},
                             {"module.net2.weight", ones({5, 10})},
                             {"module.net2.bias", zeros({5})}};
  const Args command = train_command("toy --data synthetic --steps 1 --lr 0 --overwrite --nproc 2",
                                     folder / "run", {"--init", folder / "init"});
  save_safetensors(folder / "init", weights);
  ASSERT_TRUE(succeeds(command));
  EXPECT_TRUE(same_bits(load_safetensors(folder / "run/model.safetensors").tensors["net1.weight"],
                        full({10, 10}, 0.25)));

  const auto before = files_in(folder / "run");
  save_safetensors(folder / "init", {{"net1.weight", zeros({10, 11})},
                                     {"net1.bias", zeros({10})},
                                     {"net2.weight", ones({5, 10})},
                                     {"surplus", zeros({1})}});
  EXPECT_TRUE(refused(command, {"surplus", "net1.weight", "[10, 11]", "net2.bias"}));
  EXPECT_TRUE(files_in(folder / "run") == before);
}

TEST(TrainCommand, StartsANewRunFromTheWeightsInACheckpoint) {
  for (const std::string model : {"toy", "gpt --width 8 --heads 2 --layers 1 --context 8"}) {
    const TempDir folder;
    const std::string words = model + " --data synthetic --steps 2";
    ASSERT_TRUE(succeeds(train_command(words, folder / "old")));
    const Args init{"--init", folder / "old/checkpoint.safetensors"};
    ASSERT_TRUE(succeeds(train_command(words + " --lr 0", folder / "new", init)));
    EXPECT_TRUE(read_file(folder / "new/model.safetensors") ==
                read_file(folder / "old/model.safetensors"));

    const auto before = files_in(folder / "old");
    EXPECT_TRUE(
        refused(train_command(words + " --overwrite", folder / "old", init), {"would delete"}));
    EXPECT_TRUE(files_in(folder / "old") == before);
  }
}

TEST(TrainCommand, KeepsARunUnlessToldToReplaceIt) {
  const TempDir folder;
  const auto toy = [&](const std::string& words) {
    return train_command("toy --data synthetic " + words, folder.path());
  };
  ASSERT_TRUE(succeeds(toy("--steps 5")));
  const auto before = files_in(folder.path());
  EXPECT_TRUE(
      refused(toy("--steps 9 --nproc 2"), {"already holds a run", "--resume", "--overwrite"}));
  EXPECT_TRUE(
      refused(toy("--steps 9 --resume --batch 8 --nproc 2"), {"batch size was 40, and is now 8"}));
  EXPECT_TRUE(refused(toy("--steps 9 --resume --width 8"), {"model was toy(", "width=8"}));
  EXPECT_TRUE(refused(toy("--steps 3 --resume"), {"already taken 5 steps"}));
  EXPECT_TRUE(files_in(folder.path()) == before);

  const Outcome finished = run(toy("--steps 5 --resume --json"));
  EXPECT_GT(json_value(finished.out, "loss"), 0) << finished;
  ASSERT_TRUE(succeeds(toy("--steps 2 --overwrite")));
  EXPECT_EQ(lines_in(folder / "metrics.jsonl"), 2);
  EXPECT_EQ(files_in(folder.path()).size(), before.size());
}

TEST(TrainCommand, ASignalToOneRankStopsAllAndTheRunResumesUnchanged) {
  const TempDir folder;
  const std::string flags = "toy --data synthetic --dropout 0.1 --momentum 0.9 --steps ";
  Ranks ranks(2, train_command(flags + "1000000000", folder / "stopped"));
  ASSERT_TRUE(eventually([&] { return lines_in(folder / "stopped/metrics.jsonl") > 0; }));
  ranks[1].signal(SIGTERM);
  for (const Outcome& outcome : ranks.wait()) EXPECT_EQ(outcome.code, 128 + SIGTERM) << outcome;

  const int64_t stopped_at = lines_in(folder / "stopped/metrics.jsonl");
  EXPECT_EQ(load_safetensors(folder / "stopped/checkpoint.safetensors").metadata.at("step"),
            std::to_string(stopped_at));
  const std::string rest =
      flags + std::to_string(stopped_at + 13) + " --nproc 2 --resume --eval-every 1000000000";
  for (const char* name : {"stopped", "unbroken"})
    ASSERT_TRUE(succeeds(train_command(rest, folder / name)));
  for (const char* file : {"model.safetensors", "checkpoint.safetensors", "metrics.jsonl"}) {
    EXPECT_TRUE(read_file(folder / "stopped" / file) == read_file(folder / "unbroken" / file))
        << file;
  }
}

TEST(TrainCommand, CtrlCSavesThroughTheLauncher) {
  const TempDir folder;
  Process job(train_command(std::string(kEndlessToy) + "--nproc 2", folder.path()));
  ASSERT_TRUE(eventually([&] { return lines_in(folder / "metrics.jsonl") > 0; }));
  job.signal(SIGINT);
  const Outcome outcome = job.wait();
  EXPECT_EQ(outcome.code, 128 + SIGINT) << outcome;
  EXPECT_TRUE(contains(outcome.err, {"Stopped after step", "--resume"}));
  EXPECT_TRUE(exists(folder / "checkpoint.safetensors"));
}

TEST(TrainCommand, ARankThatDiesEndsTheJob) {
  for (int victim : {0, 2}) {
    const TempDir folder;
    Ranks ranks(3, train_command(kEndlessToy, folder.path()));
    ASSERT_TRUE(eventually([&] { return lines_in(folder / "metrics.jsonl") > 0; }));
    ranks[victim].signal(SIGKILL);
    const Outcome survivor = ranks.wait()[1];
    EXPECT_EQ(survivor.code, 1) << survivor;
    EXPECT_TRUE(contains(survivor.err, {"rank " + std::to_string(victim)}));
  }
}

// Each rank leaves its process id in `folder`, and then becomes the trainer.
Args restarted_twice(const fs::path& folder, const Args& trainer) {
  Args command{program("lockstep"), "run", "--nproc", "3", "--max-restarts", "2", "--"};
  command.insert(command.end(), {"sh", "-c", R"(echo $$ > "$0/pid$RANK" && exec "$@")", folder});
  command.insert(command.end(), trainer.begin(), trainer.end());
  return command;
}

TEST(TrainCommand, TheLauncherCarriesARunThroughKilledRanksToTheBytesOfAnUnbrokenOne) {
  const TempDir folder;
  const std::string flags =
      "toy --data synthetic --exact --dropout 0.1 --optimizer adamw --eval-every 1000000000 "
      "--resume --steps ";
  const fs::path checkpoint = folder / "run/checkpoint.safetensors";
  const auto saved_step = [&] {
    return exists(checkpoint) ? std::stoll(load_safetensors(checkpoint).metadata.at("step")) : 0;
  };
  Process job(restarted_twice(
      folder.path(), train_command(flags + "1000000000 --checkpoint-every 20", folder / "run")));
  // Whether the job has restarted so often, and saved since.
  const auto gets_on = [&](int restarts) {
    const auto resumed = [&] {
      const std::string err = job.err();
      int count = 0;
      for (size_t at = 0; (at = err.find("Resuming after", at)) != err.npos; ++at) ++count;
      return count == restarts;
    };
    if (!eventually(resumed)) return false;
    return eventually([&, before = saved_step()] { return saved_step() > before; });
  };
  ASSERT_TRUE(gets_on(0)) << job.err();
  ASSERT_EQ(kill(std::stoi(read_file(folder / "pid2")), SIGKILL), 0);
  ASSERT_TRUE(gets_on(1)) << job.err();
  ASSERT_EQ(kill(std::stoi(read_file(folder / "pid0")), SIGKILL), 0);
  ASSERT_TRUE(gets_on(2)) << job.err();
  job.signal(SIGTERM);
  EXPECT_EQ(job.wait().code, 128 + SIGTERM) << job.err();
  EXPECT_EQ(saved_step(), lines_in(folder / "run/metrics.jsonl"));

  const std::string rest = flags + std::to_string(saved_step() + 5);
  for (const char* name : {"run", "unbroken"})
    ASSERT_TRUE(succeeds(train_command(rest, folder / name)));
  for (const char* file : {"model.safetensors", "checkpoint.safetensors", "metrics.jsonl"}) {
    EXPECT_TRUE(read_file(folder / "run" / file) == read_file(folder / "unbroken" / file)) << file;
  }
}

TEST(TrainCommand, RefusesToOverwriteItsCheckpointAtEachRestart) {
  const TempDir folder;
  const Outcome outcome =
      run(train_command("toy --data synthetic --overwrite --checkpoint-every 5", folder / "run"),
          {{"TORCHELASTIC_MAX_RESTARTS", "1"}});
  EXPECT_EQ(outcome.code, 2) << outcome;
  EXPECT_TRUE(contains(outcome.err, {"--max-restarts", "--resume"}));
}

TEST(TrainCommand, CountsOneOfAThingInTheSingular) {
  const TempDir folder;
  const Outcome outcome =
      run(train_command("toy --data synthetic --steps 1 --batch 1", folder.path()));
  EXPECT_TRUE(contains(outcome.err, {"1 step of 1 row on 1 rank "}));
  EXPECT_TRUE(outcome.out.starts_with("1 step; ")) << outcome;
}

TEST(TrainCommand, TwoRunsCannotShareAFolder) {
  const TempDir folder;
  Process first(train_command(kEndlessToy, folder.path()));
  ASSERT_TRUE(first.wait_for_output("Training toy"));
  first.signal(SIGSTOP);
  EXPECT_TRUE(refused(train_command("toy --data synthetic --overwrite", folder.path()),
                      {"another run is writing"}));
}

TEST(BenchStep, RefusesMoreRowsThanTheDataHas) {
  EXPECT_TRUE(
      refused({program("lockstep"), "bench", "step", "toy", "--rows", "16384"}, {"--rows"}));
}

TEST(BenchStep, ASteadyStepTakesNoMemoryFromTheSystem) {
  for (const char* mode : {"--micro-batch=20", "--exact"}) {
    const Outcome outcome = run({program("lockstep"), "bench", "step", "toy", "--nproc", "2",
                                 "--device", "cpu", "--seconds", "0.05", mode});
    ASSERT_EQ(outcome.code, 0) << outcome;
    EXPECT_GT(json_value(outcome.out, "median_ms"), 0);
    EXPECT_GT(json_value(outcome.out, "peak_rss_mib"), 0);
    EXPECT_EQ(json_value(outcome.out, "parameters"), 165);
    EXPECT_EQ(json_value(outcome.out, "system_allocations"), 0);
  }
}

}  // namespace
}  // namespace lockstep::test
