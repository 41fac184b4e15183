// Which card each rank takes, that it touches no other, and what it says when it cannot have one.
// Only the emulator can show these; and planted bugs show that it would.
#include <csignal>
#include <list>
#include <sstream>

#include "lockstep/kernels/gpu.h"
#include "tests/gpu/machine.h"

namespace lockstep::test {
namespace {

using Cards = std::vector<int>;

// The cards on which the process had a context at any time up to its exit.
Cards cards_touched(const Outcome& outcome) {
  const std::string announcement = "emulator: context on card ";
  Cards cards;
  std::istringstream lines(outcome.err);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(announcement))
      cards.push_back(std::stoi(line.substr(announcement.size())));
  }
  return cards;
}

void expect_one_card_each(const std::vector<Outcome>& outcomes, const Cards& cards) {
  for (size_t rank = 0; rank < cards.size(); ++rank) {
    EXPECT_EQ(cards_touched(outcomes[rank]), Cards{cards[rank]}) << outcomes[rank];
  }
}

void expect_refusal(const std::vector<Outcome>& outcomes, Phrases phrases) {
  for (const Outcome& outcome : outcomes) {
    EXPECT_GT(outcome.code, 0) << outcome;
    EXPECT_LE(outcome.code, 2) << outcome;
    EXPECT_TRUE(contains(outcome.err, phrases));
  }
}

class GpuPlacement : public testing::Test {
 protected:
  void SetUp() override {
    if (const std::string why = cards(1).why_unusable(); !why.empty()) GTEST_SKIP() << why;
  }
  static Machine cards(int count, const std::string& order = "forward") {
    return {"", count, order};
  }
  static std::vector<Outcome> set_up(int card_count, int ranks, const Env& env) {
    return GpuJob(cards(card_count), ranks, "report", {}, env).wait();
  }
};

TEST_F(GpuPlacement, ReducingThroughTheHostTouchesNoOtherCard) {
  const Env env{{"LOCKSTEP_BACKEND", "gloo"}, {"LOCKSTEP_PROGRESS", "thread"}};
  const auto outcomes = GpuJob(cards(2), 2, "train", {}, env).finish();
  expect_one_card_each(outcomes, {0, 1});
  EXPECT_TRUE(contains(outcomes[1].out, {"device cuda:1", "back end tcp", "contexts [1]"}));
}

TEST_F(GpuPlacement, EightRanksTakeEightCards) {
  const auto outcomes = GpuJob(cards(8), 8, "cpu_inputs").finish();
  expect_one_card_each(outcomes, {0, 1, 2, 3, 4, 5, 6, 7});
  EXPECT_TRUE(contains(outcomes[7].out, {"back end nccl", "contexts [7]"}));
}

TEST_F(GpuPlacement, UsingTheGpuBeforeRankSetupTakesTheSameCard) {
  const auto local = [](int rank) { return Env{{"LOCAL_RANK", std::to_string(rank)}}; };
  expect_one_card_each(GpuJob(cards(2), 2, "early", {}, {}, local).finish(), {0, 1});
  expect_refusal(GpuJob(cards(2), 2, "early", {}, {{"LOCKSTEP_DEVICES", "1,0"}}, local).wait(),
                 {"already uses GPU", "before anything goes to the GPU"});
}

TEST_F(GpuPlacement, LoaderWorkersStayOffEveryCard) {
  const Env env{{"LOCKSTEP_DEVICES", "1,2"}};
  expect_one_card_each(GpuJob(cards(3), 2, "train", {"workers"}, env).finish(), {1, 2});
  const auto refused = GpuJob(cards(3), 2, "train", {"workers", "gpu_dataset"}, env).wait();
  expect_one_card_each(refused, {1, 2});
  expect_refusal(refused, {});
  EXPECT_TRUE(contains(refused[0].err + refused[1].err, {"must return CPU tensors"}));
}

TEST_F(GpuPlacement, SavedWeightsAndNewThreadsStayOnTheRanksCard) {
  const auto outcomes = GpuJob(cards(2), 2, "hand_over").finish();
  expect_one_card_each(outcomes, {0, 1});
  EXPECT_TRUE(contains(outcomes[1].out, {"loaded 7"}));
}

TEST_F(GpuPlacement, CpuInputsMoveToTheWrappedModel) {
  EXPECT_TRUE(contains(GpuJob(cards(1), 1, "cpu_inputs").finish()[0].out, {"output on cuda"}));
}

TEST_F(GpuPlacement, RanksThatShareACardReduceThroughTheHostAndAreTold) {
  const auto outcomes = GpuJob(cards(2), 3, "cpu_inputs").finish();
  expect_one_card_each(outcomes, {0, 1, 0});
  EXPECT_TRUE(contains(outcomes[0].err, {"through the host", "rank 0 and rank 2 share GPU 0"}));
  expect_refusal(set_up(2, 3, {{"LOCKSTEP_BACKEND", "nccl"}}), {"nccl", "share GPU 0"});
}

