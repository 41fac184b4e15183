#pragma once

#include <filesystem>
#include <optional>

#include "apps/data/text/tokenizer.h"
#include "apps/models/gpt/model.h"

// A Hugging Face GPT-2 folder. A file that is damaged, or that asks for what Gpt and Tokenizer do
// not do, throws InputError.
namespace lockstep::apps {

// All of the folder but the weights: config.json and the tokenizer's files.
struct GptSettings {
  GptConfig config;  // Dropout is not read.
  std::optional<Tokenizer> tokenizer;
  std::optional<int64_t> end_token;  // Ends a text.

  // Errors name `folder`.
  const Tokenizer& require_tokenizer(const std::filesystem::path& folder) const;
};

GptSettings read_gpt_settings(const std::filesystem::path& folder);
void write_gpt_settings(const std::filesystem::path& folder, const GptSettings& settings);

}  // namespace lockstep::apps
