#include <cmath>
#include <nlohmann/json.hpp>

#include "apps/data/text/json_lines.h"
#include "apps/data/text/tokenizer_files.h"
#include "apps/models/language/sampling.h"
#include "apps/models/llama/model.h"
#include "tests/gpt/fixture.h"

namespace lockstep::apps {
namespace {

using namespace test;
namespace fs = std::filesystem;
using nlohmann::json;

// A null removes its key.
void patch_json(const fs::path& file, const std::string& changes) {
  json object = json::parse(read_file(file));
  object.merge_patch(json::parse(changes));
  write_file(file, object.dump());
}

testing::AssertionResult gives_logits_of(const std::string& name, const fs::path& folder) {
  return close(far_logits(folder, 2001).index_select(0, tensor<int64_t>({0, 15, 2000})),
               llama_answers().tensors[name + ".logits"], 1e-4);
}

TEST(LlamaFolder, K1LoadsShardsAndBothLayoutsOfRotarySettings) {
  for (const char* name : {"llama3", "qwen2"}) {
    EXPECT_TRUE(gives_logits_of(name, tiny_llama(name))) << name;
    const GptCopy older(tiny_llama(name));
    json config = json::parse(read_file(older / "config.json")), rope = config["rope_parameters"];
    config.erase("rope_parameters");
    config["rope_theta"] = rope["rope_theta"];
    rope["type"] = rope["rope_type"];
    for (const char* key : {"rope_theta", "rope_type"}) rope.erase(key);
    config["rope_scaling"] = rope["type"] == "default" ? json() : rope;
    write_file(older / "config.json", config.dump());
    EXPECT_TRUE(gives_logits_of(name, older.path())) << name;
  }
  EXPECT_EQ(read_language_settings(tiny_llama("llama3")).end_tokens, (std::vector{423, 422}));
}

TEST(LlamaFolder, K1TakesTheNamesOfACompiledModel) {
  const GptCopy folder(tiny_llama("qwen2"));
  NamedTensors renamed{{"model.layers.0.self_attn.rotary_emb.inv_freq", ones({3})}};
  for (const auto& [name, value] : load_safetensors(folder / "model.safetensors").tensors)
    renamed.set("_orig_mod." + name, value);
  renamed.set("_orig_mod.lm_head.weight", renamed["_orig_mod.model.embed_tokens.weight"].clone());
  save_safetensors(folder / "model.safetensors", renamed);
  EXPECT_TRUE(gives_logits_of("qwen2", folder.path()));
}

TEST(LlamaFolder, K1RefusesSettingsThatWouldChangeTheLogits) {
  const char* const cases[][2] = {
      {R"({"model_type": "gemma"})", "model_type is \"gemma\""},
      {R"({"hidden_act": "gelu"})", "hidden_act"},
      {R"({"rope_parameters": {"rope_type": "yarn"}})", "\"yarn\""},
      {R"({"rope_scaling": {"type": "dynamic", "factor": 2}})", "\"dynamic\""},
      {R"({"rope_parameters": {"attention_factor": 2}})", "attention_factor"},
      {R"({"rope_parameters": {"factor": null}})", "factor must be"},
      {R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {R"({"use_sliding_window": true})", "use_sliding_window"},
      {R"({"layer_types": ["sliding_attention"]})", "sliding_attention"},
      {R"({"quantization_config": {"bits": 4}})", "quantization_config"},
      {R"({"num_key_value_heads": 3})", "key-value heads, 3"},
      {R"({"head_dim": 7})", "even number"},
      {R"({"hidden_size": null})", "no hidden_size"},
      {R"({"intermediate_size": 100000})", "gate_proj.weight is [40, 24], not [100000, 24]"},
      {R"({"attention_bias": true})", "q_proj.bias"},
      {R"({"tie_word_embeddings": true})", "must be tied"}};
  for (const auto& [change, complaint] : cases) {
    const GptCopy folder(tiny_llama("llama3"));
    patch_json(folder / "config.json", change);
    EXPECT_TRUE(is_refused(folder.path(), {complaint})) << change;
  }
  const GptCopy folder(tiny_llama("llama3"));
  fs::remove(folder / "model-00002-of-00002.safetensors");
  EXPECT_TRUE(is_refused(folder.path(), {"model-00002-of-00002.safetensors"}));
  folder.replace("model.safetensors.index.json", "\"model-0", "\"../model-0");
  EXPECT_TRUE(is_refused(folder.path(), {"index.json", "not a safetensors file of this folder"}));
}

TEST(Llama, ContinuesGreedilyAsTransformersDoesAndReadsInPieces) {
  const Safetensors answers = llama_answers();
  for (const std::string name : {"llama3", "qwen2"}) {
    const LanguageSettings settings = read_language_settings(tiny_llama(name));
    const auto model = open_language_model(settings);
    const auto expected = answers.tensors[name + ".greedy"].to_vector<int32_t>();
    std::vector<int32_t> text = settings.tokenizer->encode(answers.metadata.at("prompt"));
    TextReader reader(*model);
    reader.read(std::span(text).first(2));
    Generator random;
    for (std::vector unread(text.begin() + 2, text.end()); text.size() < expected.size();) {
      unread = {draw_token(reader.read(unread), /*temperature=*/0, /*top_k=*/0, random)};
      text.push_back(unread[0]);
    }
    EXPECT_EQ(text, expected);
  }
}

// In bf16, positions 2,000 and 2,001 are one number, and squares near 1 add up badly.
TEST(Llama, M3RotaryAnglesAndNormStatisticsStayInF32) {
  const Llama model({.width = 8, .layers = 1, .family = LanguageFamily::llama, .depth = 8});
  const Tensor x = (rand({2, 4096}) + 1).to(DType::bf16);
  const Tensor plain = nn::functional::rms_norm(x.to(DType::f32));
  const Autocast halves(DType::bf16, DType::bf16);
  EXPECT_TRUE(
      close(model.angles(2001, 1, Device::cpu)[0], tensor({2001, 200.1, 20.01, 2.001}), 2e-7));
  EXPECT_TRUE(same_bits(nn::functional::rms_norm(x), plain));
}

TEST(LlamaTokenizer, K2GivesTheIdsOfTheTokenizersLibrary) {
  const Safetensors answers = llama_answers();
  for (const std::string name : {"llama3", "qwen2", "smollm2"}) {
    const Tokenizer tokenizer = read_tokenizer(tiny_llama(name), 448).value();
    for (int index = 0; index < 15; ++index) {
      const std::string key = "sample" + std::to_string(index), &text = answers.metadata.at(key);
      EXPECT_EQ(tokenizer.encode(text), answers.tensors[name + "." + key].to_vector<int32_t>())
          << name << ": " << text;
    }
  }
  const Tokenizer llama3 = read_tokenizer(tiny_llama("llama3"), 448).value();
  EXPECT_EQ(llama3.encode("<|begin|> lockstep"), (std::vector{421, 420}));
}

TEST(LlamaTokenizer, K2RefusesRulesThatItDoesNotKnow) {
  const char* const cases[][3] = {
      {"{1,3}", "{1,4}", "Regex"},
      {"Isolated", "Removed", "behavior"},
      {"\"Split\"", "\"Metaspace\"", "Metaspace"},
      {"\"normalizer\": null", R"("normalizer": {"type": "NFKC"})", "NFKC"},
      {"TemplateProcessing", "RobertaProcessing", "RobertaProcessing"}};
  for (const auto& [from, to, complaint] : cases) {
    const GptCopy folder(tiny_llama("llama3"));
    folder.replace("tokenizer.json", from, to);
    EXPECT_TRUE(is_refused(folder.path(), {"tokenizer.json", complaint}));
  }
  const GptCopy older(tiny_llama("qwen2"));
  fs::remove(older / "tokenizer.json");
  fs::copy(fixture("gpt/older"), older.path());
  EXPECT_TRUE(is_refused(older.path(), {"no tokenizer.json", "how to split"}));
}

TEST(LlamaTokenizer, CutsOnlyWordsThatAreTooLongAndComposesAroundBadBytes) {
  std::string text;
  while (text.size() < kMaxWordBytes + 100) text += " " + std::string(999, 'a');
  constexpr SplitRule kRules[] = {SplitRule::each_digit, SplitRule::gpt2};
  split_words(text, [](std::string_view word) { ASSERT_EQ(word.size(), 1000U); }, kRules);
  EXPECT_EQ(composed_text("Việt \xFF 環"), std::nullopt);
  EXPECT_EQ(composed_text("\xFF"
                          "e\u0301\xFF\u1100\u1161."),
            "\xFF\u00E9\xFF\uAC00.");
}

TEST(TextRows, K5CountsAnswersByPositionAndSplitsLongTexts) {
  const std::string lines =
      "\xEF\xBB\xBF{\"prompt\": \"ab\", \"completion\": \"c\", \"id\": 1}\r\n\n"
      R"({"text": "defghi"})"
      "\n"
      R"({"prompt": "abcd", "completion": "ef"})"
      "\n"
      R"({"prompt": "abcde", "completion": "f"})";
  // The end token is 0, as is the padding.
  const TextRows rows(lines, "rows", Tokenizer(), 0, /*context=*/4);
  ASSERT_EQ(rows.size(), 4);
  const NamedTensors all = rows.gather(std::vector<int64_t>{0, 1, 2, 3}).value();
  constexpr int64_t kNo = kIgnoredLabel;
  EXPECT_EQ(all["x"].to_vector<int64_t>(),
            (std::vector<int64_t>{'a', 'b', 'c', 0, 'd', 'e', 'f', 'g', 'h', 'i', 0, 0, 'a', 'b',
                                  'c', 'd'}));
  EXPECT_EQ(all["y"].to_vector<int64_t>(),
            (std::vector<int64_t>{kNo, 'c', 0, kNo, 'e', 'f', 'g', 'h', 'i', 0, kNo, kNo, kNo, kNo,
                                  kNo, 'e'}));
  const TextRows uncut(lines, "rows", Tokenizer(), 0, /*context=*/99);
  EXPECT_EQ(uncut.gather(std::vector<int64_t>{2}).value()["x"].shape(), (Shape{1, 16}));
  EXPECT_TRUE(contains(rows.notice(), {"2 of 4 rows are cut", "1 of those", "--context 6"}));
}

TEST(TextRows, NamesTheLineThatIsWrong) {
  const char* const cases[][2] = {
      {"{\"text\": \"a", "whole JSON object"},
      {"[1]", "an array"},
      {R"({"text": 3})", "\"text\" is 3"},
      {R"({"prompt": "a", "completion": null})", "\"completion\" is null"},
      {R"({"prompt": "a"})", "\"completion\""},
      {R"({"messages": []})", "chat template"},
      {"{\"text\": \"caf\xE9\"}", "--encoding"}};
  for (const auto& [line, complaint] : cases) {
    const std::string text = std::string("{\"text\": \"a\"}\n\n") + line;
    EXPECT_TRUE(
        throws([&] { TextRows(text, "rows", Tokenizer(), 0, 4); }, {"rows, line 3", complaint}));
  }
  EXPECT_TRUE(throws([] { TextRows("\n", "rows", Tokenizer(), 0, 4); }, {"no rows"}));
}

TEST(Lora, K6ReadsPeftsAdaptersAndRefusesItsVariants) {
  for (const std::string name : {"llama3_lora", "gpt_lora"}) {
    EXPECT_TRUE(close(far_logits(tiny_llama(name), 16)[15],
                      llama_answers().tensors[name + ".logits"], 1e-4));
  }
  const char* const cases[][2] = {
      {R"({"use_dora": true})", "use_dora"},
      {R"({"rank_pattern": {"q_proj": 4}})", "rank_pattern"},
      {R"({"modules_to_save": ["norm"]})", "modules_to_save"},
      {R"({"bias": "all"})", "bias"},
      {R"({"init_lora_weights": "pissa"})", "pissa"},
      {R"({"peft_type": "IA3"})", "IA3"},
      {R"({"r": 3})", "rank is 3, but it has a lora_A of [2, 24]"},
      {R"({"target_modules": ["q_proj"]})", "its targets and model do not"},
      {R"({"base_model_name_or_path": "no/such"})", "\"no/such\""}};
  for (const auto& [change, complaint] : cases) {
    const GptCopy folder(tiny_llama("llama3_lora"));
    folder.replace("adapter_config.json", "../llama3", tiny_llama("llama3").string());
    patch_json(folder / "adapter_config.json", change);
    EXPECT_TRUE(is_refused(folder.path(), {complaint})) << change;
  }
}

}  // namespace
}  // namespace lockstep::apps
