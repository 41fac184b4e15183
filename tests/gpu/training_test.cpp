// Ranks that train on GPUs: on the emulator in both orders, and on real cards where there are any.
#include <csignal>

#include "lockstep/kernels/gpu.h"
#include "lockstep/tensor/random.h"
#include "lockstep/tensor/safetensors.h"
#include "tests/gpu/machine.h"

namespace lockstep::test {
namespace {

class GpuTraining : public testing::TestWithParam<Machine> {
 protected:
  void SetUp() override {
    if (const std::string why = GetParam().why_unusable(); !why.empty()) GTEST_SKIP() << why;
  }

  static GpuJob start(int ranks, const std::string& backend, const std::string& scenario,
                      const Args& words = {}, Env env = {}) {
    const Machine& machine = GetParam();
    env.insert({{"LOCKSTEP_DEVICE", "cuda"}, {"LOCKSTEP_BACKEND", backend}});
    return {machine,
            ranks,
            scenario,
            words,
            env,
            [&](int rank) {
return backend == "nccl" ? machine.nccl_env(rank, ranks) : Env{}; }};
  }

  static NamedTensors on_cpu(const Args& words = {}) {
    return start(1, "auto", "train", words, {{"LOCKSTEP_DEVICE", "cpu"}}).weights();
  }

  // `lockstep train`, for a few steps.
  static NamedTensors command(Args flags, const Args& more) {
    const TempDir folder;
    flags.insert(flags.begin(), {GetParam().program("lockstep"), "train"});
    flags.insert(flags.end(), {"--out", folder / "run", "--steps", "4", "--batch", "4",
                               "--optimizer", "sgd", "--lr", "0.05"});
    flags.insert(flags.end(), more.begin(), more.end());
    const Outcome outcome = run(flags, GetParam().env({}));
    EXPECT_EQ(outcome.code, 0) << outcome;
    return load_safetensors(folder / "run/model.safetensors").tensors;
  }

