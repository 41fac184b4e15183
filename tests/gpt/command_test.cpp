#include "apps/data/text/words.h"
#include "apps/models/language/folder.h"
#include "apps/models/language/weights.h"
#include "lockstep/tensor/npy.h"
#include "tests/gpt/commands.h"

namespace lockstep::apps {
namespace {

using namespace test;
namespace fs = std::filesystem;

const Args kSmallGpt = {"--width", "16", "--heads", "2", "--layers", "2", "--context", "16"};

Outcome train_gpt(const fs::path& data, const fs::path& out, const Args& flags) {
  return run(Args{program("lockstep"), "train", "gpt", "--data", data, "--out", out} + flags);
}

TEST(TrainGpt, FineTunesAsTransformersDoes) {
  const NamedTensors answers = gpt_answers().tensors;
  for (const char* ranks : {"1", "2"}) {
    const TempDir out;
    ASSERT_TRUE(gpt_exits(0, train_gpt(gpt_text(), out.path(),
                                       {"--init", tiny_gpt(), "--context", "16", "--batch", "2",
                                        "--steps", "5", "--no-shuffle", "--nproc", ranks})));
    const auto losses = json_numbers(read_file(out / "metrics.jsonl"), "loss");
    EXPECT_TRUE(close(tensor(losses), answers["losses"], 1e-5));
    const auto model = load_language_weights(read_language_settings(out.path()).config, out.path());
    const Tensor logits = (*model)(answers["prompt"].unsqueeze(0))[0];
    EXPECT_TRUE(close(logits[logits.size(0) - 1], answers["tuned_logits"], 1e-4));
  }
}

TEST(TrainGpt, ExactModeGivesTheSameBitsAtAnyWorldSizeAndAcrossAResume) {
  const TempDir runs;
  const auto train = [&](const char* name, const char* ranks, const char* steps,
                         const char* dropout = "0.1") {
    const Args flags = {"--exact", "--resume", "--batch",   "10",      "--micro-batch",
                        "2",       "--clip",   "0.5",       "--nproc", ranks,
                        "--steps", steps,      "--dropout", dropout};
    EXPECT_TRUE(gpt_exits(0, train_gpt(gpt_text(), runs / name, kSmallGpt + flags)));
    return read_file(runs / name / "model.safetensors");
  };
  // An epoch is 10 steps, of which the last is short.
  const std::string alone = train("one", "1", "12");
  EXPECT_TRUE(train("two", "2", "12") == alone);
  EXPECT_TRUE(train("three", "3", "12") == alone);
  EXPECT_FALSE(train("resumed", "4", "5") == alone);
  EXPECT_TRUE(train("resumed", "2", "12") == alone);
  EXPECT_EQ(json_numbers(read_file(runs / "resumed" / "metrics.jsonl"), "loss"),
            json_numbers(read_file(runs / "one" / "metrics.jsonl"), "loss"));
  EXPECT_FALSE(train("without_dropout", "1", "12", "0") == alone);
}

TEST(TrainGpt, ResumesFineTuningButNotOnOtherText) {
  const TempDir runs;
  const auto train = [&](const fs::path& data, const char* name, const char* steps) {
    return train_gpt(data, runs / name,
                     {"--init", tiny_gpt(), "--batch", "4", "--resume", "--nproc", "2", "--dropout",
                      "0.1", "--steps", steps});
  };
  ASSERT_TRUE(gpt_exits(0, train(gpt_text(), "whole", "6")));
  ASSERT_TRUE(gpt_exits(0, train(gpt_text(), "parts", "2")));
  write_file(runs / "other.txt", read_file(gpt_text()).replace(0, 3, "One"));
  EXPECT_TRUE(gpt_exits(2, train(runs / "other.txt", "parts", "6"), {"data"}));
  ASSERT_TRUE(gpt_exits(0, train(gpt_text(), "parts", "6")));
  EXPECT_TRUE(read_file(runs / "parts" / "model.safetensors") ==
              read_file(runs / "whole" / "model.safetensors"));
}

TEST(TrainGpt, LearnsSyntheticTextAndContinuesIt) {
  const TempDir out;
  const Outcome trained =
      train_gpt("synthetic", out.path(),
                {"--width", "32", "--heads", "2", "--layers", "2", "--context", "16", "--steps",
                 "500", "--lr", "0.003", "--threads", "1", "--json"});
  ASSERT_TRUE(gpt_exits(0, trained));
  EXPECT_LT(json_numbers(trained.out, "test_loss").at(0), 1);
  EXPECT_GT(json_numbers(trained.out, "test_accuracy").at(0), 0.7);
  EXPECT_EQ(prompt_gpt(out.path(), "sends a grad", {"--tokens", "4", "--temperature", "0"}).out,
            "sends a gradient\n");
  const auto sample = [&](const char* seed) {
    return prompt_gpt(out.path(), "", {"--seed", seed});
  };
  EXPECT_EQ(sample("1").out, sample("1").out);
  EXPECT_NE(sample("1").out, sample("2").out);
}

TEST(TrainGpt, TakesItsVocabularyFromAFileOfTokens) {
  const TempDir runs;
  save_npy(runs / "tokens.npy", arange(500, DType::i32));
  ASSERT_TRUE(gpt_exits(0, train_gpt(runs / "tokens.npy", runs / "new", kSmallGpt)));
  EXPECT_EQ(read_language_settings(runs / "new").config.vocabulary, 500);
  EXPECT_TRUE(gpt_exits(2, prompt_gpt(runs / "new", "a"), {"no tokenizer"}));
  EXPECT_TRUE(gpt_exits(2, train_gpt(runs / "tokens.npy", runs / "tuned", {"--init", tiny_gpt()}),
                        {"token 499", "400"}));
}

TEST(TrainGpt, RefusesBadFlagsAndInput) {
  const TempDir runs;
  const auto train = [&](const Args& flags) { return train_gpt(gpt_text(), runs / "out", flags); };
  EXPECT_TRUE(gpt_exits(2, train({"--width", "30"}), {"multiple"}));
  EXPECT_TRUE(gpt_exits(2, train({"--context", "1000"}), {"text.txt", "smaller --context"}));
  EXPECT_TRUE(gpt_exits(2, train({"--init", tiny_gpt(), "--layers", "3"}), {"contradicts"}));
  EXPECT_TRUE(gpt_exits(2, train({"--init", tiny_gpt(), "--context", "33"}), {"1 to 32"}));
  EXPECT_TRUE(gpt_exits(2, train({"--init", runs.path(), "--nproc", "2"}), {"no config.json"}));
  const fs::path weights = tiny_gpt() / "model.safetensors", bare = runs / "bare.safetensors";
  EXPECT_TRUE(gpt_exits(2, train({"--init", weights, "--heads", "4"}), {"contradicts"}));
  fs::copy(weights, bare);
  EXPECT_TRUE(gpt_exits(2, train({"--init", bare}), {"does not fit"}));
  write_file(runs / "empty.txt", "");
  EXPECT_TRUE(gpt_exits(2, train_gpt(runs / "empty.txt", runs / "out", {}), {"has 0 tokens"}));
}

TEST(PredictText, PrintsTransformersContinuationAndStopsAtTheEndToken) {
  const Safetensors answers = gpt_answers();
  const std::string prompt = answers.metadata.at("prompt"), whole = answers.metadata.at("greedy");
  const int64_t known = answers.tensors["prompt"].numel();
  const Args flags = {"--temperature", "0", "--tokens", std::to_string(32 - known)};
  EXPECT_EQ(prompt_gpt(tiny_gpt(), prompt, flags).out, whole + "\n");

  const GptCopy folder;
  const auto first = std::to_string(answers.tensors["greedy"][known].item<int>());
  folder.replace("config.json", "\"eos_token_id\": 0", "\"eos_token_id\": " + first);
  EXPECT_EQ(prompt_gpt(folder.path(), prompt, flags).out, prompt + "\n");
}

TEST(PredictText, PrintsValidUtf8BeyondTheContextAndRefusesBadFlags) {
  const Outcome outcome = prompt_gpt(tiny_gpt(), read_file(gpt_text()) + "\xFF");
  EXPECT_TRUE(gpt_exits(0, outcome, {"only the last 32"}));
  EXPECT_TRUE(outcome.out.starts_with(read_file(gpt_text()) + "\xEF\xBF\xBD"));
  EXPECT_EQ(valid_utf8_length(outcome.out), outcome.out.size());
  EXPECT_TRUE(gpt_exits(2, prompt_gpt(tiny_gpt(), "a", {"--temperature", "-1"}), {"temperature"}));
  EXPECT_TRUE(gpt_exits(2, prompt_gpt(tiny_gpt(), "a", {"--tokens", "-1"}), {"--tokens"}));
}

}  // namespace
}  // namespace lockstep::apps
