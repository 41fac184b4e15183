// What `lockstep train` computes: PyTorch's weights, and the same bytes however it is run.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <csignal>
#include <random>
#include <thread>

#include "tests/training/harness.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

// Narrow enough for tests/fixtures/training.safetensors, which make_training.py writes.
const std::map<std::string, std::string> kNarrowModels = {
    {"toy", "toy "}, {"mlp", "mlp --width 16 "}, {"cnn", "cnn --width 16 --channels 4 "}};
const std::string kMomentumFlags = "--optimizer sgd --lr 0.05 --momentum 0.9 ";
const std::string kEverythingOn = "--dropout 0.2 --clip 0.5 --optimizer adamw --warmup 3 ";

NamedTensors pytorch_tensors(const std::string& prefix) {
  NamedTensors found;
  for (const auto& [name, value] : load_safetensors(fixture("training.safetensors")).tensors) {
    if (name.starts_with(prefix + "/")) found.set(name.substr(prefix.size() + 1), value);
  }
  return found;
}

// The fixture's 149 rows, which make nine batches of 16 and one of 5, and its starting weights.
class FixtureRuns {
 public:
  explicit FixtureRuns(const std::string& model) : model_(model) {
    save_safetensors(folder_ / "data.safetensors",
                     pytorch_tensors(model == "toy" ? "numbers" : "images"));
    save_safetensors(folder_ / "start.safetensors", pytorch_tensors(model + "/start"));
  }
  fs::path out() const { return folder_ / "out"; }

  // Leaves the run in out(), to be resumed.
  void begin(const std::string& flags, Args launcher = {}) const {
    for (const std::string& word : train_command(
             kNarrowModels.at(model_) + "--batch 16 " + flags, out(),
             {"--data", folder_ / "data.safetensors", "--init", folder_ / "start.safetensors"})) {
      launcher.push_back(word);
    }
    const Outcome outcome = run(launcher);
    EXPECT_EQ(outcome.code, 0) << flags << outcome;
  }

  // The bytes of model.safetensors.
  std::string train(const std::string& flags, const Args& launcher = {}) const {
    begin(flags, launcher);
    std::string bytes = read_file(out() / "model.safetensors");
    fs::remove_all(out());
    return bytes;
  }

 private:
  std::string model_;
  TempDir folder_;
};

NamedTensors weights_in(const std::string& bytes) {
  return parse_safetensors(Bytes::copy_of(bytes), "model.safetensors").tensors;
}

// The largest, over the tensors, of the difference's norm relative to the expected one's.
double distance(const std::string& bytes, const NamedTensors& expected) {
  const NamedTensors actual = weights_in(bytes);
  EXPECT_EQ(actual.size(), expected.size());
  double largest = 0;
  for (const auto& [name, value] : expected) {
    const double share =
        std::sqrt(sum(pow(actual[name] - value, 2)).item() / sum(pow(value, 2)).item());
    if (std::isnan(share) || share > largest) largest = share;
  }
  return largest;
}

class EachModel : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(Train, EachModel, testing::Values("toy", "mlp", "cnn"),
                         [](const auto& model) { return model.param; });

TEST_P(EachModel, EndsAtPyTorchsWeightsOnOneToFourRanks) {
  const FixtureRuns runs(GetParam());
  const std::pair<std::string, std::string> recipes[] = {
      {"plain", "--optimizer sgd --lr 0.01 --momentum 0 "}, {"momentum", kMomentumFlags}};
  for (const auto& [name, flags] : recipes) {
    for (int ranks = 1; ranks <= 4; ++ranks) {
      const std::string bytes = runs.train(flags + "--no-shuffle --nproc " + std::to_string(ranks));
      EXPECT_LT(distance(bytes, pytorch_tensors(GetParam() + "/" + name)), 1e-5) << name << ranks;
    }
  }
  EXPECT_LT(
      distance(
          runs.train(
              "--optimizer adamw --lr 0.001 --clip 0.3 --no-shuffle --nproc 2 --micro-batch 3"),
          pytorch_tensors(GetParam() + "/adamw")),
      3e-4);
}

