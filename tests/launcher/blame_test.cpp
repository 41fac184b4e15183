// Every wait of a launcher ends, and its report begins with whoever is at fault.

#include <csignal>
#include <list>

#include "tests/launcher/launcher.h"

namespace lockstep::test {
namespace {

// Three launchers on loopback, each with two ranks.
class ThreeLaunchers : public testing::Test {
 protected:
  Process& start(int machine, const char* restarts, const Args& command, const char* token = "t") {
    Args words{program("lockstep"),
               "run",
               "--nnodes=3",
               "--nproc=2",
               "--master-addr=127.0.0.1",
               "--master-port",
               port_.text(),
               "--node-rank",
               std::to_string(machine),
               "--max-restarts",
               restarts};
    words.insert(words.end(), command.begin(), command.end());
    return launchers_.emplace_back(words, Env{{"LOCKSTEP_TOKEN", token}});
  }
  static Args probe(const char* scene) { return {program("launch_probe"), "2", scene}; }

  void expect_all_to_end(int code, Phrases cause) {
    for (Process& launcher : launchers_) {
      const Outcome outcome = launcher.wait();
      EXPECT_EQ(outcome.code, code) << outcome;
      EXPECT_TRUE(contains(outcome.err, cause));
    }
    launchers_.clear();
  }

  FreePort port_;
  std::list<Process> launchers_;
};

TEST_F(ThreeLaunchers, H3_AllEndWithTheCauseWhenOneMachineFailsBeforeItJoins) {
  for (const int bad : {0, 2}) {
    // The last machine comes only after the failure.
    start(2 - bad, "0", probe("finish"));
    ASSERT_TRUE(start(bad, "0", probe("bad-input")).wait_for_output("data.csv"));
    start(1, "0", probe("finish"));
    expect_all_to_end(2, {"data.csv does not exist"});
  }
}

TEST_F(ThreeLaunchers, H3_NobodyRestartsForAMachineThatHasGivenUp) {
  // Rank 2 meets the others, and only then finds its input bad.
  for (const int machine : {0, 1, 2}) start(machine, "9", probe("bad-label"));
  expect_all_to_end(2, {"label 11 is out of range"});

  for (const int machine : {0, 2}) start(machine, "9", probe("finish"));
  start(1, "1", {"false"});
  for (Process& launcher : launchers_) EXPECT_EQ(occurrences(launcher.wait().err, " of 9"), 0);
  expect_all_to_end(1, {"exited with code 1"});
}

TEST_F(ThreeLaunchers, H3_AProgramThatCannotBeStartedIsACauseToo) {
  for (const int machine : {0, 1}) start(machine, "0", probe("finish"));
  start(2, "0", {"no-such-program"});
  expect_all_to_end(2, {"cannot start \"no-such-program\""});
}

TEST_F(ThreeLaunchers, H3_AnotherJobsFailureDoesNotEndOurs) {
  for (const int machine : {0, 1}) start(machine, "0", probe("finish"));
  EXPECT_EQ(start(2, "0", probe("bad-input"), "theirs").wait().code, 2);
  launchers_.pop_back();
  start(2, "0", probe("finish"));
  expect_all_to_end(0, {});
}

Outcome run_with(const std::string& redirection, Args command) {
  command.insert(command.begin(), {"sh", "-c", "exec \"$@\" " + redirection, "sh"});
  return run(command);
}

TEST(LauncherEnd, H4_AClosedStreamEndsAsItDoesForOneRank) {
  const Outcome lost = run_with(">&-", run_script({}, "echo result"));
  EXPECT_EQ(lost.code, 1) << lost;
  EXPECT_TRUE(contains(lost.err, {"output was lost"}));
  EXPECT_EQ(run_with("<&- 2>&-", run_script({}, "echo notice >&2")).code, 0);
  for (const char* ranks : {"1", "2"}) {
    const TempDir folder;
    const Outcome outcome =
        run_with("<&- 2>&-", {program("lockstep"), "train", "toy", "--data=synthetic", "--steps=2",
                              "--nproc", ranks, "--out", folder.path()});
    EXPECT_EQ(outcome.code, 0) << outcome;
    EXPECT_EQ(occurrences(read_file(folder / "metrics.jsonl"), "\n"), 2);
  }
}

TEST(LauncherEnd, H4_ARankThatFreezesOrHangsAfterItsGoodbyeIsNamed) {
  for (const auto& [scene, how] :
       {std::pair("freeze-late", "frozen"), {"hang-in-exit", "exit()"}}) {
    const Outcome outcome = run({program("launch_probe"), "3", scene},
                                {{"LOCKSTEP_TIMEOUT", "2"}, {"LOCKSTEP_WAIT_LIMIT", "3"}});
    EXPECT_EQ(outcome.code, 128 + SIGKILL) << outcome;
    EXPECT_TRUE(contains(outcome.err, {"rank 2 failed first", how, "at the end of the job"}));
  }
}

TEST(LauncherEnd, H5_AFailedSaveIsRankZerosFault) {
  for (int repeat = 0; repeat < 5; ++repeat) {
    const TempDir folder;
    create_directories(folder / "checkpoint.safetensors.partial/in-the-way");
    const Outcome outcome = run({program("lockstep"), "train", "toy", "--data=synthetic",
                                 "--steps=2", "--nproc=4", "--out", folder.path()});
    EXPECT_EQ(outcome.code, 1) << outcome;
    EXPECT_TRUE(contains(outcome.err, {"lockstep: rank 0 failed first", "cannot write"}));
  }
}

TEST(LauncherEnd, H5_TheFirstLineNamesARankThatIsFrozen) {
  for (const std::string frozen : {"0", "1"}) {
    const Outcome outcome =
        run(run_script({"--nproc=2"}, "[ $RANK = " + frozen + " ] && kill -STOP $$; exec " +
                                          program("launch_probe") + " 2 finish"),
            {{"LOCKSTEP_RENDEZVOUS_TIMEOUT", "0.5"}});
    EXPECT_EQ(outcome.code, 1) << outcome;
    EXPECT_TRUE(contains(outcome.err.substr(0, outcome.err.find('\n')),
                         {"reports why", "the fault lies with rank " + frozen}))
        << outcome;
  }
}

TEST(Launch, H10_TheOneTaskOfSrunMayStartRanksOfItsOwn) {
  const Outcome outcome =
      run({program("launch_probe"), "2", "finish"},
          {{"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "1"}, {"SLURM_STEP_NUM_NODES", "1"}});
  EXPECT_TRUE(contains(outcome.out, {"rank 0 of 2", "rank 1 of 2"})) << outcome;
}

}  // namespace
}  // namespace lockstep::test