TEST_F(GpuPlacement, VisibleDevicesMayBeReorderedEmptyOrOnePerRank) {
  expect_one_card_each(set_up(4, 2, {{"CUDA_VISIBLE_DEVICES", "3,1"}}), {3, 1});

  const auto hidden = set_up(2, 2, {{"CUDA_VISIBLE_DEVICES", ""}});
  EXPECT_TRUE(contains(hidden[1].out, {"device cpu", "contexts []"}));
  EXPECT_TRUE(contains(hidden[0].err, {"using the CPU", "CUDA_VISIBLE_DEVICES=\"\""}));

  const auto isolated = GpuJob(cards(3), 2, "cpu_inputs", {}, {}, [](int rank) {
                          return Env{{"CUDA_VISIBLE_DEVICES", std::to_string(rank + 1)}};
                        }).finish();
  expect_one_card_each(isolated, {1, 2});
  EXPECT_TRUE(contains(isolated[1].out, {"device cuda:0", "back end nccl"}));
}

TEST_F(GpuPlacement, AWrongListOfDevicesIsRefused) {
  expect_refusal(set_up(2, 2, {{"LOCKSTEP_DEVICES", "0,5"}}), {"rank 1", "GPU 5", "sees 2"});
  expect_refusal(set_up(2, 2, {{"LOCKSTEP_DEVICES", "1"}}), {"--devices lists 1 for 2 ranks"});
}

TEST_F(GpuPlacement, AutoUsesTheCpuAndSaysWhyWhileAskingForCudaFails) {
  for (const auto& [fault, cause] :
       {std::pair{"no_driver", "no NVIDIA driver"}, std::pair{"old_driver", "CUDA 11.4 at most"},
        std::pair{"old_card", "compute capability 6.1"}}) {
    const Outcome automatic = set_up(1, 1, {{"EMULATOR_FAULT", fault}})[0];
    EXPECT_TRUE(contains(automatic.out, {"device cpu", cause}));
    EXPECT_EQ(cards_touched(automatic), Cards{});
    expect_refusal(set_up(1, 2, {{"EMULATOR_FAULT", fault}, {"LOCKSTEP_DEVICE", "cuda"}}), {cause});
  }
  expect_one_card_each(set_up(2, 1, {{"EMULATOR_FAULT", "old_card"}}), {1});
}

TEST_F(GpuPlacement, OneRankWithoutACardTakesAllToTheCpu) {
  const auto outcomes = GpuJob(cards(2), 2, "cpu_inputs", {}, {}, [](int rank) {
                          return Env{{"EMULATOR_FAULT", rank == 1 ? "no_driver" : ""}};
                        }).finish();
  EXPECT_TRUE(contains(outcomes[0].out, {"output on cpu", "on rank 1, no NVIDIA driver"}));
  EXPECT_EQ(cards_touched(outcomes[0]), Cards{});
}

TEST_F(GpuPlacement, WithoutOneNcclRanksReduceThroughTheHost) {
  for (const auto& [fault, cause] : {std::pair{"without_libnccl.so.2", "NCCL cannot be loaded"},
                                     std::pair{"other_nccl", "rank 1 has NCCL 2.21.5"}}) {
    const auto own = [fault = fault](int rank) {
      return Env{{"EMULATOR_FAULT", rank == 1 ? fault : ""}};
    };
    EXPECT_TRUE(contains(GpuJob(cards(2), 2, "cpu_inputs", {}, {}, own).finish()[0].err,
                         {"through the host", cause}));
    expect_refusal(GpuJob(cards(2), 2, "report", {}, {{"LOCKSTEP_BACKEND", "nccl"}}, own).wait(),
                   {cause});
  }
}

const Env kOldNccl{{"EMULATOR_NCCL", "22304"}};

TEST_F(GpuPlacement, AnOldNcclLeavesNoContextOnCardZero) {
  for (const Args& words : {Args{"train", "graph"}, Args{"separate_messages", ""}}) {
    const auto outcomes = GpuJob(cards(2), 2, words[0], {words[1]}, kOldNccl).finish();
    expect_one_card_each(outcomes, {0, 1});
    EXPECT_TRUE(contains(outcomes[1].out, {"back end nccl"}));
  }
}

TEST_F(GpuPlacement, ARankThatDiesWhileNcclBlocksIsNamed) {
  for (Env env : {Env{}, kOldNccl, Env{{"NCCL_COMM_BLOCKING", "1"}}}) {
    env["EMULATOR_FAULT"] = "killed_in_nccl";
    expect_refusal({GpuJob(cards(2), 2, "report", {}, env).wait()[0]}, {"error: rank 1"});
  }
}

