// `lockstep train --elastic`, with faults from outside.
#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <random>
#include <sstream>
#include <thread>

#include "tests/elastic/jobs.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

const fs::path kFashionMnist = "/usr/share/datasets/fashion-mnist";

int64_t steps_in(const fs::path& folder) {
  const fs::path metrics = folder / "metrics.jsonl";
  return exists(metrics) ? static_cast<int64_t>(occurrences(read_file(metrics), "\n")) : 0;
}

// The job is endless until SIGINT, so that no fault can come too late. One process then takes as
// many steps.
class ElasticCommand : public testing::Test {
 protected:
  Args train(const fs::path& out, const std::string& steps = "1000000000") const {
    return Args{program("lockstep"), "train"} + model_ +
           Args{"--exact", "--eval-every", eval_every_, "--out", out, "--steps", steps, "--json"};
  }

  bool goes_on(const fs::path& folder) const {
    const int64_t before = steps_in(folder);
    return eventually([&] { return steps_in(folder) > before + 2; });
  }

  // Both are resumed for one more step, which makes up for an evaluation that the stop cut short.
  void expect_unbroken(const fs::path& folder) const {
    const std::string steps = std::to_string(steps_in(folder) + 1);
    ASSERT_TRUE(succeeded(run(train(folder, steps) + Args{"--resume"}, kOnCpu)));
    ASSERT_TRUE(succeeded(run(train(temp_ / "alone", steps) + Args{"--overwrite"}, kOnCpu, 600)));
    EXPECT_TRUE(same_run(folder, temp_ / "alone"));
  }

  void stop(ElasticJob& job, const std::vector<size_t>& members) const {
    job[members.back()].signal(SIGINT);
    for (const size_t number : members) ASSERT_EQ(job[number].wait().code, 130) << job.log();
  }

  static size_t changes_in(const fs::path& folder, const std::string& event) {
    const fs::path path = folder / "ranks.jsonl";
    return exists(path) ? occurrences(read_file(path), R"("event":")" + event) : 0;
  }

  void lose_and_gain_a_rank();
  void split(int ranks, int on_first);

  Args model_{"mlp",     "--data", "synthetic", "--width", "8",           "--dropout", "0.1",
              "--batch", "64",     "--clip",    "1",       "--optimizer", "adamw"};
  std::string eval_every_ = "40";
  const TempDir temp_;
  const fs::path out_ = temp_ / "run";
};

TEST_F(ElasticCommand, I1_RankZeroIsKilledAndThenItsSuccessor) {
  ElasticJob job(train(out_), {});
  job.start(3);
  for (const int victim : {0, 1}) {
    ASSERT_TRUE(goes_on(out_)) << job.log();
    job[victim].signal(SIGKILL);
    ASSERT_TRUE(job[victim + 1].wait_for_output("The run is now saved in")) << job.log();
  }
  ASSERT_TRUE(goes_on(out_)) << job.log();
  stop(job, {2});
  size_t checkpoints = 0;
  for (const auto& entry : fs::directory_iterator(out_))
    checkpoints += entry.path().filename().string().starts_with("checkpoint");
  EXPECT_EQ(checkpoints, 1U);
  expect_unbroken(out_);

  EXPECT_TRUE(contains(job[2].err(), {fmt::format("rank 0 (pid {} on ", job[1].pid()),
                                      ") died after step ", "Going on with 1 rank, after "}));
  ASSERT_TRUE(succeeded(run({program("lockstep"), "explain", out_})));
  EXPECT_TRUE(contains(read_file(out_ / "report.html"),
                       {"2 ranks left and 0 joined", fmt::format(R"("pid":{})", job[0].pid())}));
}

// The test's own ranks are the launcher's children.
std::vector<pid_t> ranks_under(const Process& launcher) {
  std::vector<pid_t> pids(3);
  std::istringstream children(
      read_file(fmt::format("/proc/{0}/task/{0}/children", launcher.pid())));
  for (pid_t pid = 0; children >> pid;) {
    const std::string variables = '\0' + read_file(fmt::format("/proc/{}/environ", pid));
    const size_t at = variables.find(std::string("\0RANK=", 6));
    if (at != variables.npos) pids.at(variables[at + 6] - '0') = pid;
  }
  return pids;
}

