// The flag wrapper, and `lockstep doctor`.

#include "apps/cli/parse.h"
#include "tests/launcher/launcher.h"

namespace lockstep::test {
namespace {

struct Flags : testing::Test {
  Flags() {
    child.flag("model", model, "").one_of({"toy", "mlp"}).required();
    child.flag("--steps", steps, "").at_least(1);
    child.flag("--seed", seed, "");
    child.flag("--lr", lr, "").above(0);
    child.flag("--out", out, "");
    child.flag("--exact", exact, "");
    child.action([] {});
  }

  cli::Command root{"tool", ""};
  cli::Command& child = root.subcommand("train", "");
  std::string model;
  int steps = 1;
  uint64_t seed = 0;
  std::optional<double> lr;
  std::filesystem::path out;
  bool exact = false;
};

TEST_F(Flags, StoreTheirValuesAndKeepDefaults) {
  EXPECT_EQ(cli::parse(root, {"train", "--steps=5", "mlp", "--steps", "010", "--out", "[a,b]"}),
            &child);
  EXPECT_EQ(model, "mlp");
  EXPECT_EQ(steps, 10);
  EXPECT_EQ(out, "[a,b]");
  EXPECT_FALSE(lr || exact);
  cli::parse(root, {"train", "toy", "--exact", "--lr", "1e-3"});
  EXPECT_EQ(lr, 1e-3);
  EXPECT_TRUE(exact);
}

TEST_F(Flags, RefuseWhatTheyCannotHold) {
  const std::pair<Args, std::string> cases[] = {
      {{}, "one of: train"},
      {{"trian"}, "trian"},
      {{"train"}, "model is required"},
      {{"train", "cnn"}, "model must be one of toy|mlp"},
      {{"train", "toy", "--nope"}, "tool train --help"},
      {{"train", "toy", "--steps"}, "--steps"},
      {{"train", "toy", "--steps", "0"}, "--steps must be at least 1"},
      {{"train", "toy", "--steps", "1.5"}, "--steps needs a whole number"},
      {{"train", "toy", "--steps", "3000000000"}, "to 2147483647"},
      {{"train", "toy", "--seed", "-1"}, "--seed must be from 0"},
      {{"train", "toy", "--lr", "nan"}, "--lr needs a finite number"},
      {{"train", "toy", "--lr", "1e99"}, "--lr needs a finite number"},
      {{"train", "toy", "--lr", "0"}, "--lr must be above 0"},
  };
  for (const auto& entry : cases) {
    EXPECT_TRUE(throws([&] { cli::parse(root, entry.first); }, {entry.second}));
  }
}

TEST(CommandLine, AnswersHelpAndVersion) {
  EXPECT_EQ(run({program("lockstep"), "--version"}).out, "lockstep " LOCKSTEP_VERSION "\n");
  const Outcome help = run({program("lockstep"), "run", "--help"});
  EXPECT_EQ(help.code, 0);
  EXPECT_TRUE(contains(help.out, {"--max-restarts", "PROGRAM [ARGS...]"}));
  EXPECT_EQ(run({program("lockstep")}).code, 2);
}

TEST(Doctor, DescribesTheMachineAndEachSettingsSource) {
  const Outcome outcome = run({program("lockstep"), "doctor", "--algorithm", "ring"},
                              {{"LOCKSTEP_TOKEN", "hunter2"}, {"LOCKSTEP_TIMEOUT", "0"}});
  EXPECT_EQ(outcome.code, 0) << outcome;
  EXPECT_TRUE(contains(
      outcome.out, {"cores", "instruction set", "driver", "NCCL", "/dev/shm", "LOCKSTEP_ALGORITHM",
                    "LOCKSTEP_TIMEOUT", "default", "The timeout is 0", "Drop --timeout"}));
  EXPECT_EQ(occurrences(outcome.out, "hunter2"), 0);
}

TEST(Doctor, FailsOnSettingsThatARunWouldFailOn) {
  const Outcome typo = run({program("lockstep"), "doctor"}, {{"LOCKSTEP_BACKEND", "tpc"}});
  EXPECT_EQ(typo.code, 2);
  EXPECT_TRUE(contains(typo.err, {"LOCKSTEP_BACKEND", "tpc"}));
  const Outcome no_gpu =
      run({program("lockstep"), "doctor", "--device", "cuda"}, {{"CUDA_VISIBLE_DEVICES", ""}});
  EXPECT_GT(no_gpu.code, 0);
  EXPECT_TRUE(contains(no_gpu.out, {"No GPU can be used"}));
}

TEST(Doctor, ListsEveryRankAndMeasuresEveryLink) {
  for (const char* backend : {"tcp", "shm"}) {
    const Outcome outcome =
        run({program("lockstep"), "doctor", "--nproc=3", "--device=cpu", "--backend", backend});
    EXPECT_EQ(outcome.code, 0) << outcome;
    EXPECT_TRUE(
        contains(outcome.out, {"rank 0 -> rank 1", "rank 1 -> rank 2", "rank 2 -> rank 0"}));
    EXPECT_EQ(occurrences(outcome.out, " MB/s\n"), 3) << outcome;
    EXPECT_EQ(occurrences(outcome.out, "cpu     none"), 3) << outcome;
    EXPECT_EQ(occurrences(outcome.out, "Findings"), 1) << outcome;
  }
}

TEST(Doctor, NamesTheRankThatHasTheProblem) {
  const Outcome outcome = run(run_script(
      {"--nproc=2"}, "[ $RANK = 1 ] && ulimit -n 200; exec " + program("lockstep") + " doctor"));
  EXPECT_TRUE(contains(outcome.out, {"rank 1: A process may open only 200 files", "ulimit -n"}));
}

}  // namespace
}  // namespace lockstep::test
