#include <cmath>

#include "apps/models/gpt/model.h"
#include "apps/models/language/folder.h"
#include "apps/models/language/sampling.h"
#include "apps/models/language/weights.h"
#include "tests/gpt/fixture.h"

namespace lockstep::apps {
namespace {

using namespace test;
namespace fs = std::filesystem;

testing::AssertionResult gives_transformers_logits(const fs::path& folder) {
  const NamedTensors answers = gpt_answers().tensors;
  return close((*open_model(folder))(answers["prompt"].unsqueeze(0))[0], answers["logits"], 1e-4);
}

void change_weight(const GptCopy& folder, const std::string& name, const Tensor& value) {
  NamedTensors weights = load_safetensors(folder / "model.safetensors").tensors;
  weights.set(name, value);
  save_safetensors(folder / "model.safetensors", weights);
}

TEST(Gpt, GivesTransformersLogits) { EXPECT_TRUE(gives_transformers_logits(tiny_gpt())); }

TEST(Gpt, HasTheDefaultSizeAndStart) {
  Gpt model({});
  model.initialize();
  int64_t count = 0;
  for (const auto& [name, parameter] : model.named_parameters()) {
    count += parameter.numel();
    const float size = std::sqrt(mean(parameter * parameter).item());
    EXPECT_NEAR(size, parameter.dim() == 2 ? 0.02 : name.ends_with("weight"), 1e-3) << name;
  }
  EXPECT_EQ(count, 3'257'856);
}

TEST(Gpt, ContinuesGreedilyAsTransformersDoes) {
  const NamedTensors answers = gpt_answers().tensors;
  const auto model = open_model(tiny_gpt());
  TextReader reader(*model);
  Generator random;
  auto text = answers["prompt"].to(DType::i32).to_vector<int32_t>();
  for (auto unread = text; text.size() < 32; text.push_back(unread[0])) {
    unread = {draw_token(reader.read(unread), /*temperature=*/0, /*top_k=*/0, random)};
  }
  EXPECT_EQ(text, answers["greedy"].to_vector<int32_t>());
}

TEST(Gpt, ReadsPastItsContextAsAFreshPassOverTheRecentTokensWould) {
  const auto model = open_model(tiny_gpt());
  const Tensor text = randint(0, 400, {60});
  const auto tokens = text.to(DType::i32).to_vector<int32_t>();
  TextReader reader(*model);
  int64_t done = 0;
  for (const auto& [end, visible] : {std::pair{40, 32}, {41, 24}, {44, 27}, {49, 32}, {50, 24}}) {
    const auto logits = reader.read(std::span(tokens).subspan(done, end - done));
    const Tensor fresh = (*model)(text.slice(0, end - visible, end).unsqueeze(0));
    EXPECT_TRUE(close(tensor(logits), fresh[0][visible - 1], 1e-4)) << end;
    done = end;
  }
}

TEST(Gpt, DrawsTokensInProportion) {
  const std::vector<float> logits = {0, std::log(9.F), -100, std::log(4.F)};
  Generator random(3);
  const auto expect_shares = [&](double temperature, int top_k, const Tensor& shares) {
    std::vector<float> found(4);
    for (int n = 0; n < 10'000; ++n) found[draw_token(logits, temperature, top_k, random)] += 1e-4F;
    EXPECT_TRUE(close(tensor(found), shares, 0.015));
  };
  expect_shares(1, 0, tensor({1, 9, 0, 4}) / 14);
  expect_shares(2, 9, tensor({1, 3, 0, 2}) / 6);
  expect_shares(2, 2, tensor({0, 3, 0, 2}) / 5);
  expect_shares(1e-300, 0, tensor({0, 1, 0, 0}));
  EXPECT_TRUE(throws([&] { draw_token(std::vector{1.F, NAN}, 0, 0, random); }, {"not finite"}));
}

TEST(GptFolder, SavesWhatItLoaded) {
  const LanguageSettings settings = read_language_settings(tiny_gpt());
  const TempDir folder;
  save_language_weights(folder.path(), *open_model(tiny_gpt()));
  const NamedTensors saved = load_safetensors(folder / "model.safetensors").tensors;
  const NamedTensors original = load_safetensors(tiny_gpt() / "model.safetensors").tensors;
  EXPECT_EQ(saved.size(), original.size());
  for (const auto& [name, weight] : saved) {
    EXPECT_TRUE(same_bits(weight, original["transformer." + name])) << name;
  }
  write_language_settings(folder.path(), settings);
  const LanguageSettings again = read_language_settings(folder.path());
  EXPECT_TRUE(again.tokenizer->vocabulary() == settings.tokenizer->vocabulary());
  EXPECT_EQ(again.end_tokens, std::vector{0});
  EXPECT_TRUE(gives_transformers_logits(folder.path()));
}

TEST(GptFolder, ReadsOlderTokenizerFilesMasksAndATiedHead) {
  const GptCopy folder;
  fs::remove(folder / "tokenizer.json");
  EXPECT_FALSE(read_language_settings(folder.path()).tokenizer);
  fs::copy(fixture("gpt/older"), folder.path());
  folder.replace("merges.txt", "h e\n", "h e\r\n");
  EXPECT_TRUE(read_language_settings(folder.path()).tokenizer->vocabulary() ==
              read_language_settings(tiny_gpt()).tokenizer->vocabulary());

  change_weight(folder, "transformer.h.0.attn.bias", ones({1, 1, 32, 32}, DType::u8));
  change_weight(folder, "transformer.h.0.attn.masked_bias", full({}, -1e4));
  change_weight(folder, "lm_head.weight",
                open_model(tiny_gpt())->state_dict()["wte.weight"].detach());
  EXPECT_TRUE(gives_transformers_logits(folder.path()));

  const TempDir again;
  write_language_settings(again.path(), read_language_settings(folder.path()));
  for (const char* name : {"vocab.json", "merges.txt"}) EXPECT_TRUE(fs::remove(again / name));
  EXPECT_TRUE(read_language_settings(again.path()).tokenizer->vocabulary() ==
              read_language_settings(tiny_gpt()).tokenizer->vocabulary());

  folder.replace("merges.txt", "h e\r\n", "he\n");
  EXPECT_TRUE(is_refused(folder.path(), {"merges.txt", "\"he\", is not two tokens"}));
}

TEST(GptFolder, RefusesSettingsThatAreDamagedOrUnsupported) {
  const std::string deep = std::string(100'000, '[') + std::string(100'000, ']');
  const struct {
    std::string file, from, to, complaint;
  } cases[] = {
      {"config.json", "\"gpt2\"", "\"bert\"", "model_type is \"bert\""},
      {"config.json", "\"gpt2\"", deep, "model_type is an array"},
      {"config.json", "gelu_new", "relu", "activation_function is \"relu\""},
      {"config.json", "\"n_inner\": null", "\"n_inner\": 7", "n_inner is 7"},
      {"config.json", "idx\": false", "idx\": true", "scale_attn_by_inverse_layer_idx"},
      {"config.json", "embeddings\": true", "embeddings\": false", "tie_word_embeddings"},
      {"config.json", "\"n_head\": 3", "\"n_head\": 5", "multiple of its number of heads"},
      {"config.json", "\"n_head\": 3", "\"n_head\": 0", "heads must be from 1"},
      {"config.json", "\"n_embd\": 24", "\"n_embd\": \"24\"", "not a whole number"},
      {"config.json", "\"n_embd\": 24", "\"n_embd\": 9000000000000", "width must be from 1"},
      {"config.json", "\"n_embd\": 24", "\"n_embd\": 15000", "billion parameters"},
      {"config.json", "1e-05", "-1", "layer_norm_epsilon"},
      {"config.json", "{", "[", "parse error"},
      {"tokenizer_config.json", "space\": false", "space\": true", "add_prefix_space"},
      {"tokenizer.json", "\"BPE\"", "\"WordPiece\"", "WordPiece"},
      {"tokenizer.json", "\"normalizer\": null", "\"normalizer\": {}", "normalizer"},
      {"tokenizer.json", "\"single\": [", "\"single\": [{}, ", "post_processor"},
      {"tokenizer.json", "\"lstrip\": false", "\"lstrip\": true", "lstrip"},
      {"tokenizer.json", "\"!\": 1,", "\"!\": 400,", "id 400 is outside"},
      {"tokenizer.json", "\"!\": 1,", "\"!\": -1,", "id -1 is outside"},
      {"tokenizer.json", "\"!\": 1,", "", "no token has the id 1"},
      {"tokenizer.json", "\"merges\"", "\"other\"", "merges"},
  };
  for (const auto& [file, from, to, complaint] : cases) {
    const GptCopy folder;
    folder.replace(file, from, to);
    EXPECT_TRUE(is_refused(folder.path(), {file, complaint}));
  }
}

TEST(GptFolder, RefusesWeightsThatDoNotFit) {
  const struct {
    std::string name;
    Tensor value;
    std::string complaint;
  } cases[] = {
      {"transformer.wte.weight", zeros({399, 24}), "wte.weight is [399, 24], not [400, 24]"},
      {"transformer.h.1.mlp.c_fc.weight", zeros({96, 24}), "h.1.mlp.c_fc.weight"},
      {"transformer.h.2.ln_1.bias", zeros({24}), "h.2.ln_1.bias"},
      {"transformer.ln_f.bias", zeros({24}, DType::u8), "ln_f.bias is u8"},
      {"lm_head.weight", zeros({400, 24}), "must be tied"},
  };
  for (const auto& [name, value, complaint] : cases) {
    const GptCopy folder;
    change_weight(folder, name, value);
    EXPECT_TRUE(is_refused(folder.path(), {"model.safetensors", complaint}));
  }
  const GptCopy folder;
  folder.replace("config.json", "\"n_layer\": 2", "\"n_layer\": 1000");
  EXPECT_TRUE(is_refused(folder.path(), {"no tensor h.2."}));
  fs::resize_file(folder / "model.safetensors", 50'000);
  EXPECT_TRUE(is_refused(folder.path(), {"model.safetensors"}));
  fs::rename(folder / "model.safetensors", folder / "pytorch_model.bin");
  EXPECT_TRUE(is_refused(folder.path(), {"pytorch_model.bin", "save_pretrained"}));
  fs::remove(folder / "config.json");
  EXPECT_TRUE(is_refused(folder.path(), {"no config.json"}));
}

TEST(GptFolder, DamagedSettingsLoadOrAreRefused) {
  Generator random(7);
  int refused = 0;
  for (const char* file : {"config.json", "tokenizer.json"}) {
    const GptCopy folder;
    const std::string sound = read_file(folder / file);
    for (int round = 0; round < 150; ++round) {
      std::string text = sound;
      const std::string piece = sound.substr(random.next() % sound.size(), random.next() % 4);
      write_file(folder / file, text.replace(random.next() % text.size(), 1, piece));
      try {
        EXPECT_FALSE(read_language_settings(folder.path()).tokenizer->encode("the ranks").empty());
      } catch (const InputError&) {
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, 100);
}

}  // namespace
}  // namespace lockstep::apps
