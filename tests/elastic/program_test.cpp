// A user's own program, rank.cpp, with faults at chosen places.
#include <csignal>

#include "tests/elastic/jobs.h"

namespace lockstep::test {
namespace {

Env fault(const std::string& place, int signal = SIGKILL) {
  return {{"FAULT", place}, {"SIGNAL", std::to_string(signal)}};
}

class ElasticProgram : public testing::Test {
 protected:
  ElasticJob& start(int ranks, const std::map<int, Env>& own, const Env& env = {}) {
    job_.reset();
    folder_.emplace();
    job_.emplace(Args{program(name_), folder_->path()}, shared_ + env).start(ranks, own);
    return *job_;
  }

  // Those processes end as one unbroken process does, and their programs saw what it saw.
  void expect_unbroken(std::initializer_list<int> survivors) {
    if (!alone_) {
      alone_ = run({program(name_), unbroken_.path()}, kOnCpu + shared_);
      ASSERT_EQ(occurrences(alone_->out, "\n"), 64U) << *alone_;
    }
    for (const int number : survivors) {
      const Outcome outcome = (*job_)[number].wait();
      ASSERT_EQ(outcome.code, 0) << job_->log();
      EXPECT_EQ(outcome.out, alone_->out) << job_->log();
    }
    for (const char* file : {"model.safetensors", "checkpoint.safetensors"})
      EXPECT_TRUE(read_file(*folder_ / file) == read_file(unbroken_ / file)) << file;
  }

  int steps_computed_by(int number) {
    const std::string text = (*job_)[number].err();
    return std::stoi(text.substr(text.rfind("computed ") + 9));
  }

