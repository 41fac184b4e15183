// `lockstep train --precision bf16` on GPUs, and what becomes of it when a fast kernel is wrong
// or cannot be had.
#include <nlohmann/json.hpp>

#include "lockstep/kernels/gpu.h"
#include "lockstep/tensor/random.h"
#include "lockstep/tensor/safetensors.h"
#include "tests/gpu/machine.h"

namespace lockstep::test {
namespace {

constexpr std::string_view kFallback = "takes the place of the fast one";

struct Trained {
  Outcome outcome;
  std::string weights;  // The file's bytes.
  double loss = 0, test_loss = 0;
};

Args joined(Args first, const Args& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Args small_gpt(const std::string& precision = "bf16") {
  return {
      "gpt",  "--init", fixture("gpt/model"), "--data", fixture("gpt/text.txt"), "--context", "16",
      "--lr", "0.003",  "--precision",        precision};
}

// Ranks are started by hand, so that each can have variables of its own.
Trained train(const Machine& machine, int ranks, const Args& flags, const Env& env = {},
              const Env& last_ranks_env = {}) {
  const TempDir folder;
  const FreePort port;
  const Args command = joined({machine.program("lockstep"), "train"},
                              joined(flags, {"--out", folder / "run", "--batch", "3", "--json"}));
  std::vector<std::unique_ptr<Process>> processes;
  for (int rank = 0; rank < ranks; ++rank) {
    Env own = rank == ranks - 1 ? last_ranks_env : Env{};
    own.insert(env.begin(), env.end());
    own.merge(machine.nccl_env(rank, ranks));
    own.emplace("LOCKSTEP_DEVICE", "cuda");
    processes.push_back(
        std::make_unique<Process>(command, rank_env(rank, ranks, port, machine.env(own))));
  }
  Trained trained{processes[0]->wait()};
  for (const auto& process : processes) EXPECT_EQ(process->wait().code, 0) << process->err();
  if (trained.outcome.code != 0) return trained;
  const auto summary = nlohmann::json::parse(trained.outcome.out);
  trained.weights = read_file(folder / "run/model.safetensors");
  trained.loss = summary["loss"];
  trained.test_loss = summary.value("test_loss", 0.0);
  return trained;
}

bool falls_back(const Trained& run) { return run.outcome.err.find(kFallback) != std::string::npos; }

class GpuBf16 : public testing::TestWithParam<Machine> {
 protected:
  void SetUp() override {
    if (const std::string why = GetParam().why_unusable(); !why.empty()) GTEST_SKIP() << why;
    if (GetParam().emulated_cards == 0 && gpu::survey().cards[0].capability < 80)
      GTEST_SKIP() << "this card has no bf16";
  }
};

TEST_P(GpuBf16, GptLossStaysWithinOnePercentOfF32s) {
  const Args steps{"--steps", "12"};
  const Trained halves = train(GetParam(), 2, joined(small_gpt(), steps));
  const Trained singles = train(GetParam(), 1, joined(small_gpt("f32"), steps));
  EXPECT_FALSE(falls_back(halves)) << halves.outcome;
  EXPECT_LT(singles.loss, 6.5);  // From 7.
  EXPECT_NEAR(halves.loss, singles.loss, 0.01 * singles.loss);
  EXPECT_NEAR(halves.test_loss, singles.test_loss, 0.01 * singles.test_loss);
}

TEST_P(GpuBf16, ExactModeHasTheSameBytesAtAnyRankCountWithOrWithoutAGraph) {
  const Args flags = joined(small_gpt(), {"--steps", "4", "--exact", "--dropout", "0.1"});
  const Trained alone = train(GetParam(), 1, flags);
  EXPECT_FALSE(falls_back(alone)) << alone.outcome;
  for (const int ranks : {1, 2, 3}) {
    EXPECT_TRUE(ranks == 1 || train(GetParam(), ranks, flags).weights == alone.weights) << ranks;
    EXPECT_TRUE(train(GetParam(), ranks, joined(flags, {"--cuda-graph"})).weights == alone.weights)
        << ranks;
  }
}

// The second step's loss shows the first one's gradients.
TEST_P(GpuBf16, LlamaTrainsAsOnTheCpuAndInBf16) {
  const Args model{"llama", "--init", fixture("llama/llama3"), "--lr", "0.003", "--steps", "2"};
  const Args whole{"--data", fixture("gpt/text.txt"), "--context", "16"};
  const Args adapters{"--data", fixture("llama/rows.jsonl"), "--lora", "8", "--recompute"};
  for (const Args& way : {whole, adapters}) {
    const Args flags = joined(model, way);
    const double loss = train(GetParam(), 1, flags, {{"LOCKSTEP_DEVICE", "cpu"}}).loss;
    EXPECT_NEAR(train(GetParam(), 1, flags).loss, loss, 1e-4);
    const Trained halves = train(GetParam(), 2, joined(flags, {"--precision", "bf16"}));
    EXPECT_FALSE(falls_back(halves)) << halves.outcome;
    EXPECT_NEAR(halves.loss, loss, 0.01 * loss);
  }
}

TEST_P(GpuBf16, ExactModeGivesALlamaTheSameBytesWithOrWithoutAGraph) {
  const TempDir folder;
  write_file(folder / "text.txt", read_file(fixture("gpt/text.txt")).substr(0, 90));
  const Args flags{
      "llama",       "--data", folder / "text.txt", "--width", "16",      "--heads", "2",
      "--layers",    "1",      "--context",         "8",       "--steps", "3",       "--exact",
      "--precision", "bf16"};
  EXPECT_TRUE(train(GetParam(), 1, flags).weights ==
              train(GetParam(), 2, joined(flags, {"--cuda-graph"})).weights);
}

TEST_P(GpuBf16, PeakTensorMemoryIsAtMostThreeQuartersOfF32s) {
  // Small enough for the emulator, which counts bytes as a card would.
  const Args sizes = GetParam().emulated_cards == 0
                         ? Args{}
                         : Args{"--width", "32", "--layers", "1", "--heads", "1", "--context", "8"};
  const auto peak = [&](const char* precision) {
    const Outcome outcome =
        run(joined({GetParam().program("lockstep"), "bench", "step", "gpt", "--rows", "32",
                    "--device", "cuda", "--seconds", "0.01", "--precision", precision},
                   sizes),
            GetParam().env({}));
    EXPECT_EQ(outcome.code, 0) << outcome;
    return nlohmann::json::parse(outcome.out)["peak_tensor_mib"].get<double>();
  };
  EXPECT_LE(peak("bf16"), 0.75 * peak("f32"));
}

TEST_P(GpuBf16, AReplayedStepSeesWeightsThatTheProgramWrote) {
  const auto weights = [](const char* mode) {
    return GpuJob(GetParam(), 1, "train", {"activations", "shrink", "teacher", mode},
                  {{"LOCKSTEP_DEVICE", "cuda"}})
        .weights();
  };
  EXPECT_TRUE(same_weights(weights("graph"), weights("eager"), 0));
}

TEST_P(GpuBf16, ARunWithF32ActivationsResumes) {
  const TempDir folder;
  const Args command = joined({GetParam().program("lockstep"), "train"},
                              joined(small_gpt(), {"--out", folder / "run", "--batch", "3"}));
  ASSERT_EQ(run(joined(command, {"--steps", "2", "--device", "cpu"}), GetParam().env({})).code, 0);
  const Outcome resumed =
      run(joined(command, {"--steps", "3", "--device", "cuda", "--resume"}), GetParam().env({}));
  EXPECT_EQ(resumed.code, 0) << resumed;
  EXPECT_TRUE(contains(resumed.err, {"step 2"}));
}

TEST_P(GpuBf16, DoctorComparesEveryFastKernel) {
  const Outcome doctor = run({GetParam().program("lockstep"), "doctor"}, GetParam().env({}));
  EXPECT_TRUE(contains(doctor.out,
                       {"product        agrees", "activation     agrees", "layer_norm     agrees",
                        "cross_entropy  agrees", "attention      agrees"}));
  EXPECT_EQ(doctor.out.find("it is wrong"), std::string::npos) << doctor;
}

INSTANTIATE_TEST_SUITE_P(Gpu, GpuBf16,
                         testing::Values(Machine{"emulated_forward", 3}, Machine{"real", 0}),
                         testing::PrintToStringParamName());

class GpuFallback : public testing::Test {
 protected:
  void SetUp() override {
    if (const std::string why = machine_.why_unusable(); !why.empty()) GTEST_SKIP() << why;
  }

  Outcome doctor(const Env& env) const {
    return run({machine_.program("lockstep"), "doctor"}, machine_.env(env));
  }

  Args small_cnn(const std::string& precision) const {
    Generator random(0);
    save_safetensors(folder_ / "data.safetensors",
                     {{"x", rand({6, 1, 8, 8}, random)}, {"y", randint(0, 3, {6}, random)}});
    return {"cnn",         "--data",  folder_ / "data.safetensors",
            "--channels",  "4",       "--width",
            "16",          "--steps", "3",
            "--precision", precision};
  }

  const Machine machine_{"emulated", 2};
  const TempDir folder_;
  const Args two_steps_ = joined(small_gpt(), {"--steps", "2", "--exact"});
};

TEST_F(GpuFallback, DoctorNamesTheKernelInWhichAFaultIsPlanted) {
  for (const auto& [launch, kernel] : std::initializer_list<std::pair<std::string, std::string>>{
           {"cublasLt", "product"},
           {"cublasLt_bias", "product"},
           {"activation", "activation"},
           {"product_gradient", "activation"},
           {"fast_layer_norm", "layer_norm"},
           {"fast_layer_norm_backward", "layer_norm"},
           {"fast_cross_entropy", "cross_entropy"},
           {"fast_cross_entropy_backward", "cross_entropy"},
           {"fast_attention", "attention"},
           {"query_gradient", "attention"},
           {"key_gradient", "attention"},
           {"cudnn", "conv"}}) {
    const std::string report = doctor({{"EMULATOR_FAULT", "wrong_" + launch}}).out;
    const std::string finding = "The fast " + kernel + " kernel is off: it is wrong";
    EXPECT_TRUE(contains(report, {finding})) << launch;
    EXPECT_EQ(report.find("kernel is off: it is wrong"), report.rfind("kernel is off: it is wrong"))
        << report;
  }
}

TEST_F(GpuFallback, AWrongKernelOnOneRankIsNamedAndNoRankTrainsWithIt) {
  const Trained faulty =
      train(machine_, 2, two_steps_, {}, {{"EMULATOR_FAULT", "wrong_key_gradient"}});
  const std::string& err = faulty.outcome.err;
  EXPECT_TRUE(contains(
      err, {"the plain attention kernel takes the place of the fast one: on rank 1, it is wrong"}));
  EXPECT_TRUE(faulty.weights ==
              train(machine_, 1, two_steps_, {{"LOCKSTEP_PLAIN_KERNELS", "attention"}}).weights);
  EXPECT_FALSE(faulty.weights == train(machine_, 1, two_steps_).weights);
}

TEST_F(GpuFallback, AnExactRunThatResumesOnOtherKernelsSaysSo) {
  const auto notices = [&](const char* steps, const char* plain) {
    return run(joined({machine_.program("lockstep"), "train"},
                      joined(small_gpt(), {"--out", folder_ / "run", "--batch", "2", "--exact",
                                           "--resume", "--steps", steps})),
               machine_.env({{"LOCKSTEP_PLAIN_KERNELS", plain}}))
        .err;
  };
  notices("1", "attention");
  EXPECT_EQ(notices("2", "attention").find("last bits"), std::string::npos);
  EXPECT_TRUE(contains(notices("3", ""), {"last bits will differ",
                                          "plain attention, and goes on with", "fast attention"}));
}

TEST_F(GpuFallback, OlderCardsAndMissingLibrariesTrainOnThePlainKernels) {
  const double expected = train(machine_, 1, two_steps_).loss;
  for (const auto& [fault, reason] :
       {std::pair("no_bf16", "compute capability 8.0"),
        std::pair("old_build", "compute capability 8.0"),
        std::pair("without_libcublasLt.so.13", "cuBLASLt cannot be loaded")}) {
    const Trained plain = train(machine_, 1, two_steps_, {{"EMULATOR_FAULT", fault}});
    EXPECT_TRUE(contains(plain.outcome.err, {kFallback, reason}));
    EXPECT_NEAR(plain.loss, expected, 0.01 * expected) << fault;
  }
}

TEST_F(GpuFallback, ConvolutionWorksWithoutCudnn) {
  const Trained fast = train(machine_, 1, small_cnn("f32"));
  EXPECT_FALSE(falls_back(fast)) << fast.outcome;
  EXPECT_NEAR(train(machine_, 1, small_cnn("bf16")).loss, fast.loss, 0.01 * fast.loss);
  for (const auto& [fault, reason] : {std::pair("without_libcudnn.so.9", "cuDNN cannot be loaded"),
                                      std::pair("cudnn_stub_alone", "SUBLIBRARY")}) {
    const Trained plain = train(machine_, 1, small_cnn("f32"), {{"EMULATOR_FAULT", fault}});
    EXPECT_TRUE(contains(plain.outcome.err, {"the plain conv kernel", reason}));
    EXPECT_NEAR(plain.loss, fast.loss, 1e-5);
  }
}

TEST_F(GpuFallback, AModelLoadsOnlyTheLibrariesThatItUses) {
  EXPECT_FALSE(
      falls_back(train(machine_, 1, two_steps_, {{"EMULATOR_FAULT", "without_libcudnn.so.9"}})));
  EXPECT_FALSE(falls_back(train(machine_, 1, {"toy", "--data", "synthetic", "--steps", "2"},
                                {{"EMULATOR_FAULT", "without_libcublasLt.so.13"}})));
}

TEST_F(GpuFallback, AMisspeltKernelIsRefused) {
  const Outcome outcome = doctor({{"LOCKSTEP_PLAIN_KERNELS", "atention"}});
  EXPECT_EQ(outcome.code, 2);
  EXPECT_TRUE(contains(outcome.err, {"\"atention\"", "attention,conv"}));
}

}  // namespace
}  // namespace lockstep::test
