// --epochs auto, and the scores of regression.

#include <fmt/format.h>

#include <cmath>
#include <csignal>
#include <sstream>

#include "tests/training/harness.h"

namespace lockstep::test {
namespace {

class EpochsAuto : public testing::Test {
 protected:
  // Few and noisy rows, so that the held-out loss soon rises again.
  EpochsAuto() {
    Generator random(7);
    const auto draw = [&] { return static_cast<double>(random.next() % 2001) / 1000 - 1; };
    for (const char* name : {"train.csv", "test.csv"}) {
      std::string text = "a,b,c,y\n";
      test_targets_.clear();
      for (int row = 0; row < 40; ++row) {
        const double a = draw(), b = draw(), c = draw();
        test_targets_.push_back(std::round(500 + 100 * a + 80 * draw()) + 0.5);
        text += fmt::format("{:.4f},{:.4f},{:.4f},{}\n", a, b, c, test_targets_.back());
      }
      write_file(folder_ / name, text);
    }
  }

  Args command(const std::string& out, const std::string& words) const {
    return train_command("mlp --target y --width 16 --lr 0.02 --batch 16 --json " + words,
                         folder_ / out,
                         {"--data", folder_ / "train.csv", "--test-data", folder_ / "test.csv"});
  }
  std::string result(const std::string& out, const std::string& words) const {
    const Outcome outcome = run(command(out, words));
    EXPECT_EQ(outcome.code, 0) << outcome;
    return outcome.out;
  }
  bool same_files(const std::string& first, const std::string& second,
                  const std::string& name) const {
    return read_file(folder_ / first / name) == read_file(folder_ / second / name);
  }

  TempDir folder_;
  std::vector<double> test_targets_;
};

TEST_F(EpochsAuto, StopsWhenTheLossStopsFallingAndKeepsTheBestWeights) {
  const std::string json = result("auto", "--epochs auto --patience 6");
  const double best_step = json_value(json, "best_step");
  EXPECT_EQ(json_value(json, "steps"), best_step + 6 * 3);

  double lowest = INFINITY, lowest_at = 0;
  std::istringstream metrics(read_file(folder_ / "auto/metrics.jsonl"));
  for (std::string line; std::getline(metrics, line);) {
    if (!contains(line, {"test_loss"}) || json_value(line, "test_loss") >= lowest) continue;
    lowest = json_value(line, "test_loss");
    lowest_at = json_value(line, "step");
  }
  EXPECT_EQ(lowest_at, best_step);
  EXPECT_EQ(lowest, json_value(json, "test_loss"));

  result("fixed", fmt::format("--optimizer adamw --steps {}", best_step));
  EXPECT_TRUE(same_files("auto", "fixed", "model.safetensors"));
}

TEST_F(EpochsAuto, GivesOneResultAtAnyRankCountAndAcrossAResume) {
  const std::string flags = "--epochs auto --patience 6 --exact ";
  const std::string json = result("one", flags);
  const double best_step = json_value(json, "best_step");
  result("three", flags + "--nproc 3");
  // The first part ends after the best step, so only the checkpoint knows those weights.
  result("parts", flags + fmt::format("--nproc 2 --steps {}", best_step + 6));
  result("parts", flags + "--resume");
  const std::string finished = result("parts", flags + "--resume --nproc 2");
  EXPECT_EQ(json_value(finished, "steps"), json_value(json, "steps"));
  EXPECT_EQ(json_value(finished, "test_loss"), json_value(json, "test_loss"));
  for (const char* name : {"model.safetensors", "checkpoint.safetensors", "metrics.jsonl"})
    EXPECT_TRUE(same_files("one", "three", name) && same_files("one", "parts", name)) << name;
}

TEST_F(EpochsAuto, AStoppedRunLeavesItsBestWeightsAndGoesOn) {
  result("whole", "--epochs auto --patience 30");
  Process endless(command("stopped", "--epochs auto --patience 1000000 --steps 1000000000"));
  ASSERT_TRUE(endless.wait_for_output("step 102:"));
  endless.signal(SIGINT);
  EXPECT_EQ(endless.wait().code, 128 + SIGINT);
  EXPECT_TRUE(same_files("whole", "stopped", "model.safetensors"));
  result("stopped", "--epochs auto --patience 30 --steps 1000000000 --resume");
  EXPECT_TRUE(same_files("whole", "stopped", "model.safetensors"));
}

TEST_F(EpochsAuto, ScoresRegressionInTheTargetsOwnUnits) {
  const std::string json = result("run", "--epochs auto --patience 3");
  std::istringstream lines(
      run({program("lockstep"), "predict", folder_ / "run", "--data", folder_ / "test.csv"}).out);
  lines.ignore(100, '\n');
  double mean = 0, errors = 0, squares = 0;
  for (double y : test_targets_) mean += y / 40;
  for (double y : test_targets_) {
    double predicted = NAN;
    lines >> predicted;
    errors += (predicted - y) * (predicted - y);
    squares += (mean - y) * (mean - y);
  }
  EXPECT_NEAR(json_value(json, "test_rmse"), std::sqrt(errors / 40), 1e-3);
  EXPECT_NEAR(json_value(json, "test_r2"), 1 - errors / squares, 1e-5);
  EXPECT_TRUE(contains(read_file(folder_ / "run/metrics.jsonl"), {"test_rmse", "test_r2"}));
}

TEST_F(EpochsAuto, NeedsHeldOutRowsAndChangesNoOtherDefault) {
  const auto told = [&](const std::string& words, const char* data = "train.csv") {
    return run(train_command("mlp --width 4 --overwrite " + words, folder_ / "run",
                             {"--data", folder_ / data}))
        .err;
  };
  EXPECT_TRUE(contains(told("--target y"), {"1 step of 128 rows"}));
  EXPECT_TRUE(contains(told("--target y --epochs auto --steps 2"), {"Up to 2 steps of 32 rows"}));
  EXPECT_TRUE(contains(told("--target y --epochs auto --holdout 0"), {"held-out", "--holdout"}));
  EXPECT_TRUE(contains(told("--epochs auto --schedule cosine"), {"Add --steps"}));
  EXPECT_TRUE(contains(told("--patience 3"), {"goes with --epochs auto"}));
  EXPECT_TRUE(contains(told("--epochs many"), {"a whole number or auto"}));

  save_safetensors(folder_ / "a.safetensors", {{"x", zeros({10, 2})}, {"y", ones({10})}});
  EXPECT_TRUE(contains(told("--epochs auto --steps 2", "a.safetensors"), {"8 rows", "2 held out"}));
}

}  // namespace
}  // namespace lockstep::test