TEST_F(ElasticCommand, TheLauncherLetsSurvivorsRunAndGoesByTheLastGeneration) {
  if (!fs::exists("/proc/thread-self/children")) GTEST_SKIP() << "/proc lists no children";
  Process launcher(train(out_) + Args{"--elastic", "--nproc", "3", "--timeout", "3"}, kOnCpu);
  ASSERT_TRUE(goes_on(out_)) << launcher.err();
  const std::vector<pid_t> ranks = ranks_under(launcher);
  ASSERT_EQ(std::count(ranks.begin(), ranks.end(), 0), 0);
  kill(ranks[0], SIGSTOP);
  ASSERT_TRUE(launcher.wait_for_output("Going on with 2 ranks")) << launcher.err();
  kill(ranks[1], SIGKILL);
  ASSERT_TRUE(launcher.wait_for_output("Going on with 1 rank")) << launcher.err();
  kill(ranks[2], SIGINT);
  EXPECT_TRUE(failed(launcher.wait(), {"and saved", "the job was stopped by SIGINT"}, 130));
  expect_unbroken(out_);
}

TEST_F(ElasticCommand, RunExitsWithZeroIfTheLastGenerationFinished) {
  const auto launch = [&](const Args& flags) {
    return run(
        Args{program("lockstep"), "run", "--nproc", "3"} + flags +
            Args{"sh", "-c", R"(if [ $RANK = 0 ]; then export FAULT=forward:9; fi; exec "$@")",
                 "sh", program("elastic_rank"), temp_.path()},
        kOnCpu);
  };
  EXPECT_TRUE(succeeded(launch({"--elastic"}), {"[rank 2] 60 "}));
  EXPECT_TRUE(failed(launch({}), {"rank 0 failed first"}, 128 + SIGKILL));
}

TEST_F(ElasticCommand, WithTooFewRanksItSavesAndStops) {
  ElasticJob job(train(out_) + Args{"--min-ranks", "2"}, {});
  job.start(2);
  ASSERT_TRUE(goes_on(out_)) << job.log();
  job[0].signal(SIGKILL);
  EXPECT_TRUE(failed(job[1].wait(), {"and saved", "--min-ranks is 2"}));
  expect_unbroken(out_);
}

TEST_F(ElasticCommand, I4_OtherFlagsAreRefusedAndAJoinerInheritsAResumedRun) {
  ASSERT_TRUE(succeeded(run(train(out_, "40"), kOnCpu)));
  ElasticJob job(train(out_) + Args{"--resume"}, {});
  job.start(1);
  EXPECT_TRUE(failed(job.join({}, {"--lr", "0.5"}).wait(), {"another run", "lr=0.5"}, 2));
  EXPECT_TRUE(failed(job.join({}, {"--steps", "99999"}).wait(), {"another run", "99999"}, 2));
  // As on another machine, where that folder is somebody else's.
  fs::create_directory(temp_ / "taken");
  write_file(temp_ / "taken/model.safetensors", "mine");
  ASSERT_TRUE(job.join({}, {"--out", temp_ / "taken"}).wait_for_output("Joined")) << job.log();
  job[0].signal(SIGKILL);
  ASSERT_TRUE(goes_on(temp_ / "taken.rescued-1")) << job.log();
  stop(job, {3});
  EXPECT_EQ(read_file(temp_ / "taken/model.safetensors"), "mine");
  expect_unbroken(temp_ / "taken.rescued-1");
}

TEST_F(ElasticCommand, AJoinerNeedsAPlaceToWriteAndMayOverwriteIt) {
  const fs::path old = temp_ / "old";
  ASSERT_TRUE(succeeded(run(train(old, "2") + Args{"--seed", "5"}, kOnCpu)));
  ElasticJob job(train(out_), {});
  job.start(1);
  const Args in_a_file{"--out", old / "metrics.jsonl/run"};
  EXPECT_TRUE(failed(job.join({}, in_a_file).wait(), {"cannot write in"}, 2));
  ASSERT_TRUE(job.join({}, {"--out", old, "--overwrite"}).wait_for_output("Joined")) << job.log();
  job[0].signal(SIGKILL);
  ASSERT_TRUE(job[2].wait_for_output("The run is now saved in")) << job.log();
  ASSERT_TRUE(goes_on(old)) << job.log();
  stop(job, {2});
  EXPECT_FALSE(contains(read_file(old / "flags.json"), {"--seed"}));
  expect_unbroken(old);
}

TEST_F(ElasticCommand, ARankThatStalledForLessThanTheTimeoutOutlivesAKill) {
  ElasticJob job(train(out_), {});
  job.start(2);
  ASSERT_TRUE(goes_on(out_)) << job.log();
  job[1].signal(SIGSTOP);
  std::this_thread::sleep_for(std::chrono::seconds(2));
  job[0].signal(SIGKILL);
  job[0].wait();
  job[1].signal(SIGCONT);
  ASSERT_TRUE(job[1].wait_for_output("The run is now saved in")) << job.log();
  stop(job, {1});
  expect_unbroken(out_);
}