  static void expect_command_like_cpu(const Args& flags) {
    const NamedTensors eager = command(flags, {"--device", "cuda"});
    EXPECT_TRUE(same_weights(eager, command(flags, {"--device", "cpu"}), 2e-5));
    EXPECT_TRUE(same_weights(command(flags, {"--device", "cuda", "--cuda-graph"}), eager, 0));
  }
};

TEST_P(GpuTraining, OneRankFollowsTheCpu) {
  GpuJob job = start(1, "auto", "train", {"adamw"});
  EXPECT_TRUE(same_weights(job.weights(), on_cpu({"adamw"}), 1e-4));
  EXPECT_TRUE(contains(job[0].out(), {"new allocations 0"}));
}

TEST_P(GpuTraining, OneRankCollectivesAreCopies) { start(1, "auto", "collectives").finish(); }

TEST_P(GpuTraining, OneRankInBf16StaysNearF32) {
  if (GetParam().emulated_cards == 0 && gpu::survey().cards[0].capability < 80) {
    GTEST_SKIP() << "this card has no bf16";
  }
  const NamedTensors halves = start(1, "auto", "train", {"bf16"}).weights(), singles = on_cpu();
  EXPECT_TRUE(same_weights(halves, singles, 1e-2));
  EXPECT_FALSE(same_weights(halves, singles, 2e-5));
}

TEST_P(GpuTraining, OneRankTrainsTheCnn) {
  const TempDir folder;
  save_safetensors(folder / "data.safetensors",
                   {{"x", rand({16, 1, 12, 12})}, {"y", randint(0, 3, {16})}});
  expect_command_like_cpu(
      {"cnn", "--data", folder / "data.safetensors", "--channels", "4", "--width", "16"});
}

TEST_P(GpuTraining, OneRankTrainsTheGpt) {
  const TempDir folder;
  std::string text;
  for (int i = 0; i < 150; ++i) text += std::to_string(i * i) + ' ';
  write_file(folder / "text.txt", text);
  expect_command_like_cpu({"gpt", "--data", folder / "text.txt", "--width", "16", "--heads", "2",
                           "--layers", "1", "--context", "8", "--dropout", "0.1"});
}

// Of twelve steps, the host runs the first, the recording, and each epoch's short last batch.
TEST_P(GpuTraining, OneRankReplaysWhatItWouldHaveRunEagerly) {
  GpuJob replayed = start(1, "auto", "train", {"adamw", "graph"});
  EXPECT_TRUE(same_weights(replayed.weights(), start(1, "auto", "train", {"adamw"}).weights(), 0));
  EXPECT_TRUE(contains(replayed[0].out(), {"passes 5\n"}));
}

TEST_P(GpuTraining, OneRankDrawsNewNoiseInEachReplay) {
  EXPECT_TRUE(same_weights(start(1, "auto", "train", {"noise", "graph"}).weights(),
                           start(1, "auto", "train", {"noise"}).weights(), 0));
}

TEST_P(GpuTraining, OneRankRecordsAgainAfterTheModelOrOptimizerChanges) {
  for (const char* change : {"freeze", "end_dropout", "add_group"}) {
    EXPECT_TRUE(same_weights(start(1, "auto", "train", {change, "graph"}).weights(),
                             start(1, "auto", "train", {change}).weights(), 0))
        << change;
  }
}

TEST_P(GpuTraining, HostCollectivesMatchTheCpus) { start(2, "tcp", "collectives").finish(); }

TEST_P(GpuTraining, HostRunsAdjacentMessagesTogether) {
  const Outcome receiver = start(2, "tcp", "separate_messages").finish()[1];
  EXPECT_TRUE(receiver.out.starts_with("values 5 6")) << receiver;
}

TEST_P(GpuTraining, HostReductionFollowsTheCpu) {
  const NamedTensors expected = on_cpu();
  for (const char* progress : {"caller", "thread"}) {
    const char* backend = *progress == 'c' ? "tcp" : "shm";
    GpuJob job = start(2, backend, "train", {}, {{"LOCKSTEP_PROGRESS", progress}});
    EXPECT_TRUE(same_weights(job.weights(), expected, 2e-5)) << backend;
  }
}

TEST_P(GpuTraining, HostExactModeHasTheSameBitsAtAnyWorldSize) {
  EXPECT_TRUE(same_weights(start(3, "shm", "train", {"exact", "adamw"}).weights(),
                           start(1, "auto", "train", {"exact", "adamw"}).weights(), 0));
}

TEST_P(GpuTraining, NcclCollectivesMatchTheCpus) { start(2, "nccl", "collectives").finish(); }

TEST_P(GpuTraining, NcclRefusesMessagesThatCouldWaitForEachOther) {
  EXPECT_TRUE(contains(start(2, "nccl", "separate_messages").finish()[1].out,
                       {"refused", "exchange_async", "values 5 6"}));
}

TEST_P(GpuTraining, NcclReductionFollowsTheCpuAndReplays) {
  const NamedTensors eager = start(2, "nccl", "train").weights();
  EXPECT_TRUE(same_weights(eager, on_cpu(), 2e-5));
  GpuJob replayed = start(2, "nccl", "train", {"graph"});
  EXPECT_TRUE(same_weights(replayed.weights(), eager, 0));
  EXPECT_TRUE(contains(replayed[1].out(), {"passes 2\n"}));  // Its share of a short batch is empty.
}

TEST_P(GpuTraining, NcclExactModeHasTheSameBitsAtAnyWorldSize) {
  const NamedTensors alone = start(1, "auto", "train", {"exact"}).weights();
  EXPECT_TRUE(same_weights(start(3, "nccl", "train", {"exact"}).weights(), alone, 0));
  EXPECT_TRUE(same_weights(start(2, "nccl", "train", {"exact", "graph"}).weights(), alone, 0));
}

TEST_P(GpuTraining, NcclRunsAUsersOwnProgramAsTheCpuDoes) {
  const NamedTensors expected =
      start(1, "auto", "own_program", {}, {{"LOCKSTEP_DEVICE", "cpu"}}).weights();
  for (const char* backend : {"nccl", "shm"})
    EXPECT_TRUE(same_weights(start(2, backend, "own_program").weights(), expected, 1e-4))
        << backend;
  EXPECT_TRUE(same_bits(expected["unused"], ones({3})));
}

// Sixteen such steps ahead, the host would see the vote only after the sixteenth.
TEST_P(GpuTraining, NcclRanksSaveAtOnceAfterASignalWhileStepsAreSlow) {
  for (const Outcome& rank : start(2, "nccl", "slow_steps").finish())
    EXPECT_TRUE(contains(rank.out, {"signal 15, saved after step 3\n"}));
}

TEST_P(GpuTraining, KilledNcclRankIsNamedByTheSurvivor) {
  for (const int victim : {0, 1}) {
    GpuJob job = start(2, "nccl", "train", {"endless", victim == 0 ? "graph" : "eager"});
    ASSERT_TRUE(job[victim].wait_for_output("running")) << job[victim].err();
    job[victim].signal(SIGKILL);
    const Outcome survivor = job[1 - victim].wait();
    EXPECT_EQ(survivor.code, 1) << survivor;
    EXPECT_TRUE(contains(survivor.err, {"error: rank " + std::to_string(victim)}));
  }
}

INSTANTIATE_TEST_SUITE_P(Gpu, GpuTraining,
                         testing::Values(Machine{"emulated_forward", 3},
                                         Machine{"emulated_reverse", 1, "reverse"},
                                         Machine{"real", 0}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace lockstep::test
