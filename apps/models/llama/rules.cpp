// A llama's sizes, and the config.json of Transformers' "llama" and "qwen2".
#include <algorithm>

#include "apps/cli/refuse.h"
#include "apps/data/text/settings_file.h"
#include "apps/models/language/family.h"
#include "apps/models/llama/model.h"

namespace lockstep::apps {
namespace {

using nlohmann::json;

void check_llama(const LanguageConfig& config) {
  if (config.kv_heads < 1 || config.heads % config.kv_heads != 0) {
    refuse("llama's number of heads, {}, must be a multiple of its key-value heads, {}",
           config.heads, config.kv_heads);
  }
  if (config.depth < 2 || config.depth > 1 << 14 || config.depth % 2 != 0) {
    refuse("llama's heads need an even number of features, from 2 to {}, but would have {}",
           1 << 14, config.depth);
  }
  if (config.hidden < 1 || config.hidden > 1 << 17)
    refuse("llama's hidden width must be from 1 to {}, but is {}", 1 << 17, config.hidden);
}

// Transformers 5 writes rope_parameters. Older files have rope_theta and rope_scaling, and that
// wins.
RotaryConfig parse_rotary(const json& object) {
  const char* key = setting(object, "rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
  const json& given = setting(object, key);
  if (!given.is_null() && !given.is_object())
    refuse("{} is {}, not an object", key, show_setting(given));
  const char* type_key = given.contains("rope_type") ? "rope_type" : "type";
  require_setting(given, type_key, {"default", "linear", "llama3"});
  for (const json* place : {&object, &given}) require_setting(*place, "partial_rotary_factor", {1});
  constexpr std::string_view kKnown[] = {"rope_type",
                                         "type",
                                         "rope_theta",
                                         "factor",
                                         "partial_rotary_factor",
                                         "low_freq_factor",
                                         "high_freq_factor",
                                         "original_max_position_embeddings"};
  for (const auto& [name, value] : given.items()) {
    if (!value.is_null() && std::count(std::begin(kKnown), std::end(kKnown), name) == 0)
      refuse("{} has {}, which Lockstep does not know", key, show_setting(name));
  }

  RotaryConfig rotary;
  rotary.theta =
      positive_setting(given, "rope_theta", positive_setting(object, "rope_theta", rotary.theta));
  const json& type = setting(given, type_key);
  if (type == "linear" || type == "llama3") rotary.factor = positive_setting(given, "factor", 0);
  if (type != "llama3") return rotary;
  rotary.original_context = positive_setting(given, "original_max_position_embeddings", 0);
  rotary.low_turns = positive_setting(given, "low_freq_factor", 0);
  rotary.high_turns = positive_setting(given, "high_freq_factor", 0);
  if (rotary.high_turns <= rotary.low_turns)
    refuse("high_freq_factor must be above low_freq_factor");
  return rotary;
}

LanguageConfig llama_from_json(const json& object) {
  const bool is_qwen2 = setting(object, "model_type") == "qwen2";
  const auto size = [&](const char* key) {
    if (setting(object, key).is_null()) refuse("it has no {}", key);
    return whole_setting(object, key, 0);
  };
  LanguageConfig config{
      .vocabulary = size("vocab_size"),
      .context = whole_setting(object, "max_position_embeddings", is_qwen2 ? 32'768 : 2048),
      .width = size("hidden_size"),
      .heads = size("num_attention_heads"),
      .layers = size("num_hidden_layers"),
      .norm_epsilon = positive_setting(object, "rms_norm_eps", 1e-6),
      .family = LanguageFamily::llama,
      .hidden = size("intermediate_size"),
      .tied = switch_setting(object, "tie_word_embeddings"),
      .qkv_bias = is_qwen2 || switch_setting(object, "attention_bias"),
      .output_bias = !is_qwen2 && switch_setting(object, "attention_bias"),
      .mlp_bias = !is_qwen2 && switch_setting(object, "mlp_bias"),
      .rotary = parse_rotary(object)};
  const bool has_qwen2_default = is_qwen2 && !object.contains("num_key_value_heads");
  config.kv_heads =
      whole_setting(object, "num_key_value_heads", has_qwen2_default ? 32 : config.heads);
  config.depth =
      whole_setting(object, "head_dim", config.width / std::max<int64_t>(config.heads, 1));
  check_language_config(config);

  require_setting(object, "hidden_act", {"silu", "swish"});
  for (const char* key : {"use_sliding_window", "rope_interleaved", "use_mrope"})
    require_setting(object, key, {false});
  require_setting(object, "is_causal", {true});
  if (!is_qwen2) require_setting(object, "sliding_window", {nullptr});
  for (const json& type : setting(object, "layer_types")) {
    if (type == "full_attention") continue;
    refuse("layer_types has {}, but Lockstep supports only \"full_attention\"", show_setting(type));
  }
  return config;
}

// For a model made from flags, which has no biases and plain rotary positions.
json llama_to_json(const LanguageConfig& config) {
  return {{"architectures", {"LlamaForCausalLM"}},
          {"model_type", "llama"},
          {"vocab_size", config.vocabulary},
          {"max_position_embeddings", config.context},
          {"hidden_size", config.width},
          {"intermediate_size", config.hidden},
          {"num_attention_heads", config.heads},
          {"num_key_value_heads", config.kv_heads},
          {"head_dim", config.depth},
          {"num_hidden_layers", config.layers},
          {"rms_norm_eps", config.norm_epsilon},
          {"rope_theta", config.rotary.theta},
          {"hidden_act", "silu"},
          {"tie_word_embeddings", config.tied}};
}

NamedShapes llama_main_weights(const LanguageConfig& config) {
  const int64_t width = config.width, hidden = config.hidden;
  const int64_t q_width = config.heads * config.depth, kv_width = config.kv_heads * config.depth;
  NamedShapes shapes{{"embed_tokens.weight", {config.vocabulary, width}}};
  if (!config.tied) shapes.push_back({"lm_head.weight", {config.vocabulary, width}});
  const NamedShapes block{
      {"self_attn.q_proj", {q_width, width}},  {"self_attn.k_proj", {kv_width, width}},
      {"self_attn.v_proj", {kv_width, width}}, {"self_attn.o_proj", {width, q_width}},
      {"mlp.gate_proj", {hidden, width}},      {"mlp.up_proj", {hidden, width}},
      {"mlp.down_proj", {width, hidden}}};
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    for (const auto& [name, shape] : block)
      shapes.emplace_back(fmt::format("layers.{}.{}.weight", layer, name), shape);
  }
  return shapes;
}

std::unique_ptr<LanguageModel> make_llama(const LanguageConfig& config) {
  return std::make_unique<Llama>(config);
}

}  // namespace

const FamilyRules& llama_rules() {
  static const FamilyRules kRules{.name = "llama",
                                  .prefix = "model.",
                                  .embedding = "embed_tokens.weight",
                                  .has_gpt2_layout = false,
                                  .lora_targets = {"q_proj", "v_proj"},
                                  .max_context = 1 << 24,  // Positions are exact in f32.
                                  .max_parameters = 1e10,
                                  .check = check_llama,
                                  .from_json = llama_from_json,
                                  .to_json = llama_to_json,
                                  .main_weights = llama_main_weights,
                                  .make = make_llama};
  return kRules;
}

}  // namespace lockstep::apps
