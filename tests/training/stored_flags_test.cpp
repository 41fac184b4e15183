// --resume takes the flags that it is not given from the run's folder.

#include <csignal>

#include "tests/training/harness.h"

namespace lockstep::test {
namespace {

class BareResume : public testing::Test {
 protected:
  BareResume() {
    std::filesystem::create_directories(folder_ / "project/elsewhere");
    std::string text = "id,a,\"b, c\",-y\n";
    for (int row = 0; row < 30; ++row)
      text +=
          std::to_string(row) + "," + std::to_string(row * 7 % 11) + ",1," + "pq"[row % 2] + "\n";
    write_file(folder_ / "project/my table.csv", text);
  }

  // `lockstep train`, in a working directory.
  Args in(const std::string& directory, const Args& flags) const {
    Args command = {
        "sh", "-c", "cd \"$0\" && exec \"$@\"", folder_ / directory, program("lockstep"), "train"};
    command.insert(command.end(), flags.begin(), flags.end());
    return command;
  }
  Args start(const std::string& out, const std::string& steps) const {
    return in("project", {"mlp",     "--data",   "my table.csv", "--target=-y", "--ignore",
                          "id",      "--ignore", "\"b, c\"",     "--width",     "4",
                          "--batch", "8",        "--exact",      "--device",    "cpu",
                          "--nproc", "2",        "--overwrite",  "--steps",     steps,
                          "--out",   out});
  }
  std::string weights(const std::string& out) const {
    return read_file(folder_ / out / "model.safetensors");
  }

  TempDir folder_;
};

TEST_F(BareResume, GoesOnFromAnyDirectoryWithTheFlagsOfTheStart) {
  Process first(start("run", "1000000000"));
  ASSERT_TRUE(first.wait_for_output("on 2 ranks"));
  first.signal(SIGINT);
  ASSERT_EQ(first.wait().code, 128 + SIGINT);

  Process second(in("project/elsewhere", {"--resume", "--out", "../run"}));
  ASSERT_TRUE(second.wait_for_output("Resuming after step")) << second.wait();
  second.signal(SIGINT);
  const Outcome outcome = second.wait();
  EXPECT_EQ(outcome.code, 128 + SIGINT);
  EXPECT_TRUE(contains(outcome.err, {"1000000000 steps of 8 rows on 2 ranks", "in exact mode"}));
  EXPECT_TRUE(std::filesystem::is_empty(folder_ / "project/elsewhere"));
}

TEST_F(BareResume, GivenFlagsReplaceTheStoredOnesAndAreStoredInTurn) {
  ASSERT_EQ(run(start("whole", "9")).code, 0);
  ASSERT_EQ(run(start("run", "3")).code, 0);
  const Outcome longer =
      run(in(".", {"--resume", "--out", "project/run", "--steps", "6", "--nproc", "1"}));
  EXPECT_TRUE(contains(longer.err, {"6 steps of 8 rows on 1 rank", "after step 3"})) << longer;

  const std::string stored = read_file(folder_ / "project/run/flags.json");
  const Outcome other = run(in(".", {"--resume", "--out", "project/run", "--batch", "4"}));
  EXPECT_TRUE(contains(other.err, {"batch size was 8"}));
  EXPECT_EQ(read_file(folder_ / "project/run/flags.json"), stored);

  // The project moves, and a launcher decides the number of ranks.
  std::filesystem::rename(folder_ / "project", folder_ / "moved");
  Args launched = in("moved", {"--resume", "--out", "run", "--steps", "9"});
  launched.insert(launched.begin(), {program("lockstep"), "run", "--nproc", "3", "--"});
  const Outcome last = run(launched);
  EXPECT_TRUE(contains(last.err, {"on 3 ranks", "after step 6"})) << last;
  EXPECT_TRUE(weights("moved/run") == weights("moved/whole"));
}

TEST_F(BareResume, ANewLengthInEpochsReplacesOneInSteps) {
  const Args first{"toy", "--data", "synthetic", "--batch", "960", "--out", "run", "--steps", "3"};
  ASSERT_EQ(run(in(".", first)).code, 0);
  EXPECT_TRUE(
      run(in(".", {"--resume", "--out", "run", "--epochs", "2"})).out.starts_with("8 steps"));
}

TEST_F(BareResume, SaysWhyAFolderHasNoFlagsToGive) {
  const auto refusal = [&](const Args& flags) {
    const Outcome outcome = run(in(".", flags));
    EXPECT_EQ(outcome.code, 2) << outcome;
    return outcome.err;
  };
  const Args resume = {"--resume", "--out", "run"};
  EXPECT_TRUE(contains(refusal(resume), {"holds no run", "--data"}));
  std::filesystem::copy(fixture("runs_v1/misread"), folder_ / "run");
  EXPECT_TRUE(contains(refusal(resume), {"stored none", "Repeat the run's command"}));
  write_file(folder_ / "run/flags.json", R"({"version": 1, "directory": "", "flags": [[]]})");
  EXPECT_TRUE(contains(refusal(resume), {"flags.json is damaged"}));
  write_file(folder_ / "run/flags.json", R"({"version": 2})");
  EXPECT_TRUE(contains(refusal(resume), {"format version 2"}));
  EXPECT_TRUE(contains(refusal({"toy", "--data", "synthetic", "--overwrite", "--out", "run"}),
                       {"flags.json that is not from lockstep train"}));
  EXPECT_TRUE(contains(refusal({"--resume", "--out", "run", "--stpes", "3"}), {"--stpes"}));
  EXPECT_TRUE(contains(refusal({"--out", "run"}), {"is required"}));
}

TEST_F(BareResume, ReadsTheFirstVersionOfTheFile) {
  std::filesystem::create_directory(folder_ / "run");
  std::filesystem::copy(fixture("runs_v2/flags.json"), folder_ / "run");
  const Outcome outcome = run(in(".", {"--resume", "--out", "run"}));
  EXPECT_EQ(outcome.code, 0) << outcome;
  EXPECT_TRUE(contains(outcome.err, {"Training toy", "3 steps", "in exact mode"}));
}

}  // namespace
}  // namespace lockstep::test
