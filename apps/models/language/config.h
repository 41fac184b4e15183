#pragma once

#include <cstdint>

namespace lockstep::apps {

// Qwen2 and SmolLM2 are llamas.
enum class LanguageFamily : uint8_t { gpt, llama };

// How fast each pair of a head's features turns with the position.
struct RotaryConfig {
  double theta = 10'000;
  // Slows the pairs down, to stretch the context. With an `original_context`, as in Llama 3, that
  // is in full only for pairs that turn fewer than `low_turns` times within it, and not at all for
  // those that turn more than `high_turns` times.
  double factor = 1;
  double original_context = 0, low_turns = 0, high_turns = 0;
};

struct LanguageConfig {
  int64_t vocabulary = 256;
  int64_t context = 128;  // The most tokens that the model can see at once.
  int64_t width = 256;
  int64_t heads = 4;
  int64_t layers = 4;
  double dropout = 0;
  double norm_epsilon = 1e-5;
  bool recompute = false;  // Keeps only each block's input for the backward pass.
  LanguageFamily family = LanguageFamily::gpt;

  // Only a llama reads the rest.
  int64_t kv_heads = 2;  // Each serves a run of the heads.
  int64_t depth = 64;    // Of a head.
  int64_t hidden = 704;  // The width within the MLP.
  bool tied = true;      // The output layer is the embedding.
  bool qkv_bias = false, output_bias = false, mlp_bias = false;
  RotaryConfig rotary = {};
};

// Throws InputError unless a model of these sizes can be built.
void check_language_config(const LanguageConfig& config);

}  // namespace lockstep::apps
