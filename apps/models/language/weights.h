#pragma once

#include <filesystem>
#include <memory>

#include "apps/models/language/model.h"

// Between a LanguageModel and Hugging Face's files of weights.
namespace lockstep::apps {

// A Gpt or a Llama, which still needs `initialize` or a state dict. Throws InputError.
std::unique_ptr<LanguageModel> make_language_model(const LanguageConfig& config);

// From a safetensors file, or from a folder's model.safetensors or its shards. Throws InputError,
// before allocating the model, if they are for other sizes.
std::unique_ptr<LanguageModel> load_language_weights(const LanguageConfig& config,
                                                     const std::filesystem::path& path);

// Writes the folder's model.safetensors, in f32 and with any adapter merged in.
void save_language_weights(const std::filesystem::path& folder, LanguageModel& model);

// Whether they have the same shape and, as f32, the same values.
bool equal_weights(const Tensor& a, const Tensor& b);

}  // namespace lockstep::apps
