// How jobs end: failures, signals and restarts.

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "tests/launcher/launcher.h"

namespace lockstep::test {
namespace {

// Tells whether any process that a script started is alive, by a named pipe that they all hold.
// Process ids would not do: an orphan stays a zombie wherever init is slow to reap.
class Survivors {
 public:
  Survivors() {
    mkfifo(path_.c_str(), 0600);
    reader_ = open(path_.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  }
  ~Survivors() { ::close(reader_); }

  std::string watch(const std::string& script) const { return "exec 9>" + path_ + "; " + script; }
  bool none() const {
    char byte = 0;
    return read(reader_, &byte, 1) == 0;
  }
  bool vanish() const {
    return eventually([&] { return none(); }, 3);
  }

 private:
  TempDir folder_;
  std::string path_ = folder_ / "alive";
  int reader_;
};

bool all_ready(Process& launcher, int ranks) {
  return eventually([&] { return occurrences(launcher.out(), "ready") == ranks; });
}

// Sleeps in the background, since a shell runs its traps only between commands.
const std::string kIdle = "sleep 600 & echo ready; while :; do wait; sleep 0.05; done";

Outcome play_scene(const char* scene, const Env& env = {}) {
  return run({program("lockstep"), "run", "--nproc=4", program("launch_probe"), "4", scene}, env);
}

std::string closing_report(const Outcome& outcome) {
  return outcome.err.substr(std::min(outcome.err.rfind("lockstep: rank"), outcome.err.size()));
}

TEST(LauncherFailure, EndsWithTheRankThatThrewThoughItExitsLast) {
  for (const Outcome& outcome :
       {play_scene("throw"), run({program("launch_probe"), "4", "throw"})}) {
    EXPECT_EQ(outcome.code, 1);
    EXPECT_TRUE(closing_report(outcome).starts_with("lockstep: rank 2 failed first")) << outcome;
    EXPECT_TRUE(outcome.err.ends_with("  about to go wrong\nerror: the disk is on fire\n"))
        << outcome;
  }
}

TEST(LauncherFailure, EndsWithTheRankThatReturnedAnErrorCodeThoughItExitsLast) {
  const Outcome outcome = play_scene("give-up");
  EXPECT_EQ(outcome.code, 3);
  EXPECT_TRUE(contains(closing_report(outcome), {"rank 2 failed first", "about to go wrong"}));
}

TEST(LauncherFailure, ReportsARankWhoseOwnPipeClosed) {
  const Outcome outcome = run(run_script({}, "kill -PIPE $$"));
  EXPECT_EQ(outcome.code, 128 + SIGPIPE);
  EXPECT_TRUE(contains(outcome.err, {"rank 0 failed first", "closed pipe"}));
}

TEST(LauncherFailure, DecodesAnAbortAndAKill) {
  const Outcome aborted = play_scene("abort");
  EXPECT_EQ(aborted.code, 128 + SIGABRT);
  EXPECT_TRUE(contains(closing_report(aborted), {"rank 2 failed", "SIGABRT", "about to go wrong"}));
  const Outcome killed = play_scene("kill");
  EXPECT_EQ(killed.code, 128 + SIGKILL);
  EXPECT_TRUE(contains(closing_report(killed), {"rank 2 failed", "SIGKILL", "out of memory"}));
}

TEST(LauncherFailure, QuotesASurvivorWhenTheCauseNeverFails) {
  for (const Outcome& outcome : {play_scene("leave"), play_scene("differ"),
                                 play_scene("freeze", {{"LOCKSTEP_TIMEOUT", "3"}})}) {
    EXPECT_EQ(outcome.code, 1);
    EXPECT_TRUE(contains(closing_report(outcome), {"reports why", "error: ", "rank 2"})) << outcome;
    EXPECT_EQ(occurrences(outcome.err, "error"), 1) << outcome;
  }
}

TEST(LauncherFailure, TellsBadInputOnce) {
  const Outcome shared = run({program("launch_probe"), "4", "bad-input"});
  EXPECT_EQ(shared.code, 2);
  EXPECT_EQ(shared.err, "error: data.csv does not exist\n");
  const Outcome single = play_scene("bad-label");
  EXPECT_EQ(single.code, 2);
  EXPECT_TRUE(single.err.ends_with("\nerror on rank 2: label 11 is out of range\n")) << single;
}

TEST(LauncherFailure, ShowsAnErrorThatAWrapperScriptIgnores) {
  const Outcome outcome = run(run_script({}, program("launch_probe") + " 1 bad-input; true"));
  EXPECT_EQ(outcome.code, 0);
  EXPECT_EQ(outcome.err, "error on rank 0: data.csv does not exist\n");
}

TEST(LauncherFailure, NeverWritesToADescriptorThatIsNotItsChannel) {
  const Outcome outcome =
      run({program("launch_probe"), "1", "bad-input"}, {{"LOCKSTEP_LAUNCHER_CHANNEL", "1:12345"}});
  EXPECT_EQ(outcome.out, "");
  EXPECT_EQ(outcome.err, "error: data.csv does not exist\n");
}

TEST(LauncherFailure, StopsTheOthersAndKeepsTheExitCodeAndLastLines) {
  const Survivors survivors;
  const Outcome outcome = run(run_script(
      {"--nproc=3"}, survivors.watch("[ $RANK = 1 ] && seq 100 && exit 7; sleep 600 & wait")));
  EXPECT_EQ(outcome.code, 7);
  EXPECT_TRUE(contains(outcome.err, {"rank 1 failed first: it exited with code 7", ":\n  91\n"}));
  EXPECT_TRUE(outcome.err.ends_with("  100\n"));
  EXPECT_TRUE(survivors.vanish());
}

TEST(LauncherFailure, EndsWhenItsReaderDoes) {
  Args command = run_script({"--nproc=2"}, "yes");
  command.insert(command.begin(), {"sh", "-c", "\"$@\" | head -n 1", "sh"});
  const Outcome outcome = run(command);
  EXPECT_EQ(outcome.code, 0) << outcome;
  EXPECT_EQ(outcome.err, "");
}

TEST(LauncherFailure, FailsIfTheOutputIsLost) {
  if (access("/dev/full", W_OK) != 0) GTEST_SKIP() << "this system has no /dev/full";
  Args command = run_script({}, "echo result");
  command.insert(command.begin(), {"sh", "-c", "\"$@\" >/dev/full", "sh"});
  const Outcome outcome = run(command);
  EXPECT_EQ(outcome.code, 1);
  EXPECT_TRUE(contains(outcome.err, {"output was lost"}));
}

TEST(LauncherSignals, LeavesNoProcessEvenIfRanksIgnoreTheSignal) {
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGKILL}) {
    const Survivors survivors;
    Process launcher(run_script({"--nproc=3", "--grace-period=0.2", "--max-restarts=5"},
                                survivors.watch("trap '' INT TERM HUP; " + kIdle)));
    ASSERT_TRUE(all_ready(launcher, 3));
    ASSERT_FALSE(survivors.none());
    launcher.signal(number);
    EXPECT_EQ(launcher.wait().code, 128 + number) << launcher.err();
    EXPECT_TRUE(survivors.vanish()) << number;
    EXPECT_EQ(occurrences(launcher.out(), "ready"), 3);
  }
}

TEST(LauncherSignals, LeavesNothingInSharedMemory) {
  // Other tests use /dev/shm too, so the job gets one of its own.
  if (!find_tool("unshare") ||
      run({"unshare", "-Urm", "mount", "-t", "tmpfs", "shm", "/dev/shm"}).code) {
    GTEST_SKIP() << "mount namespaces cannot be made here";
  }
  for (const std::string name : {"INT", "TERM", "KILL"}) {
    const Survivors survivors;
    const TempDir folder;
    const std::string script = R"sh(
      mount -t tmpfs shm /dev/shm
      "$1" 3 spin >"$2" &
      until [ "$(grep -c sum "$2")" = 3 ]; do sleep 0.02; done
      kill -$3 $!; wait; echo "<$(ls -A /dev/shm)>")sh";
    const Outcome outcome = run({"unshare", "-Urm", "sh", "-c", survivors.watch(script), "sh",
                                 program("launch_probe"), folder / "out", name},
                                {{"LOCKSTEP_BACKEND", "shm"}});
    EXPECT_EQ(outcome.out, "<>\n") << outcome;
    EXPECT_TRUE(survivors.vanish()) << name;
  }
}