// With three ranks, NCCL's own mean would round a third.
TEST_F(GpuPlacement, NcclGivesTheCpusResultsAtThreeRanks) {
  EXPECT_TRUE(contains(GpuJob(cards(3), 3, "collectives").finish()[0].out, {"back end nccl"}));
}

// As `srun --gpus-per-task=1` starts them: each task sees one card, and calls it 0.
std::vector<Outcome> run_slurm_tasks(const Machine& machine, const Env& shared) {
  const TempDir folder;
  std::list<Process> tasks;
  for (const char* task : {"0", "1"}) {
    Env env = shared;
    env.insert({{"SLURM_PROCID", task},
                {"SLURM_LOCALID", task},
                {"SLURM_STEP_NUM_TASKS", "2"},
                {"SLURM_STEP_NUM_NODES", "1"},
                {"SLURM_JOB_ID", "7"},
                {"SLURM_STEP_ID", "0"},
                {"TMPDIR", folder.path()},
                {"CUDA_VISIBLE_DEVICES", task}});
    tasks.emplace_back(Args{machine.program("gpu_rank"), "cpu_inputs", folder.path()},
                       machine.env(env));
  }
  return {tasks.front().wait(), tasks.back().wait()};
}

TEST_F(GpuPlacement, SlurmTasksWithACardEachUseNcclOrAreToldWhyNot) {
  for (const Env& version : {Env{}, kOldNccl}) {
    for (const auto& [fault, notice] :
         {std::pair{"", ""},
          std::pair{"nccl_cannot_reach", "NCCL does not connect: on rank 1, ncclAllReduce failed"},
          std::pair{"nccl_without_network", "on rank 0, ncclGetUniqueId failed"},
          std::pair{"mig", "through the host: the GPU is a MIG slice"}}) {
      Env env = version;
      env["EMULATOR_FAULT"] = fault;
      const auto outcomes = run_slurm_tasks(cards(2), env);
      expect_one_card_each(outcomes, {0, 1});
      EXPECT_TRUE(contains(outcomes[0].err, {notice}));
      for (const Outcome& outcome : outcomes) {
        EXPECT_EQ(outcome.code, 0) << outcome;
        EXPECT_TRUE(
            contains(outcome.out, {"output on cuda", *fault ? "back end shm" : "back end nccl"}));
      }
    }
  }
  expect_refusal(run_slurm_tasks(cards(2), {{"EMULATOR_FAULT", "nccl_cannot_reach"},
                                            {"LOCKSTEP_BACKEND", "nccl"}}),
                 {"NCCL does not connect: on rank 1"});
}

TEST_F(GpuPlacement, IsolatedRanksMayLeaveTheirDevicesToAuto) {
  const TempDir folder;
  Env env = cards(2).env({{"LOCKSTEP_DEVICES", "auto"}});
  env["CUDA_VISIBLE_DEVICES"] = "0,1";
  const Outcome outcome =
      run({cards(2).program("lockstep"), "run", "--nproc", "2", "--isolate-gpus",
           cards(2).program("gpu_rank"), "cpu_inputs", folder.path()},
          env);
  EXPECT_EQ(outcome.code, 0) << outcome;
  EXPECT_TRUE(contains(outcome.out, {"[rank 1] device cuda:0", "[rank 1] back end nccl"}));
  EXPECT_TRUE(contains(outcome.err, {"[rank 1] emulator: context on card 1"}));
  EXPECT_FALSE(contains(outcome.err, {"[rank 1] emulator: context on card 0"}));
}

TEST_F(GpuPlacement, CublasIsNeededOnlyByLargeProducts) {
  const Env env = cards(1).env({{"EMULATOR_FAULT", "without_libcublas.so.13"}});
  EXPECT_EQ(run({cards(1).program("toy_ddp")}, env).code, 0);
  expect_refusal(GpuJob(cards(1), 1, "train", {}, env).wait(), {"cuBLAS cannot be loaded"});
}

TEST_F(GpuPlacement, OneRankOnTwoCardsIsToldHowToUseBoth) {
  EXPECT_TRUE(contains(set_up(2, 1, {})[0].err,
                       {"using 1 of 2 GPUs", "world size counts processes", "--nproc 2"}));
  EXPECT_FALSE(contains(set_up(1, 1, {})[0].err, {"using 1 of"}));
}

