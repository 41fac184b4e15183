// Results of collectives, and what happens when ranks fail or disagree: real processes, started by
// hand so that no launcher can hide a hang, over each transport.
#include <csignal>
#include <thread>

#include "tests/dist/jobs.h"

namespace lockstep::test {
namespace {

class OverTransport : public testing::TestWithParam<const char*> {
 protected:
  Env env(const Env& more = {}) const {
    return kOnCpu + Env{{"LOCKSTEP_BACKEND", GetParam()}} + more;
  }
  // With no limits, an error cannot have come from one running out.
  Env env_without_limits() const { return env({{"LOCKSTEP_TIMEOUT", "0"}}); }
  Env env_with_short_timeout() const { return env({{"LOCKSTEP_TIMEOUT", "2"}}); }

  Args loop() const { return scenario({"loop", signal_file_}); }
  Args slow(int rank) const { return scenario({"slow", std::to_string(rank), signal_file_}); }
  void give_signal() const { write_file(signal_file_, ""); }

  static void await_ready(Ranks& ranks, int count) {
    for (int rank = 0; rank < count; ++rank) {
      ASSERT_TRUE(ranks[rank].wait_for_output("ready")) << ranks[rank].err();
    }
  }

  TempDir folder_;
  std::string signal_file_ = folder_ / "signal";
};

INSTANTIATE_TEST_SUITE_P(Dist, OverTransport, testing::Values("tcp", "shm"),
                         [](const auto& info) { return info.param; });

TEST_P(OverTransport, EveryCollectiveIsRight) {
  for (const auto& [ranks, progress] :
       {std::pair(1, "auto"), {2, "caller"}, {3, "thread"}, {5, "caller"}}) {
    Ranks job(ranks, scenario({"everything"}), env({{"LOCKSTEP_PROGRESS", progress}}));
    EXPECT_TRUE(all_succeeded(job.wait(), {"all correct over", GetParam()})) << ranks << " ranks";
  }
}

TEST_P(OverTransport, TheManualsExampleIsRight) {
  EXPECT_TRUE(all_succeeded(Ranks(3, scenario({"tour"}), env()).wait(), {"12 and 2"}));
}

TEST_P(OverTransport, TheBenchmarkPrintsALinePerSize) {
  const Args bench{program("lockstep"), "bench", "allreduce", "--seconds", "0", "--bytes"};
  EXPECT_TRUE(
      succeeded(run(bench + Args{"0,4096"}, env()),
                {"\"ranks\": 2, \"bytes\": 0,", "\"bytes\": 4096, \"median_ms\"", GetParam()}));
  EXPECT_TRUE(failed(run(bench + Args{"6"}, env()), {"6 bytes"}, 2));
}

TEST_P(OverTransport, AllReduceGivesEveryRankTheSameBits) {
#ifdef __SANITIZE_THREAD__
  const int most_ranks = 3;  // It sees races within a process only, and 25 MiB are slow under it.
#else
  const int most_ranks = 8;
#endif
  for (int ranks = 1; ranks <= most_ranks; ++ranks) {
    const auto outcomes = Ranks(ranks, scenario({"sizes"}), env()).wait();
    ASSERT_TRUE(all_succeeded(outcomes, {"auto 6553600"})) << ranks << " ranks";
    for (const Outcome& outcome : outcomes) EXPECT_EQ(outcome.out, outcomes[0].out);
  }
}

TEST(Bcube, GivesTheSameBitsOnEveryRankAndOverEitherTransport) {
  for (int ranks = 1; ranks <= 12; ++ranks) {
    std::string first;
    for (const char* backend : {"tcp", "shm"}) {
      const Env env = kOnCpu + Env{{"LOCKSTEP_BACKEND", backend}, {"LOCKSTEP_ALGORITHM", "bcube"}};
      const auto outcomes = Ranks(ranks, scenario({"lengths"}), env).wait();
      ASSERT_TRUE(all_succeeded(outcomes, {"bcube 131101"})) << ranks << " ranks";
      if (first.empty()) first = outcomes[0].out;
      for (const Outcome& outcome : outcomes) EXPECT_EQ(outcome.out, first) << ranks << backend;
    }
  }
}

TEST_P(OverTransport, SixtyFourRanksReduce) {
  const auto outcomes = Ranks(64, scenario({"hello"}), env()).wait();
  ASSERT_TRUE(all_succeeded(outcomes, {"of 64"}));
  const std::string sum = outcomes[0].out.substr(outcomes[0].out.find("sum"));
  EXPECT_TRUE(all_succeeded(outcomes, {sum}));
}

TEST_P(OverTransport, TheThreadMovesDataWhileTheProgramDoesOtherThings) {
  Ranks job(3, scenario({"background", signal_file_}), env({{"LOCKSTEP_PROGRESS", "thread"}}));
  EXPECT_TRUE(succeeded(job[2].wait(), {"done"}));
  give_signal();
  EXPECT_TRUE(all_succeeded(job.wait(), {"done"}));
}

TEST_P(OverTransport, EverySurvivorNamesAKilledRank) {
  for (const auto& [victim, progress] : {std::pair(2, "caller"), {0, "caller"}, {3, "thread"}}) {
    Ranks job(4, loop(), env_without_limits() + Env{{"LOCKSTEP_PROGRESS", progress}});
    await_ready(job, 4);
    job[victim].signal(SIGKILL);
    const std::string blame =
        "error: rank " + std::to_string(victim) + " (pid " + std::to_string(job[victim].pid());
    for (int rank = 0; rank < 4; ++rank) {
      if (rank == victim) continue;
      EXPECT_TRUE(failed(job[rank].wait(), {blame, "died"}));
    }
  }
}

TEST_P(OverTransport, AFrozenRankIsBlamedWithATable) {
  for (int victim : {2, 0}) {
    Ranks job(3, loop(), env_with_short_timeout());
    await_ready(job, 3);
    std::this_thread::sleep_for(std::chrono::milliseconds(600));  // For heartbeats to go round.
    job[victim].signal(SIGSTOP);
    const std::string blame = "error: rank " + std::to_string(victim) + " (pid";
    for (int rank : {1, 2 - victim}) {
      EXPECT_TRUE(failed(job[rank].wait(), {blame, "no sign of life for 2 s", "step 7", "backward",
                                            "all_reduce f32[1048576]"}));
    }
    job[victim].signal(SIGCONT);
    EXPECT_TRUE(failed(job[victim].wait(), {blame}));
  }
}

TEST_P(OverTransport, ARankThatIsWokenInTimeCarriesOn) {
  Ranks job(3, loop(), env());
  await_ready(job, 3);
  for (int victim : {0, 1}) {
    job[victim].signal(SIGSTOP);
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
    job[victim].signal(SIGCONT);
  }
  give_signal();
  EXPECT_TRUE(all_succeeded(job.wait(), {"done"}));
}

TEST_P(OverTransport, ASuspendedJobCarriesOn) {
  Ranks job(3, loop(), env_with_short_timeout());
  await_ready(job, 3);
  for (int rank = 0; rank < 3; ++rank) job[rank].signal(SIGSTOP);
  std::this_thread::sleep_for(std::chrono::milliseconds(2300));
  for (int rank = 0; rank < 3; ++rank) {
    job[rank].signal(SIGCONT);
    std::this_thread::sleep_for(std::chrono::milliseconds(120));  // Each wakes to silent peers.
  }
  give_signal();
  EXPECT_TRUE(all_succeeded(job.wait(), {"done"}));
}

TEST_P(OverTransport, ASlowRankIsAwaitedWithANotice) {
  Ranks job(4, slow(2), env_with_short_timeout());
  ASSERT_TRUE(job[0].wait_for_output("Still waiting"));
  EXPECT_TRUE(
      contains(job[0].err(), {"for rank 2 in collective 1, barrier at main.cpp:", "loading"}));
  give_signal();
  EXPECT_TRUE(all_succeeded(job.wait(), {"done"}));
}

TEST_P(OverTransport, ASlowRankIsNotAwaitedForEver) {
  Ranks job(3, slow(0), env({{"LOCKSTEP_WAIT_LIMIT", "2"}}));
  for (int rank : {1, 2}) {
    EXPECT_TRUE(failed(job[rank].wait(), {"for rank 0 in collective 1", "LOCKSTEP_WAIT_LIMIT"}));
  }
  give_signal();
  EXPECT_TRUE(failed(job[0].wait(), {"LOCKSTEP_WAIT_LIMIT"}));
}

TEST_P(OverTransport, RanksThatWaitForEachOtherAreToldWhatToDo) {
  for (const Outcome& outcome :
       Ranks(2, scenario({"deadlock"}), env({{"LOCKSTEP_WAIT_LIMIT", "2"}})).wait()) {
    EXPECT_TRUE(failed(outcome, {"ranks 0-1 wait for each other", "with exchange"}));
  }
}

// Five ranks, so that setup has not linked rank 1 with rank 3.
TEST_P(OverTransport, AWaitIsNotSilentAfterRankZeroHasLeft) {
  Ranks job(5, scenario({"unwatched", signal_file_}), env_with_short_timeout());
  ASSERT_TRUE(job[1].wait_for_output("has left. Still waiting")) << job[1].err();
  job[3].signal(SIGKILL);
  EXPECT_TRUE(
      failed(job[1].wait(), {"error: rank 3 (pid", "has ended", "recv f32[3] from rank 3"}));
}

TEST_P(OverTransport, EveryRankSeesWhichCallsDiffer) {
  const char* const cases[][3] = {{"op", "0", "barrier"},
                                  {"count", "3", "all_reduce f32[11]"},
                                  {"algorithm", "2", "all_reduce f32[1000000]"},
                                  {"empty", "1", "all_reduce f32[0]"},
                                  {"dtype", "3", "all_reduce i32[10]"},
                                  {"reduction", "0", "all_reduce(max) f32[10]"},
                                  {"root", "1", "broadcast f32[10] from rank 1"}};
  for (const auto& [how, rank, odd_call] : cases) {
    for (const Outcome& outcome :
         Ranks(4, scenario({"differ", how, rank}), env_without_limits()).wait()) {
      EXPECT_TRUE(failed(outcome, {"ranks disagree on collective 2:", "  rank " + std::string(rank),
                                   odd_call, "f32[10]", "main.cpp:"}));
      EXPECT_EQ(outcome.out, "");
    }
  }
}

TEST_P(OverTransport, RanksThatBothOnlySendStillLearnThatTheyDiffer) {
  for (const Outcome& outcome :
       Ranks(2, scenario({"differ", "root", "1"}), env_without_limits()).wait()) {
    EXPECT_TRUE(failed(outcome, {"from rank 0", "from rank 1"}));
  }
}

TEST_P(OverTransport, AMessageMustMatchItsRecv) {
  for (const Outcome& outcome :
       Ranks(3, scenario({"differ", "message", "0"}), env_without_limits()).wait()) {
    EXPECT_TRUE(failed(outcome, {"rank 1 expects message i32[10] from rank 0",
                                 "sent message f32[10]", "recv i32[10] from rank 0", "main.cpp:"}));
  }
}

TEST_P(OverTransport, ARankThatLeavesEarlyIsNamed) {
  const char* const cases[][2] = {{"return", "after collective 1, but"},
                                  {"exit", "collective 2, barrier at main.cpp:"},
                                  {"throw", "by an exception"},
                                  {"unsent", "recv f32[3] from rank"}};
  for (const auto& [how, phrase] : cases) {
    for (int leaver : {0, 3}) {
      const std::string name = std::to_string(leaver);
      const auto outcomes = Ranks(4, scenario({"leave", how, name}), env_without_limits()).wait();
      for (int rank : {1, 2, 3 - leaver}) {
        EXPECT_TRUE(failed(outcomes[rank], {"error: rank " + name + " left the job", phrase}))
            << how;
      }
    }
  }
}

TEST_P(OverTransport, AnExtraBarrierIsNamed) {
  for (int odd : {0, 2}) {
    const std::string name = std::to_string(odd);
    const auto outcomes = Ranks(3, scenario({"leave", "extra", name}), env_without_limits()).wait();
    EXPECT_TRUE(failed(outcomes[odd], {"left the job after collective 1, but rank " + name,
                                       "collective 2, barrier at main.cpp:"}));
  }
}

TEST_P(OverTransport, AbortGivesEveryRankTheReason) {
  for (const Outcome& outcome : Ranks(3, scenario({"leave", "abort", "1"}), env()).wait()) {
    EXPECT_TRUE(failed(outcome, {"rank 1 failed: the loss is NaN"}));
  }
}

TEST_P(OverTransport, ANewGroupFormsAfterAFailure) {
  EXPECT_TRUE(
      all_succeeded(Ranks(3, scenario({"regroup"}), env()).wait(), {"ranks disagree", "of 3"}));
}

TEST_P(OverTransport, WrappingNamesTheFirstParameterThatDiffers) {
  for (const Outcome& outcome : Ranks(3, scenario({"model", "2"}), env()).wait()) {
    EXPECT_GT(outcome.code, 0) << outcome;
    EXPECT_TRUE(contains(outcome.err, {"net2.weight", "rank 2"}));
  }
}

TEST_P(OverTransport, RankZeroMayEvaluateAlone) {
  EXPECT_TRUE(all_succeeded(Ranks(3, scenario({"model", "-1"}), env()).wait(), {"done"}));
}

}  // namespace
}  // namespace lockstep::test
