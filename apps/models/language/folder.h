#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "apps/data/text/tokenizer.h"
#include "apps/models/language/lora.h"
#include "lockstep/tensor/file.h"

// A Hugging Face folder of GPT-2, Llama, SmolLM2 or Qwen2. A file that is damaged, or that asks for
// what the models and Tokenizer do not do, throws InputError.
namespace lockstep::apps {

// All of the folder but the weights.
struct LanguageSettings {
  LanguageConfig config;  // Dropout is not read.
  std::optional<Tokenizer> tokenizer;
  std::vector<int32_t> end_tokens;  // Any of them ends a text. Training writes the first.
  // As they were read, by name: config.json, the tokenizer's files, the chat template and the
  // generation settings.
  std::map<std::string, Bytes> files;
  std::filesystem::path folder;  // That of the files and the weights.
  std::optional<Adapter> adapter;

  const Tokenizer& require_tokenizer() const;
};

// For an adapter's folder, the settings are its base model's.
LanguageSettings read_language_settings(const std::filesystem::path& folder);
// Writes `files` unchanged, but for the dtype in config.json, and makes those that are missing.
void write_language_settings(const std::filesystem::path& folder, const LanguageSettings& settings);

// With the folder's weights, and its adapter if it has one.
std::unique_ptr<LanguageModel> open_language_model(const LanguageSettings& settings);

}  // namespace lockstep::apps