TEST(LauncherSignals, ForwardsEachAndWaitsForRanksToSave) {
  Process launcher(
      run_script({"--nproc=2"},
                 "trap 'echo usr1' USR1; trap 'sleep 0.3; echo saved; exit 143' TERM; " + kIdle));
  ASSERT_TRUE(all_ready(launcher, 2));
  launcher.signal(SIGUSR1);
  EXPECT_TRUE(eventually([&] { return occurrences(launcher.out(), "usr1") == 2; }));
  launcher.signal(SIGTERM);
  const Outcome outcome = launcher.wait();
  EXPECT_EQ(outcome.code, 128 + SIGTERM);
  EXPECT_EQ(occurrences(outcome.out, "saved"), 2) << outcome;
  EXPECT_TRUE(outcome.err.ends_with("the job was stopped by SIGTERM\n")) << outcome;
}

TEST(LauncherSignals, ReportsARankThatCrashesWhileItSaves) {
  Process launcher(run_script({"--max-restarts=1"}, "trap 'kill -ABRT $$' TERM; " + kIdle));
  ASSERT_TRUE(all_ready(launcher, 1));
  launcher.signal(SIGTERM);
  EXPECT_EQ(launcher.wait().code, 128 + SIGABRT);
  EXPECT_EQ(occurrences(launcher.err(), "rank 0 failed first"), 1);
}

