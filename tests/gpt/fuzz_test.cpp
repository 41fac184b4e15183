// The readers of JSON lines and of model folders, on damaged files.
#include "tests/support/fuzz.h"

#include <algorithm>

#include "apps/data/text/json_lines.h"
#include "apps/data/text/tokenizer_files.h"
#include "apps/models/language/sampling.h"
#include "lockstep/nn/data/loader.h"
#include "tests/gpt/fixture.h"

namespace lockstep::apps {
namespace {

using namespace test;
namespace fs = std::filesystem;

Texts json_words() {
  return {"{",          "}",
          "[",          "]",
          ",",          "\"",
          ":",          "null",
          "true",       "-1",
          "1e99",       "0.5",
          "\n",         "\\u0000",
          "\\ud800",    "\xFF",
          "4294967296", "[[[[",
          "0",          "\"\"",
          "\u0301",     "../",
          "<|end|>",    "false",
          "{}",         "99999999999999999999"};
}

// Several files as one, so that the damage may fall on any of them.
std::string joined_files(const fs::path& folder, const Texts& names) {
  std::string all;
  for (const std::string& name : names) all += read_file(folder / name) + '\1';
  return all;
}

void write_joined_files(std::string_view all, const fs::path& folder, const Texts& names) {
  for (const std::string& name : names) {
    const std::string_view text = all.substr(0, all.find('\1'));
    all.remove_prefix(std::min(all.size(), text.size() + 1));
    fs::remove(folder / name);  // Some file systems sync a file that is overwritten.
    write_file(folder / name, text);
  }
}

TEST(Fuzz, JsonLines) {
  const Tokenizer tokenizer = read_tokenizer(tiny_llama("qwen2"), 448).value();
  const Texts seeds = {
      read_file(tiny_llama("rows.jsonl")),
      "\xEF\xBB\xBF{\"text\": \"Vie\\u0323t 12 \\ud83d\\ude42<|end|> and so on\"}\r\n"
      "{\"id\": [1, {}], \"text\": \"\"}\r\n"};
  fuzz(seeds, json_words(), [&](const Bytes& file) {
    const auto rows = std::make_shared<TextRows>(file.view(), "fuzz", tokenizer, 421, 6);
    for (const nn::Batch& batch : nn::DataLoader(rows, {.batch_size = 3})) {
      const std::vector<int64_t> labels = batch["y"].to_vector<int64_t>();
      ASSERT_LT(*std::max_element(labels.begin(), labels.end()), rows->vocabulary());
      ASSERT_LE(std::count(labels.begin(), labels.end(), kIgnoredLabel),
                std::ssize(labels) - batch.rows);
    }
  });
}

TEST(Fuzz, TokenizerFiles) {
  const Texts names = {"tokenizer.json", "tokenizer_config.json"};
  const TempDir folder;
  fuzz({joined_files(tiny_llama("llama3"), names), joined_files(tiny_llama("qwen2"), names)},
       json_words(), [&](const Bytes& files) {
         write_joined_files(files.view(), folder.path(), names);
         const Tokenizer tokenizer = read_tokenizer(folder.path(), 448).value();
         for (const int32_t token : tokenizer.encode("The ring's 1234 Vie\u0323\u0302t<|end|>\xFF"))
           ASSERT_LT(token, tokenizer.size());
       });
}

TEST(Fuzz, ModelFolder) {
  const Texts names = {"config.json", "generation_config.json", "model.safetensors.index.json",
                       "adapter_config.json"};
  const GptCopy folder(tiny_llama("llama3"));
  fs::copy(tiny_llama("llama3_lora"), folder.path());
  fs::remove(folder / "tokenizer.json");
  fuzz({joined_files(folder.path(), names)}, json_words(), [&](const Bytes& files) {
    write_joined_files(files.view(), folder.path(), names);
    const auto model = open_model(folder.path());
    ASSERT_EQ(std::ssize(TextReader(*model).read(std::vector{1, 2})), model->config.vocabulary);
  });
}

}  // namespace
}  // namespace lockstep::apps
