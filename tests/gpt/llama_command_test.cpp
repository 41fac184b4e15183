#include <csignal>

#include "tests/gpt/commands.h"

namespace lockstep::apps {
namespace {

using namespace test;
namespace fs = std::filesystem;

Args llama_command(const fs::path& data, const fs::path& out, const Args& flags) {
  return Args{program("lockstep"), "train", "llama", "--data", data, "--out", out} + flags;
}

Outcome train_llama(const fs::path& data, const fs::path& out, const Args& flags) {
  return run(llama_command(data, out, flags));
}

Args from_llama(const std::string& name) {
  return {"--init", tiny_llama(name), "--context", "16", "--batch", "2"};
}

const Args kSmallLlama = {"--width", "16", "--heads", "4", "--layers", "2", "--context", "16"};

std::vector<float> losses_in(const fs::path& run) {
  return json_numbers(read_file(run / "metrics.jsonl"), "loss");
}

TEST(TrainLlama, K3KeepsTheFolderWhole) {
  for (const char* name : {"llama3", "qwen2"}) {
    const TempDir out;
    ASSERT_TRUE(gpt_exits(0, train_llama(gpt_text(), out.path(),
                                         from_llama(name) + Args{"--steps", "1", "--lr", "0"})));
    for (const char* file : {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja",
                             "generation_config.json"})
      EXPECT_EQ(read_file(out / file), read_file(tiny_llama(name) / file)) << file;
    const GptCopy expected(tiny_llama(name));
    if (name[0] == 'l') expected.replace("config.json", "bfloat16", "float32");
    EXPECT_EQ(read_file(out / "config.json"), read_file(expected / "config.json"));
    EXPECT_FALSE(fs::exists(out / "model.safetensors.index.json"));
    EXPECT_TRUE(load_safetensors(out / "model.safetensors").tensors.contains("model.norm.weight"));
    EXPECT_TRUE(same_bits(far_logits(out.path(), 8), far_logits(tiny_llama(name), 8)));

    // Nothing of it may be taken for the next run's.
    ASSERT_TRUE(gpt_exits(
        0, train_llama(gpt_text(), out.path(), kSmallLlama + Args{"--steps", "1", "--overwrite"})));
    EXPECT_FALSE(fs::exists(out / "generation_config.json") ||
                 fs::exists(out / "chat_template.jinja"));
  }
}

TEST(TrainLlama, K4RefusesRawTokenIdsAsText) {
  const TempDir runs;
  Generator random(1);
  for (const size_t id_bytes : {2, 4}) {
    std::string ids;
    for (int n = 0; n < 2000; ++n) {
      const uint64_t id = random.next() % 400;
      ids +=
          std::string{static_cast<char>(id), static_cast<char>(id >> 8), 0, 0}.substr(0, id_bytes);
    }
    write_file(runs / "ids", ids);
    for (const Args& flags : {kSmallLlama, from_llama("qwen2")})
      EXPECT_TRUE(
          gpt_exits(2, train_llama(runs / "ids", runs / "out", flags), {"token ids", ".npy"}));
  }
}

TEST(TrainLlama, K5CountsOnlyAnswersAsTransformersDoes) {
  for (const std::string name : {"llama3", "qwen2"}) {
    const TempDir out;
    const Args flags = {"--init", tiny_llama(name), "--batch", "3", "--nproc", "2"};
    ASSERT_TRUE(gpt_exits(0, train_llama(tiny_llama("rows.jsonl"), out.path(), flags)));
    EXPECT_NEAR(losses_in(out.path()).at(0), llama_answers().tensors[name + ".answer_loss"].item(),
                1e-5);
  }
  const TempDir runs;
  const auto cut_at = [&](const char* context) {
    return train_llama(tiny_llama("rows.jsonl"), runs / context,
                       {"--width", "8", "--context", context});
  };
  EXPECT_TRUE(
      gpt_exits(0, cut_at("10"), {"2 of 3 rows are cut", "1 of those lose their whole answer"}));
  EXPECT_TRUE(gpt_exits(2, cut_at("4"), {"3 of 3 rows are cut", "--context 25"}));
}

TEST(TrainLlama, K5AModelOverfittedOnEightRowsStopsByItself) {
  const TempDir runs;
  const std::string answers[] = {"one", "two", "three", "four", "five", "six", "seven", "eight"};
  std::string lines;
  for (int row = 0; row < 8; ++row) {
    lines += R"({"prompt": ")" + std::to_string(row + 1) + R"( is", "completion": " )" +
             answers[row] + "\"}\n";
  }
  write_file(runs / "rows.jsonl", lines);
  const Args tuned = {"--init", tiny_llama("qwen2")}, fresh = {"--width", "32", "--layers", "1"};
  for (const Args& model : {tuned, fresh}) {
    const Args flags = {"--steps", "250", "--lr", "0.01", "--threads", "1", "--overwrite"};
    ASSERT_TRUE(gpt_exits(0, train_llama(runs / "rows.jsonl", runs / "out", model + flags)));
    for (int row = 0; row < 8; ++row) {
      const std::string prompt = std::to_string(row + 1) + " is";
      EXPECT_EQ(prompt_gpt(runs / "out", prompt, {"--temperature", "0"}).out,
                prompt + " " + answers[row] + "\n");
    }
  }
}

TEST(TrainLlama, SaysHowItReadsJsonAndCanHoldNothingOut) {
  const TempDir runs;
  const Args flags = kSmallLlama + Args{"--steps", "1", "--overwrite", "--holdout", "0"};
  fs::copy_file(gpt_text(), runs / "rows.json");
  EXPECT_TRUE(gpt_exits(0, train_llama(runs / "rows.json", runs / "out", flags), {"plain text"}));
  EXPECT_FALSE(contains(read_file(runs / "out/metrics.jsonl"), {"test_loss"}));
  EXPECT_TRUE(gpt_exits(2, train_llama(gpt_text(), runs / "new", {"--init", "org/model"}),
                        {"hf download org/model"}));
}

TEST(TrainLora, K3AnAdaptersTemplateIsKeptAndNoStaleAdapter) {
  const TempDir out;
  const GptCopy adapter(tiny_llama("llama3_lora"));
  adapter.replace("adapter_config.json", "../llama3", tiny_llama("llama3").string());
  write_file(adapter / "chat_template.jinja", "its own");
  const Args flags{"--context", "16", "--steps", "1", "--overwrite", "--init"};
  ASSERT_TRUE(gpt_exits(0, train_llama(gpt_text(), out.path(), flags + Args{adapter.path()})));
  EXPECT_EQ(read_file(out / "chat_template.jinja"), "its own");
  ASSERT_TRUE(gpt_exits(0, train_llama(gpt_text(), out.path(), flags + Args{out.path()})));
  EXPECT_FALSE(fs::exists(out / "adapter/adapter_model.safetensors"));
}

TEST(TrainLora, K6StepsAsPeftDoesAndMergesToTheSameLogits) {
  const NamedTensors answers = llama_answers().tensors;
  for (const std::string name : {"llama3_lora", "gpt_lora"}) {
    const TempDir out;
    Args command = llama_command(gpt_text(), out.path(), from_llama(name)) +
                   Args{"--steps", "5", "--no-shuffle", "--lr", "0.01", "--nproc", "2"};
    if (name == "gpt_lora") command[2] = "gpt";
    ASSERT_TRUE(gpt_exits(0, run(command)));
    EXPECT_TRUE(close(tensor(losses_in(out.path())), answers[name + ".losses"], 1e-5));
    for (const fs::path& folder : {out.path(), out / "adapter"})
      EXPECT_TRUE(close(far_logits(folder, 16)[15], answers[name + ".tuned_logits"], 2e-4))
          << folder;

    const NamedTensors pefts =
        load_safetensors(tiny_llama(name) / "adapter_model.safetensors").tensors;
    for (const auto& [key, value] :
         load_safetensors(out / "adapter/adapter_model.safetensors").tensors)
      EXPECT_EQ(value.shape(), pefts[key].shape());
    for (const auto& [key, value] : load_safetensors(out / "checkpoint.safetensors").tensors)
      EXPECT_TRUE(contains(key, {".lora_"}));
  }
}

TEST(TrainLora, K6RefusesBeforeTraining) {
  const TempDir runs;
  const auto train = [&](const Args& flags) {
    return train_llama(gpt_text(), runs / "out", flags);
  };
  const Args qwen = from_llama("qwen2") + Args{"--lora", "2", "--lora-targets"};
  EXPECT_TRUE(
      gpt_exits(2, train(qwen + Args{"q_proj,proj"}), {"\"proj\" matches no", "gate_proj"}));
  EXPECT_TRUE(gpt_exits(2, train(qwen + Args{"lm_head"}), {"tied"}));
  EXPECT_TRUE(gpt_exits(2, train({"--lora", "2"}), {"needs --init"}));
  EXPECT_TRUE(gpt_exits(2, train({"--lora-alpha", "2"}), {"go with --lora"}));
  EXPECT_TRUE(
      gpt_exits(2, train(from_llama("llama3_lora") + Args{"--lora", "4"}), {"contradicts"}));
  EXPECT_TRUE(gpt_exits(2, train({"--init", tiny_gpt()}), {"lockstep train gpt"}));
  EXPECT_FALSE(fs::exists(runs / "out"));
  const GptCopy base(tiny_llama("qwen2"));
  EXPECT_TRUE(gpt_exits(
      2,
      train_llama(gpt_text(), base.path(), {"--init", base.path(), "--lora", "2", "--overwrite"}),
      {"which its adapter needs"}));
}

TEST(TrainLora, ResumesOnlyOnTheSameBaseWeights) {
  const TempDir runs;
  const GptCopy base(tiny_llama("qwen2"));
  const auto train = [&](const char* name, const char* ranks, const char* steps) {
    return train_llama(tiny_llama("rows.jsonl"), runs / name,
                       {"--init", base.path(), "--lora", "2", "--lora-targets", "all-linear",
                        "--exact", "--resume", "--recompute", "--nproc", ranks, "--steps", steps});
  };
  ASSERT_TRUE(gpt_exits(0, train("whole", "1", "4")));
  ASSERT_TRUE(gpt_exits(0, train("parts", "3", "2")));
  ASSERT_TRUE(gpt_exits(0, train("parts", "2", "4")));
  for (const char* file : {"model.safetensors", "adapter/adapter_model.safetensors"})
    EXPECT_TRUE(read_file(runs / "parts" / file) == read_file(runs / "whole" / file));

  NamedTensors weights = load_safetensors(base / "model.safetensors").tensors;
  weights.set("model.norm.weight", weights["model.norm.weight"] * 1.001);
  save_safetensors(base / "model.safetensors", weights);
  EXPECT_TRUE(gpt_exits(2, train("parts", "2", "6"), {"other frozen weights"}));
}

TEST(TrainLlama, K7Bf16WeightsMoveAtASmallRateAndMergeInF32) {
  const NamedTensors start = open_model(tiny_llama("llama3"))->state_dict();
  const Args flags =
      from_llama("llama3") + Args{"--steps", "3", "--lr", "1e-5", "--weight-decay", "0"};
  const TempDir runs;
  ASSERT_TRUE(gpt_exits(0, train_llama(gpt_text(), runs / "whole", flags)));
  for (const auto& [name, value] : open_model(runs / "whole")->state_dict()) {
    const float moved = max(abs(value - start[name])).item();
    EXPECT_TRUE(moved > 5e-6 && moved < 4e-5) << name << " moved by " << moved;
  }

  const Args lora = {"--lora", "2", "--lora-alpha", "8", "--precision", "bf16"};
  ASSERT_TRUE(gpt_exits(0, train_llama(gpt_text(), runs / "lora", flags + lora)));
  const NamedTensors apart = open_model(runs / "lora/adapter")->state_dict();
  for (const auto& [name, value] : open_model(runs / "lora")->state_dict()) {
    const std::string layer = name.substr(0, name.rfind('.'));
    const Tensor* a = apart.find(layer + ".lora_A.weight");
    EXPECT_EQ(a != nullptr, layer.ends_with("q_proj") || layer.ends_with("v_proj"));
    EXPECT_EQ(same_bits(value, start[name]) ? "kept" : "moved", std::string(a ? "moved" : "kept"));
    if (a == nullptr) continue;
    EXPECT_TRUE(same_bits(value, start[name] + matmul(apart[layer + ".lora_B.weight"], *a) * 4));
  }
}

TEST(TrainLlama, ExactModeGivesTheSameBytesAtAnyWorldSizeAndAcrossAResume) {
  const TempDir runs;
  const auto train = [&](const char* name, const char* ranks, const char* steps,
                         const Args& more = {}) {
    const Args flags = {"--exact",   "--resume", "--batch", "10",  "--micro-batch", "2",
                        "--dropout", "0.1",      "--nproc", ranks, "--steps",       steps};
    EXPECT_TRUE(gpt_exits(0, train_llama(gpt_text(), runs / name, kSmallLlama + flags + more)));
    return read_file(runs / name / "model.safetensors");
  };
  const std::string alone = train("1", "1", "12");
  for (const char* ranks : {"2", "3", "5"})
    EXPECT_TRUE(train(ranks, ranks, "12") == alone) << ranks;
  EXPECT_FALSE(train("resumed", "3", "5") == alone);
  EXPECT_TRUE(train("resumed", "2", "12") == alone);
  EXPECT_TRUE(train("recomputed", "1", "12", {"--recompute"}) == alone);
}

TEST(BenchLlama, HasThePeersSize) {
  const Outcome outcome = run({program("lockstep"), "bench", "step", "llama", "--rows", "1",
                               "--context", "2", "--seconds", "0.01"});
  ASSERT_TRUE(gpt_exits(0, outcome));
  EXPECT_EQ(json_numbers(outcome.out, "parameters").at(0), 3'016'960);
}

}  // namespace
}  // namespace lockstep::apps