TEST(LauncherSignals, RepeatedInterruptsCutTheGracePeriodShort) {
  Process launcher(run_script({"--grace-period=600"}, "trap '' INT; " + kIdle));
  ASSERT_TRUE(all_ready(launcher, 1));
  EXPECT_TRUE(eventually([&] { return launcher.signal(SIGINT), !launcher.running(); }));
  EXPECT_TRUE(contains(launcher.err(), {"killing 1 rank"}));
}

TEST(LauncherSignals, SuspendsAndWakesTheRanksWithItself) {
  Process launcher(run_script({}, "trap 'echo paused' TSTP; trap 'echo woken' CONT; " + kIdle));
  ASSERT_TRUE(all_ready(launcher, 1));
  launcher.signal(SIGTSTP);
  siginfo_t stopped{};
  ASSERT_EQ(waitid(P_PID, launcher.pid(), &stopped, WSTOPPED), 0);
  launcher.signal(SIGCONT);
  EXPECT_TRUE(launcher.wait_for_output("woken"));
}

TEST(LauncherSignals, StopsTheRanksWhileItsOwnReaderStalls) {
  const Survivors survivors;
  const TempDir folder;
  const std::string pipe = folder / "pipe";
  mkfifo(pipe.c_str(), 0600);
  const int never_read = open(pipe.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  Args command = run_script({"--log-dir", folder.path()}, survivors.watch("yes"));
  command.insert(command.begin(), {"sh", "-c", "exec \"$@\" >" + pipe, "sh"});
  Process launcher(command);
  // More than the pipe holds has passed through the launcher.
  ASSERT_TRUE(eventually(
      [&] { return exists(folder / "rank0.log") && file_size(folder / "rank0.log") > 100000; }));
  launcher.signal(SIGTERM);
  EXPECT_TRUE(eventually([&] { return survivors.none(); }));
  ::close(never_read);
}

TEST(LauncherRestarts, StartsAllRanksAgainUntilTheyPassOrNoneAreLeft) {
  const std::string script =
      "n=$TORCHELASTIC_RESTART_COUNT; [ $n = 2 ] && echo passed && exit 0; "
      "[ $RANK = 1 ] && kill -9 $$; exec sleep 600";
  const Outcome enough = run(run_script({"--nproc=2", "--max-restarts=3"}, script));
  EXPECT_EQ(enough.code, 0) << enough;
  EXPECT_EQ(occurrences(enough.out, "passed"), 2);
  EXPECT_TRUE(enough.err.ends_with("restart 2 of 3\n")) << enough;
  const Outcome too_few = run(run_script({"--nproc=2", "--max-restarts=1"}, script));
  EXPECT_EQ(too_few.code, 128 + SIGKILL);
  EXPECT_EQ(occurrences(too_few.err, "rank 1 failed first"), 2);
}

TEST(LauncherRestarts, NotAfterBadInput) {
  const Outcome outcome = run(run_script({"--max-restarts=3"}, "echo started; exit 2"));
  EXPECT_EQ(outcome.code, 2);
  EXPECT_EQ(occurrences(outcome.out, "started"), 1);
}

TEST(LauncherRestarts, NotAfterAnOrderlyStopWhichMayTakeOneRankLonger) {
  const Outcome outcome = run(run_script(
      {"--nproc=2", "--max-restarts=3"},
      "[ $RANK = 0 ] && sleep 0.3 && echo saved; exit " + std::to_string(128 + SIGUSR1)));
  EXPECT_EQ(outcome.code, 128 + SIGUSR1);
  EXPECT_EQ(outcome.out, "[rank 0] saved\n");
}

}  // namespace
}  // namespace lockstep::test