TEST_P(EachModel, ExactModeGivesTheSameBytesHoweverItIsRun) {
  const FixtureRuns runs(GetParam());
  const std::string flags = kEverythingOn + "--exact --micro-batch 3 --steps 12 ";
  const std::string alone = runs.train(flags + "--threads 1");
  for (const char* backend : {"tcp", "shm"}) {
    for (const char* ranks : {"2", "3", "4", "5", "8"}) {
      EXPECT_TRUE(runs.train(flags + "--nproc " + ranks + " --backend " + backend) == alone)
          << ranks << backend;
    }
  }
  for (const char* variant :
       {"--threads 3", "--nproc 2 --threads 2 --bucket-mb 0.001", "--nproc 3 --algorithm ring"}) {
    EXPECT_TRUE(runs.train(flags + variant) == alone) << variant;
  }
  runs.begin(kEverythingOn + "--exact --micro-batch 3 --steps 7 --nproc 4");
  EXPECT_TRUE(runs.train(flags + "--resume --nproc 3") == alone);
}

TEST(TrainResults, ExactModeGivesTheSameBytesWithBcube) {
  const FixtureRuns runs("mlp");
  const std::string flags = kEverythingOn + "--exact --micro-batch 1 --steps 4 --algorithm ";
  const std::string with_ring = runs.train(flags + "ring --nproc 3");
  for (int ranks = 1; ranks <= 12; ++ranks) {
    EXPECT_TRUE(runs.train(flags + "bcube --nproc " + std::to_string(ranks)) == with_ring) << ranks;
  }
}

TEST(TrainResults, ExactModeGivesTheSameBytesAtFullSizeWithThreads) {
  const TempDir folder;
  for (const std::string model : {"mlp", "cnn"}) {
    std::vector<std::string> results;
    const nn::Batch images{{{"x", rand({40, 1, 28, 28})}, {"y", randint(0, 10, {40})}}};
    save_safetensors(folder / "images.safetensors", images);
    for (const char* how : {"--threads 1", "--threads 3", "--nproc 3 --threads 2"}) {
      const Outcome outcome = run(train_command(
          model + " --exact --batch 24 --micro-batch 8 --overwrite " + kEverythingOn + how,
          folder / "out", {"--data", folder / "images.safetensors"}));
      ASSERT_EQ(outcome.code, 0) << outcome;
      results.push_back(read_file(folder / "out/model.safetensors"));
      EXPECT_TRUE(results.back() == results.front()) << model << how;
    }
  }
}

TEST(TrainResults, ExactModeGivesTheSameBytesOverMpi) {
  const std::optional<std::string> mpirun = find_tool("mpirun");
  if (!mpirun || !contains(run({*mpirun, "--version"}).out, {"Open MPI"}))
    GTEST_SKIP() << "Open MPI is not installed";
  const auto launcher = [&](const char* ranks) {
    // Open MPI leaks.
    return Args{*mpirun,
                "--allow-run-as-root",
                "--oversubscribe",
                "--mca",
                "btl",
                "self,vader",
                "-x",
                "ASAN_OPTIONS=detect_leaks=0",
                "-np",
                ranks};
  };
  Args probe = launcher("1");
  probe.insert(probe.end(), {program("toy_ddp"), "--backend", "mpi", "--device", "cpu"});
  if (const Outcome outcome = run(probe); outcome.code == 2)
    GTEST_SKIP() << "this build has no MPI: " << outcome.err;

  const std::string flags = kEverythingOn + "--exact --micro-batch 3 --steps 12 ";
  for (const auto& [model, counts] :
       std::map<std::string, Args>{{"toy", {"2", "8"}}, {"mlp", {"3", "4"}}, {"cnn", {"5"}}}) {
    const FixtureRuns runs(model);
    const std::string alone = runs.train(flags);
    for (const std::string& ranks : counts) {
      EXPECT_TRUE(runs.train(flags + "--backend mpi", launcher(ranks.c_str())) == alone)
          << model << ranks;
    }
  }
}

TEST(TrainResults, TheOrdinaryModeRepeatsItsBytesAndOtherWorldSizesAgreeToRounding) {
  const FixtureRuns runs("mlp");
  const std::string flags = kMomentumFlags + "--dropout 0.2 --epochs 2 --nproc ";
  const std::string first = runs.train(flags + "3");
  EXPECT_TRUE(runs.train(flags + "3") == first);
  EXPECT_LT(distance(runs.train(flags + "1"), weights_in(first)), 1e-5);
  EXPECT_LT(distance(runs.train(flags + "4"), weights_in(first)), 1e-5);
}

