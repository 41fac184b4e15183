#pragma once

#include <filesystem>
#include <memory>

#include "apps/models/gpt/model.h"

// Between Gpt and Hugging Face's GPT-2 weights, whose linear layers are stored transposed.
namespace lockstep::apps {

// Throws InputError unless a model of these sizes can be built.
void check_gpt_sizes(const GptConfig& config);

// From a safetensors file, or the model.safetensors in a folder. Throws InputError, before
// allocating the model, if the file is for other sizes.
std::unique_ptr<Gpt> load_gpt(const GptConfig& config, const std::filesystem::path& path);

// What model.safetensors holds.
NamedTensors hugging_face_weights(const Gpt& model);

}  // namespace lockstep::apps
