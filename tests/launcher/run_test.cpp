// Starting ranks: their variables, arguments, ports and output.

#include <sstream>

#include "tests/launcher/launcher.h"

namespace lockstep::test {
namespace {

TEST(Launcher, SetsTorchrunsVariablesUnderEverySpelling) {
  const std::string script =
      "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK $MASTER_ADDR $MASTER_PORT "
      "$TORCHELASTIC_RUN_ID $TORCHELASTIC_RESTART_COUNT $OMP_NUM_THREADS";
  for (const Args& flags : {Args{"--nproc-per-node", "2", "--nnodes", "3", "--node-rank", "1",
                                 "--master-addr", "127.0.0.1"},
                            Args{"--nproc_per_node=2", "--nnode=3", "--node_rank=1", "--no-python",
                                 "--master_addr", "127.0.0.1", "--"}}) {
    const Outcome outcome = run(run_script(flags, script), {{"OMP_NUM_THREADS", "5"}});
    EXPECT_EQ(outcome.code, 0) << outcome;
    EXPECT_TRUE(contains(outcome.out, {"[rank 2] 2 6 0 2 1 127.0.0.1 29500 none 0 5\n",
                                       "[rank 3] 3 6 1 2 1 127.0.0.1 29500 none 0 5\n"}));
  }
}

TEST(Launcher, PassesArgumentsUntouched) {
  const Outcome outcome = run({program("lockstep"), "run", "--standalone", "printf", "<%s>",
                               "--nproc", "9", "--help", "--", "[a,b]", "", "two words", "$HOME"});
  EXPECT_EQ(outcome.out, "[rank 0] <--nproc><9><--help><--><[a,b]><><two words><$HOME>\n");
}

TEST(Launcher, GivesEachLocalJobItsOwnTokenUnlessTheUserHasOne) {
  const Args command = run_script({}, "echo $LOCKSTEP_TOKEN");
  const std::string first = run(command).out;
  EXPECT_EQ(first.size(), std::string("[rank 0] \n").size() + 32);
  EXPECT_NE(first, run(command).out);
  EXPECT_EQ(run(command, {{"LOCKSTEP_TOKEN", "mine"}}).out, "[rank 0] mine\n");
}

TEST(Launcher, KeepsLinesWholeWhenRanksWriteThemInPieces) {
  // Each line is longer than a pipe's atomic write, and both streams lead to one file.
  Args command = run_script({"--nproc", "3"},
                            "for i in $(seq 40); do printf %05000d 0; printf %05000d 0 >&2; "
                            "echo $RANK; echo $RANK >&2; done; printf end$RANK");
  command.insert(command.begin(), {"sh", "-c", "\"$@\" 2>&1 | cat", "sh"});
  std::map<std::string, int> counts;
  std::istringstream lines(run(command).out);
  for (std::string line; std::getline(lines, line);) ++counts[line];
  EXPECT_EQ(counts.size(), 6U);
  for (const std::string rank : {"0", "1", "2"}) {
    EXPECT_EQ(counts["[rank " + rank + "] " + std::string(5000, '0') + rank], 80);
    EXPECT_EQ(counts["[rank " + rank + "] end" + rank], 1);
  }
}

TEST(Launcher, BreaksAnEndlessLineAndLosesNoByte) {
  const Outcome outcome = run(run_script({}, "head -c 2500000 /dev/zero | tr '\\0' x"));
  EXPECT_EQ(occurrences(outcome.out, "[rank 0] "), 3);
  EXPECT_EQ(occurrences(outcome.out, "x"), 2500000);
}

TEST(Launcher, KeepsStreamsApartAndAppendsToLogs) {
  const TempDir folder;
  const Args command = run_script({"--nproc", "2", "--log-dir", folder / "logs"},
                                  "echo out$RANK; echo err$RANK >&2");
  const Outcome outcome = run(command);
  EXPECT_EQ(occurrences(outcome.out, "] out"), 2);
  EXPECT_EQ(occurrences(outcome.err, "] err"), 2);
  run(command);
  const std::string log = read_file(folder / "logs/rank1.log");
  EXPECT_EQ(occurrences(log, "out1\n") + occurrences(log, "err1\n"), 4);
  EXPECT_EQ(occurrences(log, "\n"), 4);
}

TEST(Launcher, GivesStandardInputToTheFirstRankAlone) {
  Args command = run_script({"--nproc", "3"}, "cat");
  command.insert(command.begin(), {"sh", "-c", "echo hello | \"$@\"", "sh"});
  EXPECT_EQ(run(command).out, "[rank 0] hello\n");
}

TEST(Launcher, IsolatesGpus) {
  const Args command = run_script({"--nproc", "3", "--isolate-gpus"},
                                  "echo \"<$CUDA_VISIBLE_DEVICES$LOCKSTEP_DEVICES>\"");
  EXPECT_TRUE(contains(run(command, {{"CUDA_VISIBLE_DEVICES", "GPU-ab,3"}}).out,
                       {"[rank 0] <GPU-ab>", "[rank 1] <3>", "[rank 2] <GPU-ab>"}));
  EXPECT_TRUE(contains(
      run(command, {{"CUDA_VISIBLE_DEVICES", "7,6,5,4"}, {"LOCKSTEP_DEVICES", "3,1,2"}}).out,
      {"[rank 0] <4>", "[rank 1] <6>", "[rank 2] <5>"}));
  for (const char* visible : {"4,5", "4,5,", "4,5,-1,6"}) {
    EXPECT_TRUE(contains(
        run(command, {{"CUDA_VISIBLE_DEVICES", visible}, {"LOCKSTEP_DEVICES", "auto"}}).out,
        {"[rank 0] <4>", "[rank 1] <5>", "[rank 2] <4>"}));
  }
  EXPECT_EQ(occurrences(run(command, {{"CUDA_VISIBLE_DEVICES", ""}}).out, "<>"), 3);
  EXPECT_EQ(run(command, {{"CUDA_VISIBLE_DEVICES", "0"}, {"LOCKSTEP_DEVICES", "4"}}).code, 2);
}

TEST(Launcher, RefusesABadCommandLineWithOneMessage) {
  const std::pair<Args, std::string> cases[] = {
      {{}, "PROGRAM [ARGS...] is missing"},
      {{"--nproc", "0", "true"}, "--nproc-per-node must be from 1 to 1024"},
      {{"--nproc", "two", "true"}, "whole number"},
      {{"--nproc", "gpu", "true"}, "Give a number of ranks"},
      {{"--bogus", "true"}, "--bogus"},
      {{"--nnodes", "2", "true"}, "needs --master-addr"},
      {{"--node-rank", "1", "true"}, "--node-rank is 1, but --nnodes is 1"},
      {{"--standalone", "--nnodes", "2", "true"}, "--standalone means one machine"},
      {{"--master-port", "70000", "true"}, "at most 65535"},
      {{"--log-dir", "/dev/null/logs", "true"}, "--log-dir"},
      {{"--nproc", "4", "no-such-program"}, "write ./no-such-program"},
      {{"/dev/null"}, "cannot start \"/dev/null\""},
  };
  for (auto [command, phrase] : cases) {
    command.insert(command.begin(), {program("lockstep"), "run"});
    const Outcome outcome = run(command, {{"CUDA_VISIBLE_DEVICES", ""}});
    EXPECT_EQ(outcome.code, 2) << outcome;
    EXPECT_EQ(occurrences(outcome.err, phrase), 1) << outcome;
  }
}

TEST(Launcher, NamesABusyPortBeforeItStartsAnyRank) {
  const FreePort port;
  const Args command = run_script({"--master-port", port.text()}, "echo $MASTER_PORT");
  EXPECT_EQ(run(command).out, "[rank 0] " + port.text() + "\n");
  port.listen();
  const Outcome outcome = run(command);
  EXPECT_EQ(outcome.code, 1);
  EXPECT_EQ(outcome.out, "");
  EXPECT_TRUE(contains(outcome.err, {"port " + port.text(), "in use", "--master-port"}));
}

TEST(Launcher, RunsManyJobsAtOnceWithoutAFixedPort) {
  std::vector<std::unique_ptr<Process>> jobs;
  for (int job = 0; job < 8; ++job) {
    Args command{program("launch_probe"), "2", "finish"};
    if (job % 2 == 0) command.insert(command.begin(), {program("lockstep"), "run", "--nproc=2"});
    jobs.push_back(std::make_unique<Process>(command));
  }
  for (const auto& job : jobs) {
    const Outcome outcome = job->wait();
    EXPECT_EQ(outcome.code, 0) << outcome;
    EXPECT_EQ(occurrences(outcome.out, "of 2: sum 3\n"), 2) << outcome;
  }
}

TEST(Launcher, JoinsTwoLaunchersIntoOneJob) {
  const FreePort port;
  const auto machine = [&](const char* node) {
    return Process({program("lockstep"), "run", "--nproc=2", "--nnodes=2", "--node-rank", node,
                    "--master-addr=127.0.0.1", "--master-port", port.text(),
                    program("launch_probe"), "2", "finish"},
                   {{"LOCKSTEP_TOKEN", "secret"}});
  };
  Process second = machine("1");
  Process first = machine("0");
  EXPECT_EQ(first.wait().code, 0) << first.err();
  EXPECT_EQ(second.wait().code, 0) << second.err();
  EXPECT_TRUE(contains(second.out(), {"[rank 3] rank 3 of 4: sum 10\n"}));
}

TEST(Launch, StartsUntaggedRanksOrNoneForAWorldOfOne) {
  const Outcome two = run({program("launch_probe"), "2", "finish"});
  EXPECT_TRUE(contains(two.out, {"rank 0 of 2: sum 3\n", "rank 1 of 2: sum 3\n"}));
  EXPECT_EQ(occurrences(two.out, "["), 0);
  EXPECT_EQ(run({program("launch_probe"), "1", "finish"}).out, "rank 0 of 1: sum 1\n");
  EXPECT_EQ(run({program("launch_probe"), "0", "finish"}).code, 2);
}

TEST(Launch, RefusesACountThatContradictsTheLauncher) {
  const Outcome outcome =
      run({program("lockstep"), "run", "--nproc=2", program("launch_probe"), "3", "finish"});
  EXPECT_EQ(outcome.code, 2);
  EXPECT_EQ(occurrences(outcome.err, "--nproc 3 contradicts the launcher (lockstep)"), 1)
      << outcome;
}

}  // namespace
}  // namespace lockstep::test
