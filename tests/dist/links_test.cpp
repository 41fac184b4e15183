// Links that fail between two ranks that both still reach rank 0.
#include <fmt/format.h>

#include <algorithm>
#include <list>

#include "lockstep/dist/monitor/failure_detector.h"
#include "tests/dist/jobs.h"

namespace lockstep::test {
namespace {

// Rank N runs on machine N, at 10.9.0.N+1, whose wire to machine M is called toM.
class Triangle : public testing::Test {
 protected:
  void SetUp() override {
    if (const std::string problem = Machine::problem(); !problem.empty()) GTEST_SKIP() << problem;
    machines_[0].emplace("m0");
    for (int n : {1, 2}) {
      machines_[n].emplace(fmt::format("m{}", n), &*machines_[0]);
      ASSERT_TRUE(machines_[0]->shell("ip link delete wire"));
    }
    for (int n : {0, 1, 2})
      ASSERT_TRUE(machines_[n]->shell(fmt::format("ip address add 10.9.0.{}/32 dev lo", n + 1)));
    for (const auto& [one, other] : {std::pair(0, 1), {0, 2}, {1, 2}}) {
      ASSERT_TRUE(
          machines_[one]->shell(fmt::format("ip link add to{} type veth peer name to{} netns {}",
                                            other, one, machines_[other]->pid())));
      for (const auto& [from, to] : {std::pair(one, other), {other, one}}) {
        ASSERT_TRUE(machines_[from]->shell(fmt::format(
            "ip link set to{0} up gso_max_segs 1; ip route add 10.9.0.{1} dev to{0} src 10.9.0.{2}",
            to, to + 1, from + 1)));
      }
    }
  }

  void start() {
    for (int rank : {0, 1, 2}) {
      ranks_.emplace_back(machines_[rank]->within(scenario({"loop", folder_ / "stop"})),
                          kOnCpu + Env{{"RANK", std::to_string(rank)},
                                       {"WORLD_SIZE", "3"},
                                       {"MASTER_ADDR", "10.9.0.1"},
                                       {"MASTER_PORT", "29500"},
                                       {"LOCKSTEP_TOKEN", "secret"},
                                       {"LOCKSTEP_TIMEOUT", "2"}});
    }
  }

  bool all_ready() {
    return std::all_of(ranks_.begin(), ranks_.end(),
                       [](Process& rank) { return rank.wait_for_output("ready"); });
  }

  // The packets go to a network card that does not exist, so the sender sees no error.
  void drop(int from, int to) {
    EXPECT_TRUE(machines_[from]->shell(fmt::format(
        "ip neighbour replace 10.9.0.{} lladdr 02:00:00:00:00:99 dev to{} nud permanent", to + 1,
        to)));
  }

  void expect_the_link_to_be_named() {
    for (Process& rank : ranks_) {
      const Outcome outcome = rank.wait();
      EXPECT_TRUE(failed(outcome, {"error: the link between ranks 1 and 2 failed"}));
      EXPECT_FALSE(contains(outcome.err, {"deadlock"})) << outcome;
    }
  }

  TempDir folder_;
  std::optional<Machine> machines_[3];
  std::list<Process> ranks_;
};

TEST_F(Triangle, H2_ALinkThatFailsBothWaysIsNamed) {
  start();
  ASSERT_TRUE(all_ready());
  drop(1, 2);
  drop(2, 1);
  expect_the_link_to_be_named();
}

TEST_F(Triangle, H2_ALinkThatFailsOneWayIsNamed) {
  start();
  ASSERT_TRUE(all_ready());
  drop(1, 2);
  expect_the_link_to_be_named();
}

TEST_F(Triangle, H2_ALinkThatDropsOnlyLargePacketsIsNamed) {
  start();
  ASSERT_TRUE(all_ready());
  ASSERT_TRUE(machines_[2]->shell("ip link set to1 mtu 600"));
  expect_the_link_to_be_named();
}

TEST_F(Triangle, H2_ALinkThatNeverComesAboutIsNamed) {
  drop(1, 2);
  start();
  expect_the_link_to_be_named();
}

TEST(FailureDetector, H2_ASlowLinkIsNoBrokenOne) {
  using namespace dist::detail;
  FailureDetector detector({.timeout = 2}, {Peer{}, Peer{}, Peer{}});
  const auto hear = [&](int now, uint64_t sent, uint64_t received) {
    detector.hear(0, {}, now);
    detector.hear(1, {.links = {{.peer = 2, .sent = sent}}}, now);
    detector.hear(2, {.awaited = 1, .blocked_seconds = 1, .links = {{1, 0, received, true}}}, now);
    return detector.verdict(now);
  };
  for (int now = 0; now < 10; ++now) EXPECT_FALSE(hear(now, 0, 0));        // The sender is slow.
  for (int now = 10; now < 20; ++now) EXPECT_FALSE(hear(now, 1000, now));  // The link is.
  EXPECT_FALSE(hear(21, 1000, 19));
  const std::optional<Failure> failure = hear(22, 1000, 19);
  ASSERT_TRUE(failure);
  EXPECT_TRUE(contains(failure->text, {"ranks 1 and 2", "981 bytes"}));
}

}  // namespace
}  // namespace lockstep::test
