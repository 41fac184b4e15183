#include "apps/models/language/weights.h"

#include <set>

#include "apps/cli/refuse.h"
#include "apps/data/text/settings_file.h"
#include "apps/models/language/family.h"
#include "lockstep/tensor/safetensors.h"

namespace lockstep::apps {
namespace {

namespace fs = std::filesystem;

constexpr char kWholeWeights[] = "model.safetensors",
               kShardIndex[] = "model.safetensors.index.json";
constexpr size_t kMaxShards = 1024;

// Its own inverse.
Tensor in_other_layout(const FamilyRules& rules, std::string_view name, const Tensor& tensor) {
  const bool turns = rules.has_gpt2_layout && name.find(".c_") != name.npos && tensor.dim() == 2;
  return turns ? tensor.detach().transpose(0, 1) : tensor.detach();
}

NamedTensors load_shards(const fs::path& index) {
  std::set<std::string> shards;
  read_settings_object(index, [&](const nlohmann::json& object) {
    for (const nlohmann::json& entry : object.at("weight_map")) {
      const auto name = entry.get<std::string>();
      if (!name.ends_with(".safetensors") || name.find_first_of("/\\:\0", 0, 4) != name.npos)
        refuse("{} is not a safetensors file of this folder", show_setting(entry));
      shards.insert(name);
    }
    if (shards.size() > kMaxShards) refuse("the limit is {} shards", kMaxShards);
  });
  NamedTensors all;
  for (const std::string& shard : shards) {
    for (const auto& [name, tensor] : load_safetensors(index.parent_path() / shard).tensors) {
      if (all.contains(name)) refuse("{}: two shards hold {}", index.string(), name);
      all.set(name, tensor);
    }
  }
  return all;
}

fs::path weights_file_of(const fs::path& path) {
  if (!fs::is_directory(path)) return path;
  for (const char* name : {kWholeWeights, kShardIndex}) {
    if (fs::exists(path / name)) return path / name;
  }
  for (const char* pickle : {"pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    if (!fs::exists(path / pickle)) continue;
    refuse("{} has {} but no model.safetensors. Load it in Transformers and call save_pretrained",
           path.string(), pickle);
  }
  return path / kWholeWeights;
}

// Under the names and shapes of the model's parameters.
NamedTensors as_model_state(const NamedTensors& stored, const LanguageConfig& config) {
  const FamilyRules& rules = rules_of(config.family);
  NamedTensors state;
  for (const auto& [stored_name, tensor] : stored) {
    std::string name = rules.own_name(stored_name);
    const bool is_derived = name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
                            name.ends_with("rotary_emb.inv_freq");
    if (is_derived) continue;
    if (!is_floating(tensor.dtype())) {
      refuse("{} is {}, and not a floating-point tensor", name, to_string(tensor.dtype()));
    }
    if (config.tied && name == "lm_head.weight") name = rules.embedding;
    const Tensor value = in_other_layout(rules, name, tensor);
    if (const Tensor* twin = state.find(name); twin != nullptr && !equal_weights(*twin, value)) {
      refuse(
          "it has two different values for {}. lm_head.weight must be tied to {}, as "
          "tie_word_embeddings says",
          name, rules.embedding);
    }
    state.set(name, value);
  }
  // Enough to know that the model is no larger than the file. load_state_dict checks the rest.
  for (const auto& [name, expected] : rules.main_weights(config)) {
    const Tensor* found = state.find(name);
    if (found == nullptr) refuse("it has no tensor {}", name);
    if (found->shape() != expected)
      refuse("{} is {}, not {}", name, to_string(found->shape()), to_string(expected));
  }
  return state;
}

}  // namespace

std::unique_ptr<LanguageModel> make_language_model(const LanguageConfig& config) {
  check_language_config(config);
  return rules_of(config.family).make(config);
}

std::unique_ptr<LanguageModel> load_language_weights(const LanguageConfig& config,
                                                     const fs::path& path) {
  check_language_config(config);
  const fs::path file = weights_file_of(path);
  const NamedTensors stored =
      file.filename() == kShardIndex ? load_shards(file) : load_safetensors(file).tensors;
  try {
    const NamedTensors state = as_model_state(stored, config);
    std::unique_ptr<LanguageModel> model = make_language_model(config);
    model->load_state_dict(state);
    return model;
  } catch (const InputError& error) {
    refuse("{} does not fit a {} of {} layers, width {}, context {} and vocabulary {}: {}",
           file.string(), rules_of(config.family).name, config.layers, config.width, config.context,
           config.vocabulary, error.what());
  }
}

void save_language_weights(const fs::path& folder, LanguageModel& model) {
  const FamilyRules& rules = rules_of(model.config.family);
  NamedTensors merged = model.state_dict(), weights;
  for (nn::Module* module : model.modules()) {
    const auto* layer = dynamic_cast<Projection*>(module);
    if (layer && layer->is_adapted()) merged.set(layer->path() + ".weight", layer->merged_weight());
  }
  for (const auto& [name, tensor] : merged) {
    if (name.find(".lora_") != name.npos) continue;
    weights.set(rules.has_gpt2_layout ? name : rules.full_name(name),
                in_other_layout(rules, name, tensor));
  }
  save_safetensors(folder / kWholeWeights, weights);
}

bool equal_weights(const Tensor& a, const Tensor& b) {
  return a.shape() == b.shape() && sum(ne(a.to(DType::f32), b.to(DType::f32))).item<int64_t>() == 0;
}

}  // namespace lockstep::apps