  std::string name_ = "elastic_rank";
  Env shared_;
  const TempDir unbroken_;
  std::optional<Outcome> alone_;
  std::optional<TempDir> folder_;
  std::optional<ElasticJob> job_;
};

TEST_F(ElasticProgram, I2_AKillAnywhereCostsOneStepAtMost) {
  int trial = 0;
  for (const char* place : {"forward:1", "forward:20", "reduction:20", "update:20", "report:30",
                            "save:45", "evaluation:30", "forward:60", "update:60"}) {
    for (const int victim : {0, 2}) {
      SCOPED_TRACE(testing::Message() << place << " on rank " << victim);
      ElasticJob& job = start(3, {{victim, fault(place)}},
                              {{"LOCKSTEP_BACKEND", ++trial % 3 == 0 ? "tcp" : "shm"}});
      expect_unbroken({1, 2 - victim});
      EXPECT_EQ(job[victim].wait().code, 128 + SIGKILL);
      EXPECT_LE(steps_computed_by(1), 61);
      EXPECT_EQ(occurrences(job.log(), " died after step "), 1U) << job.log();
    }
  }
}

TEST_F(ElasticProgram, I2_ARankThatLagsIsGivenTheStep) {
  for (const std::string step : {"20", "30", "60"}) {
    start(4, {{1, fault("report:" + step)}, {0, {{"LAG", step}}}});
    expect_unbroken({0, 2, 3});
  }
}

TEST_F(ElasticProgram, I2_AKillWhileRegrouping) {
  for (const int second : {0, 2}) {
    start(4, {{1, fault("forward:20")}, {second, fault("regroup:1")}});
    expect_unbroken({2 - second, 3});
    EXPECT_LE(steps_computed_by(3), 61);
  }
}

TEST_F(ElasticProgram, EitherOfTwoGoesOnAlone) {
  for (const int victim : {0, 1}) {
    start(2, {{victim, fault("reduction:7")}});
    expect_unbroken({1 - victim});
  }
}

TEST_F(ElasticProgram, I3_AFrozenRankIsEvictedAndWritesNothingWhenWoken) {
  ElasticJob& job = start(3, {{0, fault("save:45", SIGSTOP)}}, {{"LOCKSTEP_TIMEOUT", "3"}});
  expect_unbroken({1, 2});
  EXPECT_TRUE(contains(job[1].err(), {"rank 0 (pid", "gave no sign of life after step 45"}));
  // The others' ports refuse it now, as if they had died and left the run to it.
  std::filesystem::remove(*folder_ / "model.safetensors");
  std::filesystem::remove(*folder_ / "checkpoint.safetensors");
  job[0].signal(SIGCONT);
  EXPECT_TRUE(failed(job[0].wait(), {"was suspended", "only 1 of the job's 3 ranks", "--join"}));
  EXPECT_FALSE(exists(*folder_ / "model.safetensors"));
  EXPECT_FALSE(exists(*folder_ / "checkpoint.safetensors"));
}

TEST_F(ElasticProgram, I3_ARankThatWakesInMidRunIsToldThatItIsOut) {
  ElasticJob& job = start(3, {{2, fault("forward:5", SIGSTOP)}, {0, {{"AWAIT", "5:4"}}}},
                          {{"LOCKSTEP_TIMEOUT", "3"}});
  ASSERT_TRUE(job.wait_for("Going on with 2 ranks")) << job.log();
  job[2].signal(SIGCONT);
  EXPECT_TRUE(failed(job[2].wait(), {"the job went on without this process"}));
  job.join();
  job.join();
  expect_unbroken({0, 1, 3, 4});
}

TEST_F(ElasticProgram, AnExceptionStillEndsTheJob) {
  ElasticJob& job = start(3, {{1, fault("forward:20", 0)}});
  EXPECT_TRUE(failed(job[1].wait(), {"a planted error"}));
  for (const int rank : {0, 2}) EXPECT_TRUE(failed(job[rank].wait(), {"rank 1 left the job"}));
}

TEST_F(ElasticProgram, SigtermTakesOneRankAwayAndSigintStopsAll) {
  ElasticJob& job = start(3, {{0, fault("forward:15", SIGTERM)}, {1, fault("report:40", SIGINT)}});
  EXPECT_EQ(job[0].wait().code, 128 + SIGTERM);
  for (const int rank : {1, 2}) EXPECT_TRUE(succeeded(job[rank].wait(), {"stopped after 41"}));
  EXPECT_TRUE(contains(job[1].err(), {"left on SIGTERM after step 16"}));
}

// During the warm-up; after set_lr; after a new optimizer group. Then the joiner is left alone.
TEST_F(ElasticProgram, I4_AJoinerCatchesUpAtAnyTime) {
  for (const char* when : {"0:2", "16:2", "31:2"}) {
    SCOPED_TRACE(when);
    ElasticJob& job = start(1, {{0, Env{{"AWAIT", when}} + fault("forward:50")}});
    ASSERT_TRUE(job.wait_for("awaiting"));
    job.join();
    expect_unbroken({1});
    EXPECT_LT(steps_computed_by(1), 61 - std::stoi(when));
  }
}

TEST_F(ElasticProgram, I4_OtherDataOrAnotherTokenIsRefused) {
  ElasticJob& job = start(2, {{0, {{"AWAIT", "5:3"}}}});
  EXPECT_TRUE(
      failed(job.join({{"LOCKSTEP_TOKEN", "guess"}}).wait(), {"token is not the job's"}, 2));
  EXPECT_TRUE(failed(job.join({{"LOCKSTEP_TOKEN", ""}}).wait(), {"needs the job's token"}, 2));
  EXPECT_TRUE(failed(job.join({{"DATA", "2"}}).wait(), {"another run", "dataset: 96 rows"}, 2));
  job.join();
  expect_unbroken({0, 1, 5});
  EXPECT_EQ(occurrences(job.log(), "Going on with"), 1U) << job.log();
}

TEST_F(ElasticProgram, I5_ASlowTransferIsNoSilence) {
  ElasticJob& job = start(2, {{0, {{"AWAIT", "5:3"}}}}, {{"LOCKSTEP_TIMEOUT", "3"}});
  ASSERT_TRUE(job.wait_for("awaiting"));
  job.join(fault("transfer:0", -4));
  expect_unbroken({0, 1, 2});
}

TEST_F(ElasticProgram, I5_TheDonorDiesMidway) {
  ElasticJob& job = start(2, {{0, Env{{"AWAIT", "5:3"}} + fault("transfer:0")}});
  ASSERT_TRUE(job.wait_for("awaiting"));
  job.join();
  expect_unbroken({1, 2});
  EXPECT_EQ(job[0].wait().code, 128 + SIGKILL);
}

TEST_F(ElasticProgram, I5_TheJoinerDiesOrFailsMidway) {
  for (const Env& end : {fault("transfer:0"), fault("report:3", 0)}) {
    ElasticJob& job = start(2, {{0, {{"AWAIT", "5:4"}}}});
    ASSERT_TRUE(job.wait_for("awaiting"));
    EXPECT_NE(job.join(end).wait().code, 0);
    job.join();
    job.join();
    expect_unbroken({0, 1, 3, 4});
  }
}

TEST_F(ElasticProgram, I5_AJoinerWhoseOnlyDonorDiesEnds) {
  ElasticJob& job = start(1, {{0, Env{{"AWAIT", "5:2"}} + fault("transfer:0")}});
  ASSERT_TRUE(job.wait_for("awaiting"));
  EXPECT_TRUE(failed(job.join().wait(), {"before this process had received its state"}));
}

TEST_F(ElasticProgram, OnNcclAKillAndAJoinChangeNoBit) {
  name_ = "elastic_rank_emulated";
  if (!std::filesystem::exists(program(name_))) GTEST_SKIP() << "this build has no emulator";
  shared_ = {
      {"LOCKSTEP_DEVICE", "cuda"}, {"EMULATOR_GPUS", "4"}, {"CUDA_VISIBLE_DEVICES", "0,1,2,3"}};
  ElasticJob& job =
      start(3, {{0, fault("forward:9")}, {1, {{"AWAIT", "9:3"}}}, {2, fault("update:50")}});
  ASSERT_TRUE(job.wait_for("Going on with 2 ranks")) << job.log();
  job.join({{"LOCKSTEP_DEVICES", "3"}});
  expect_unbroken({1, 3});
  EXPECT_TRUE(contains(job[1].err(), {"2 ranks on nccl"}));
}

}  // namespace
}  // namespace lockstep::test