TEST_F(ElasticCommand, SharesFollowTheRanks) {
  for (const std::string shares : {"auto", "4,1,3"}) {
    ElasticJob job(train(temp_ / shares) + Args{"--shares", shares}, {});
    job.start(3);
    ASSERT_TRUE(goes_on(temp_ / shares)) << job.log();
    job[1].signal(SIGKILL);
    ASSERT_TRUE(job.join().wait_for_output("Joined")) << job.log();
    const int64_t joined = steps_in(temp_ / shares);
    ASSERT_TRUE(eventually([&] { return steps_in(temp_ / shares) > joined + 60; })) << job.log();
    stop(job, {0, 2, 3});
    expect_unbroken(temp_ / shares);
  }
}

void ElasticCommand::lose_and_gain_a_rank() {
  eval_every_ = "10";
  ElasticJob job(train(out_), {});
  job.start(3);
  ASSERT_TRUE(goes_on(out_)) << job.log();
  job[0].signal(SIGKILL);
  ASSERT_TRUE(job[1].wait_for_output("The run is now saved in")) << job.log();
  ASSERT_TRUE(job.join().wait_for_output("Joined")) << job.log();
  ASSERT_TRUE(goes_on(out_)) << job.log();
  stop(job, {1, 2, 3});
  expect_unbroken(out_);
}

using SlowElasticModels = ElasticCommand;

TEST_F(SlowElasticModels, ResNetKeepsItsBytesAndRunningStatistics) {
  model_ = {"resnet", "--data", "synthetic", "--width", "2", "--batch", "12", "--bn-group", "4"};
  lose_and_gain_a_rank();
}

TEST_F(SlowElasticModels, LlamaKeepsItsBytesInFullAndWithLora) {
  const Args common{"llama", "--data", "synthetic", "--context", "8", "--batch", "6"};
  model_ = common + Args{"--layers", "1", "--width", "16", "--dropout", "0.1"};
  ASSERT_NO_FATAL_FAILURE(lose_and_gain_a_rank());
  fs::rename(out_, temp_ / "base");
  model_ = common + Args{"--init", temp_ / "base", "--lora", "2"};
  lose_and_gain_a_rank();
}

TEST_F(ElasticCommand, WhatCannotBeElasticIsRefused) {
  const auto attempt = [&](const Args& flags) { return run(train(out_, "2") + flags, kOnCpu); };
  EXPECT_TRUE(failed(attempt({"--min-ranks", "2"}), {"Add --elastic"}, 2));
  EXPECT_TRUE(failed(attempt({"--elastic", "--min-ranks", "2"}), {"starts with 1"}, 2));
  EXPECT_TRUE(failed(attempt({"--elastic", "--backend", "mpi"}), {"mpi back end"}, 2));
  EXPECT_TRUE(failed(attempt({"--join", "somewhere"}), {"tcp://HOST:PORT"}, 2));
  EXPECT_TRUE(succeeded(attempt({"--elastic"}), {R"("ranks": 1)"}));

  Ranks plain(2, train(temp_ / "plain"), kOnCpu);
  ASSERT_TRUE(goes_on(temp_ / "plain"));
  EXPECT_TRUE(
      failed(run(train(out_) + Args{"--join", "tcp://127.0.0.1:" + plain.port().text()}, kElastic),
             {"not started with --elastic"}, 2));
}

// The first machine has rank 0. Each has an --out of its own, as it would have a disk.
void ElasticCommand::split(int ranks, int on_first) {
  const Network network(2);
  ElasticJob job(Args{"sh", "-c", R"(cd "$DISK" && exec "$@")", "sh"} + train("run"),
                 {{"LOCKSTEP_TIMEOUT", "3"}});
  std::vector<const Machine*> places;
  std::map<int, Env> own;
  std::vector<size_t> sides[2];
  for (int rank = 0; rank < ranks; ++rank) {
    const int side = rank < on_first ? 0 : 1;
    fs::create_directory(own[rank]["DISK"] = temp_ / std::to_string(side));
    places.push_back(network[side]);
    sides[side].push_back(rank);
  }
  job.start(ranks, own, places);
  ASSERT_TRUE(goes_on(temp_ / "0/run")) << job.log();
  network.set_cut(1, true);

  const int winner = 2 * on_first >= ranks ? 0 : 1;
  for (const size_t rank : sides[1 - winner])
    EXPECT_TRUE(failed(job[rank].wait(), {"so it stops, and writes nothing"})) << job.log();
  const fs::path folder = temp_ / fmt::format("{}/run", winner);
  ASSERT_TRUE(goes_on(folder)) << job.log();
  stop(job, sides[winner]);
  EXPECT_FALSE(exists(temp_ / fmt::format("{}/run/checkpoint.safetensors", 1 - winner)));
  EXPECT_EQ(exists(temp_ / "1/run"), winner == 1);
  EXPECT_EQ(changes_in(folder, "left"), sides[1 - winner].size());
  expect_unbroken(folder);
}

