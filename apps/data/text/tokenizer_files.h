#pragma once

#include <filesystem>
#include <optional>

#include "apps/data/text/tokenizer.h"
#include "lockstep/tensor/file.h"

// A tokenizer as Hugging Face stores it.
namespace lockstep::apps {

// From tokenizer.json, or from GPT-2's older pair of vocab.json and merges.txt, with the words that
// tokenizer_config.json and added_tokens.json add. Nothing if the folder has neither. Throws
// InputError if a file is damaged, asks for what Tokenizer does not do, or has an ordinary token
// outside the model's vocabulary.
std::optional<Tokenizer> read_tokenizer(const std::filesystem::path& folder,
                                        int64_t model_vocabulary);

// Whether it has only what GPT-2's has: its splitting, and no further rules.
bool follows_gpt2_rules(const Vocabulary& vocabulary);
// The tokenizer.json of such a vocabulary.
Bytes tokenizer_json(const Vocabulary& vocabulary);

}  // namespace lockstep::apps