// Format version 1 wrote the fixture after six of these steps. Never make it again.
TEST(TrainResults, ACheckpointOfTheFirstFormatStillResumes) {
  const FixtureRuns runs("toy");
  fs::create_directory(runs.out());
  fs::copy_file(fixture("checkpoint_v1.safetensors"), runs.out() / "checkpoint.safetensors");
  save_safetensors(runs.out() / "../start.safetensors",
                   pytorch_tensors("toy/plain"));  // Not to be used.
  EXPECT_LT(distance(runs.train(kMomentumFlags + "--no-shuffle --resume --nproc 2"),
                     pytorch_tensors("toy/momentum")),
            1e-5);
}

// Kills a random rank 20 times, soon after the job has saved, and resumes at a random world size.
void expect_kills_to_change_nothing(const std::string& flags, const std::string& data,
                                    int most_ms) {
  const TempDir folder;
  const auto command = [&](const char* name, int64_t steps) {
    return train_command(
        flags + " --exact --resume --eval-every 1000000 --steps " + std::to_string(steps),
        folder / name, {"--data", data});
  };
  const auto saved_step = [&]() -> int64_t {
    const fs::path path = folder / "killed/checkpoint.safetensors";
    return exists(path) ? std::stoll(load_safetensors(path).metadata.at("step")) : 0;
  };
  std::mt19937 random(7);
  for (int kill = 0; kill < 20; ++kill) {
    const int world_size = 1 + static_cast<int>(random() % 5);
    const int64_t before = saved_step();
    Ranks ranks(world_size, command("killed", 1'000'000));
    ASSERT_TRUE(eventually([&] { return saved_step() > before || !ranks[0].running(); }));
    ASSERT_TRUE(ranks[0].running()) << ranks[0].err();
    std::this_thread::sleep_for(std::chrono::microseconds(random() % (1000u * most_ms)));
    ranks[kill % 2 == 0 ? 0 : static_cast<int>(random() % world_size)].signal(SIGKILL);
    ranks.wait();
  }

  const int64_t steps = saved_step() + 10;
  for (const Outcome& outcome : Ranks(2, command("killed", steps)).wait())
    ASSERT_EQ(outcome.code, 0) << outcome;
  Args unbroken = command("unbroken", steps);
  *(std::find(unbroken.begin(), unbroken.end(), "--checkpoint-every") + 1) = "0";
  ASSERT_EQ(run(unbroken).code, 0);
  for (const char* file : {"model.safetensors", "checkpoint.safetensors", "metrics.jsonl"}) {
    EXPECT_TRUE(read_file(folder / "killed" / file) == read_file(folder / "unbroken" / file))
        << file;
  }
}

// With a checkpoint at every step, most kills land within a save.
TEST(TrainResults, KillsWhileSavingChangeNothing) {
  expect_kills_to_change_nothing("toy --checkpoint-every 1 " + kEverythingOn, "synthetic", 10);
}

class SlowFashionMnist : public testing::Test {
 protected:
  void SetUp() override {
    const auto variable = [](const char* name) {
      return std::getenv(name) ? std::getenv(name) : "";
    };
    for (const fs::path& folder :
         {fs::path("/usr/share/datasets"), fs::path(variable("XDG_CACHE_HOME")) / "lockstep",
          fs::path(variable("HOME")) / ".cache/lockstep"}) {
      data_ = folder / "fashion-mnist";
      if (nn::has_idx_split(data_, nn::Split::test)) return;
    }
    GTEST_SKIP() << "Fashion-MNIST is not installed: run ./dev data";
  }
  void expect_accuracy(const std::string& flags, double at_least) const {
    const TempDir folder;
    const Outcome outcome =
        run(train_command(flags + " --nproc 2 --json", folder.path(), {"--data", data_}), {}, 800);
    ASSERT_EQ(outcome.code, 0) << outcome;
    EXPECT_EQ(json_value(outcome.out, "test_samples"), 10'000);
    EXPECT_GE(json_value(outcome.out, "test_accuracy"), at_least);
  }

  std::string data_;
};

TEST_F(SlowFashionMnist, MlpReaches85PercentInFiveEpochs) {
  expect_accuracy("mlp --epochs 5", 0.85);
}

TEST_F(SlowFashionMnist, CnnReaches87PercentInOneEpoch) { expect_accuracy("cnn", 0.87); }

TEST_F(SlowFashionMnist, TwentyKillsChangeNothing) {
  expect_kills_to_change_nothing("mlp --checkpoint-every 5 " + kEverythingOn, data_, 300);
}

}  // namespace
}  // namespace lockstep::test