class ElasticNetwork : public ElasticCommand {
  void SetUp() override {
    if (const std::string why = Machine::problem(); !why.empty()) GTEST_SKIP() << why;
  }
};

TEST_F(ElasticNetwork, I3_OfTwoAndThreeTheThreeGoOn) { split(5, 2); }
TEST_F(ElasticNetwork, I3_OfTwoAndTwoRankZerosSideGoesOn) { split(4, 2); }

class SlowElastic : public ElasticCommand {
  void SetUp() override {
    if (!exists(kFashionMnist)) GTEST_SKIP() << "Fashion-MNIST is not installed";
    model_ = {"mlp", "--data", kFashionMnist, "--width", "32", "--dropout", "0.1", "--clip", "1"};
    eval_every_ = "500";
  }
};

// Each fault falls wherever the job then is. No checkpoint is left for it to return to.
TEST_F(SlowElastic, ThirtyKillsFreezesAndJoinsChangeNoByte) {
  ElasticJob job(train(out_), {{"LOCKSTEP_TIMEOUT", "3"}});
  job.start(4);
  std::vector<size_t> members{0, 1, 2, 3};  // By rank.
  std::mt19937 random(14);
  size_t left = 0, joined = 0, freezes = 0, writers_lost = 0;
  ASSERT_TRUE(goes_on(out_)) << job.log();
  for (int event = 0; event < 30; ++event) {
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 200'000));
    fs::remove(out_ / "checkpoint.safetensors");
    std::optional<size_t> frozen;
    if (members.size() == 1 || (members.size() < 5 && random() % 2 == 0)) {
      job.join();
      members.push_back(job.size() - 1);
      ++joined;
    } else {
      const size_t rank = random() % members.size();
      if (random() % 2 == 0 && (rank > 0 || members.size() > 2)) frozen = members[rank];
      job[members[rank]].signal(frozen ? SIGSTOP : SIGKILL);
      members.erase(members.begin() + static_cast<ptrdiff_t>(rank));
      ++left, freezes += frozen.has_value(), writers_lost += rank == 0;
    }
    ASSERT_TRUE(eventually([&] {
      return changes_in(out_, "left") == left && changes_in(out_, "joined") == joined;
    })) << job.log();
    if (frozen) {
      job[*frozen].signal(SIGCONT);
      EXPECT_EQ(job[*frozen].wait().code, 1) << job.log();
    }
    ASSERT_TRUE(goes_on(out_)) << job.log();
  }
  EXPECT_GE(freezes, 3U);
  EXPECT_GE(writers_lost, 3U);
  stop(job, members);
  EXPECT_FALSE(exists(temp_ / "run.rescued-1"));
  expect_unbroken(out_);
  fmt::print("{} kills, {} freezes and {} joins in {} steps; rank 0 was lost {} times\n",
             left - freezes, freezes, joined, steps_in(out_), writers_lost);
}

// Rank 0's machine is cut off. It comes back, joins, and outlives the others.
TEST_F(SlowElastic, ACutLinkAmongThreeMachinesChangesNoByte) {
  if (const std::string why = Machine::problem(); !why.empty()) GTEST_SKIP() << why;
  const Network network(3);
  ElasticJob job(train(out_), {{"LOCKSTEP_TIMEOUT", "3"}});
  job.start(3, {}, {network[0], network[1], network[2]});
  ASSERT_TRUE(goes_on(out_)) << job.log();
  network.set_cut(0, true);
  EXPECT_TRUE(failed(job[0].wait(), {"reaches only 1 of the job's 3 ranks"}));
  ASSERT_TRUE(job[1].wait_for_output("The run is now saved in")) << job.log();
  network.set_cut(0, false);
  ASSERT_TRUE(job.join({}, {}, network[0]).wait_for_output("Joined")) << job.log();
  ASSERT_TRUE(goes_on(out_)) << job.log();
  for (const int victim : {1, 2}) job[victim].signal(SIGKILL);
  ASSERT_TRUE(job[3].wait_for_output("The run is now saved in")) << job.log();
  ASSERT_TRUE(goes_on(out_)) << job.log();
  stop(job, {3});
  expect_unbroken(out_);
}

}  // namespace
}  // namespace lockstep::test
