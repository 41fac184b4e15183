// GPT-2's sizes and its config.json.
#include "apps/cli/refuse.h"
#include "apps/data/text/settings_file.h"
#include "apps/models/gpt/model.h"
#include "apps/models/language/family.h"

namespace lockstep::apps {
namespace {

using nlohmann::json;

void check_gpt(const LanguageConfig& config) {
  if (config.width % config.heads == 0) return;
  refuse("gpt's width, {}, must be a multiple of its number of heads, {}", config.width,
         config.heads);
}

// A missing size has Transformers' default, which is that of GPT-2 small.
LanguageConfig gpt_from_json(const json& object) {
  const LanguageConfig config{.vocabulary = whole_setting(object, "vocab_size", 50257),
                              .context = whole_setting(object, "n_positions", 1024),
                              .width = whole_setting(object, "n_embd", 768),
                              .heads = whole_setting(object, "n_head", 12),
                              .layers = whole_setting(object, "n_layer", 12),
                              .norm_epsilon = positive_setting(object, "layer_norm_epsilon", 1e-5)};
  check_language_config(config);
  require_setting(object, "activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  require_setting(object, "n_inner", {4 * config.width});
  require_setting(object, "scale_attn_weights", {true});
  require_setting(object, "scale_attn_by_inverse_layer_idx", {false});
  require_setting(object, "add_cross_attention", {false});
  require_setting(object, "tie_word_embeddings", {true});
  return config;
}

json gpt_to_json(const LanguageConfig& config) {
  return {{"architectures", {"GPT2LMHeadModel"}},
          {"model_type", "gpt2"},
          {"vocab_size", config.vocabulary},
          {"n_positions", config.context},
          {"n_embd", config.width},
          {"n_head", config.heads},
          {"n_layer", config.layers},
          {"layer_norm_epsilon", config.norm_epsilon},
          {"activation_function", "gelu_new"},
          {"embd_pdrop", config.dropout},
          {"resid_pdrop", config.dropout},
          {"attn_pdrop", 0.0},
          {"tie_word_embeddings", true}};
}

NamedShapes gpt_main_weights(const LanguageConfig& config) {
  const int64_t width = config.width;
  NamedShapes shapes{{"wte.weight", {config.vocabulary, width}},
                     {"wpe.weight", {config.context, width}}};
  const NamedShapes block{{"attn.c_attn", {3 * width, width}},
                          {"attn.c_proj", {width, width}},
                          {"mlp.c_fc", {4 * width, width}},
                          {"mlp.c_proj", {width, 4 * width}}};
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    for (const auto& [name, shape] : block)
      shapes.emplace_back(fmt::format("h.{}.{}.weight", layer, name), shape);
  }
  return shapes;
}

std::unique_ptr<LanguageModel> make_gpt(const LanguageConfig& config) {
  return std::make_unique<Gpt>(config);
}

}  // namespace

const FamilyRules& gpt_rules() {
  static const FamilyRules kRules{.name = "gpt",
                                  .prefix = "transformer.",
                                  .embedding = "wte.weight",
                                  .has_gpt2_layout = true,
                                  .lora_targets = {"c_attn"},
                                  .max_context = 1 << 16,
                                  .max_parameters = 2e9,  // GPT-2 XL has 1.6e9.
                                  .check = check_gpt,
                                  .from_json = gpt_from_json,
                                  .to_json = gpt_to_json,
                                  .main_weights = gpt_main_weights,
                                  .make = make_gpt};
  return kRules;
}

}  // namespace lockstep::apps