TEST_F(GpuPlacement, ToyDdpShowsContextsMemoryAndWhereItReduced) {
  const Outcome outcome = run({cards(2).program("toy_ddp")}, cards(2).env({}));
  EXPECT_TRUE(contains(outcome.out, {"rank 1 on cuda:1", "contexts on GPU 1", "context 18 MiB",
                                     "cache", "tensors", "the GPU, through NCCL", "identical"}))
      << outcome;
  const Outcome driverless =
      run({cards(2).program("toy_ddp")}, cards(2).env({{"EMULATOR_FAULT", "no_driver"}}));
  EXPECT_TRUE(contains(driverless.out, {"rank 1 on cpu", "no NVIDIA driver"}));
}

TEST_F(GpuPlacement, OtherTestsProgramsLeaveAMachinesCardsAlone) {
  const Outcome outcome = run({cards(2).program("toy_ddp"), "--nproc", "1"});
  EXPECT_TRUE(contains(outcome.out, {"rank 0 on cpu"})) << outcome;
  EXPECT_EQ(outcome.err, "");
}

TEST_F(GpuPlacement, AGraphIsRefusedWhereItCannotBeRecorded) {
  expect_refusal(GpuJob(cards(1), 2, "train", {"graph"}).wait(), {"needs the nccl back end"});
  expect_refusal(GpuJob(cards(1), 1, "train", {"graph"}, {{"LOCKSTEP_DEVICE", "cpu"}}).wait(),
                 {"needs a GPU"});
}

TEST_F(GpuPlacement, AnAsynchronousNcclErrorEndsEveryRank) {
  expect_refusal(GpuJob(cards(2), 2, "train", {}, {{"EMULATOR_FAULT", "nccl_breaks"}}).wait(),
                 {"rank 1", "NCCL", "network error"});
}

TEST_F(GpuPlacement, ADeadRankIsNamedEvenIfNcclMissesItFirst) {
  GpuJob job(cards(2), 2, "train", {}, {{"EMULATOR_FAULT", "nccl_breaks"}});
  ASSERT_TRUE(job[1].wait_for_output("emulator: NCCL reports")) << job[1].err();
  job[0].signal(SIGKILL);
  EXPECT_TRUE(contains(job[1].wait().err, {"error: rank 0"}));
}

TEST_F(GpuPlacement, AStuckNcclCollectiveEndsAtTheWaitLimit) {
  const Env env{{"EMULATOR_FAULT", "nccl_hangs"}, {"LOCKSTEP_WAIT_LIMIT", "5"}};
  expect_refusal(GpuJob(cards(2), 2, "train", {}, env).wait(),
                 {"NCCL collective has not finished"});
}

using PlantedBug = GpuPlacement;

TEST_F(PlantedBug, AnUnboundThreadLeavesAContextOnCardZero) {
  const auto outcomes =
      GpuJob(cards(2), 2, "hand_over", {"only_free"}, {{"EMULATOR_FAULT", "unbound_threads"}})
          .wait();
  EXPECT_EQ(cards_touched(outcomes[1]), (Cards{1, 0})) << outcomes[1];
  EXPECT_TRUE(contains(outcomes[1].err, {"has contexts on GPUs 0 and 1"}));  // Real cards' check.
}

TEST_F(PlantedBug, AnOldNcclThatDoesNotBlockLeavesAContextOnCardZero) {
  Env env = kOldNccl;
  env["NCCL_COMM_BLOCKING"] = "0";
  EXPECT_EQ(cards_touched(set_up(2, 2, env)[1]), (Cards{1, 0}));
}

TEST_F(PlantedBug, AMissingStreamWaitChangesTheResult) {
  for (const char* backend : {"tcp", "nccl"}) {
    for (const char* fault : {"compute_never_waits", "communication_never_waits"}) {
      const Env env{{"EMULATOR_FAULT", fault}, {"LOCKSTEP_BACKEND", backend}};
      std::string errors;
      for (const char* order : {"forward", "reverse"}) {
        for (const Outcome& rank : GpuJob(cards(2, order), 2, "collectives", {}, env).wait())
          errors += rank.err;
      }
      EXPECT_TRUE(contains(errors, {"on the GPU and"})) << backend << ", " << fault;
    }
  }
}

// With the real libraries, which load without a GPU.
TEST(GpuBuild, CublasAndNcclLoadOnlyWhenAskedAndHaveEveryFunction) {
  if (!gpu::survey().built_with_cuda) GTEST_SKIP() << gpu::survey().problem;
  if (const std::string maps = "/proc/self/maps"; std::filesystem::exists(maps)) {
    EXPECT_FALSE(contains(read_file(maps), {"libcublas"}));
    EXPECT_FALSE(contains(read_file(maps), {"libnccl"}));
  }
  EXPECT_EQ(gpu::cublas().problem, "");
  EXPECT_FALSE(contains(gpu::nccl().problem, {"too old"}));
  EXPECT_EQ(gpu::devices_with_context(), Cards{});
}

}  // namespace
}  // namespace lockstep::test
