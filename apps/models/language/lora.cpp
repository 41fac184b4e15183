#include "apps/models/language/lora.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <set>
#include <utility>

#include "apps/cli/refuse.h"
#include "apps/data/text/settings_file.h"
#include "apps/models/language/family.h"
#include "apps/models/language/weights.h"
#include "lockstep/kernels/os.h"
#include "lockstep/tensor/safetensors.h"

namespace lockstep::apps {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr char kAdapterConfig[] = "adapter_config.json",
               kAdapterWeights[] = "adapter_model.safetensors";
constexpr std::string_view kPeftPrefix = "base_model.model.", kDownWeight = ".lora_A.weight";
constexpr int64_t kMaxLoraRank = 4096;

// ---- Reading PEFT's folder

// Where `hf download` and from_pretrained leave the main branch of "owner/name".
fs::path cached_hub_folder(std::string name) {
  fs::path cache;
  for (const auto& [variable, rest] : {std::pair{"HOME", ".cache/huggingface/hub"},
                                       {"USERPROFILE", ".cache/huggingface/hub"},
                                       {"XDG_CACHE_HOME", "huggingface/hub"},
                                       {"HF_HOME", "hub"},
                                       {"HF_HUB_CACHE", ""}}) {
    if (const char* value = std::getenv(variable)) cache = fs::path(value) / rest;
  }
  if (const size_t slash = name.find('/'); slash != name.npos) name.replace(slash, 1, "--");
  const fs::path model = cache / ("models--" + name);
  std::error_code absent;
  if (!fs::is_regular_file(model / "refs/main", absent)) return {};
  return model / "snapshots" /
         std::string(settings_bytes(model / "refs/main").view().substr(0, 40));
}

fs::path find_base_model(const fs::path& folder, const json& object) {
  const json& given = setting(object, "base_model_name_or_path");
  const std::string name = given.is_string() ? given.get<std::string>() : "";
  for (const fs::path& place : {folder, fs::path(name), folder / name, cached_hub_folder(name)}) {
    std::error_code absent;
    if (!place.empty() && fs::exists(place / "config.json", absent)) return place;
  }
  refuse(
      "its base model, {}, is neither a folder with a config.json nor in Hugging Face's cache. "
      "Download it, or set base_model_name_or_path to its folder",
      show_setting(given));
}

// PEFT turns each variant of LoRA on by a "use_..." or a "..._config", and new ones keep coming.
void require_plain_lora(const json& object) {
  if (setting(object, "peft_type") != "LORA") {
    refuse("peft_type is {}, but Lockstep supports only \"LORA\"",
           show_setting(setting(object, "peft_type")));
  }
  require_setting(object, "bias", {"none"});
  // The other ways change the base weights.
  require_setting(object, "init_lora_weights", {true, false, "gaussian", "eva", "orthogonal"});
  const std::set<std::string> features{"rank_pattern",      "alpha_pattern",
                                       "lora_bias",         "modules_to_save",
                                       "layer_replication", "trainable_token_indices",
                                       "target_parameters", "alora_invocation_tokens"};
  for (const auto& [key, value] : object.items()) {
    const bool is_variant = (key.starts_with("use_") && key != "use_rslora") ||
                            (key.ends_with("_config") && key != "eva_config");
    if ((is_variant || features.contains(key)) && !value.empty() && value != false)
      refuse("{} is set, but Lockstep supports only plain LoRA", show_setting(key));
  }
}

bool names_layer(const std::string& target, const std::string& layer) {
  return layer == target || layer.ends_with("." + target);
}

// Empty unless the settings are a plain list. The weights then tell what a pattern chose.
std::vector<std::string> parse_targets(const json& object) {
  const json& targets = setting(object, "target_modules");
  const bool is_plain = targets.is_array() && setting(object, "layers_to_transform").is_null() &&
                        setting(object, "exclude_modules").empty();
  return is_plain ? targets.get<std::vector<std::string>>() : std::vector<std::string>();
}

// ---- Adapting a model

// By Transformers' names.
std::vector<std::pair<std::string, Projection*>> projections_of(LanguageModel& model) {
  std::vector<std::pair<std::string, Projection*>> found;
  for (nn::Module* module : model.modules()) {
    if (auto* layer = dynamic_cast<Projection*>(module))
      found.emplace_back(rules_of(model.config.family).full_name(layer->path()), layer);
  }
  return found;
}

std::set<std::string> last_names_of(LanguageModel& model) {
  std::set<std::string> names;
  for (const auto& [name, layer] : projections_of(model))
    names.insert(name.substr(name.rfind('.') + 1));
  return names;
}

NamedTensors under_own_names(const NamedTensors& stored, const FamilyRules& rules) {
  NamedTensors named;
  for (const auto& [stored_name, value] : stored) {
    std::string name = rules.own_name(stored_name);
    if (name.starts_with(kPeftPrefix)) name = rules.own_name(name.substr(kPeftPrefix.size()));
    named.set(name, value);
  }
  return named;
}

// PEFT passes over a listed target that the model lacks.
std::vector<std::string> stored_targets(std::vector<std::string> listed,
                                        const NamedTensors& weights, const FamilyRules& rules) {
  std::vector<std::string> layers;
  for (const auto& [name, value] : weights) {
    if (name.ends_with(kDownWeight))
      layers.push_back(rules.full_name(name.substr(0, name.size() - kDownWeight.size())));
  }
  std::erase_if(listed, [&](const std::string& target) {
    return std::none_of(layers.begin(), layers.end(),
                        [&](const std::string& layer) { return names_layer(target, layer); });
  });
  if (layers.empty()) refuse("the adapter has no weights of LoRA for linear layers");
  return listed.empty() ? layers : listed;
}

std::vector<std::string> spelled_out(std::vector<std::string> targets, LanguageModel& model) {
  if (targets.empty()) targets = rules_of(model.config.family).lora_targets;
  if (std::erase(targets, "all-linear") > 0) {
    for (const std::string& name : last_names_of(model)) {
      if (name != "lm_head") targets.push_back(name);
    }
  }
  const std::set<std::string> sorted(targets.begin(), targets.end());
  return {sorted.begin(), sorted.end()};
}

std::set<Projection*> targeted_layers(const std::vector<std::string>& targets,
                                      LanguageModel& model) {
  const auto layers = projections_of(model);
  std::set<Projection*> chosen;
  for (const std::string& target : targets) {
    if (target == "lm_head" && model.config.tied) {
      refuse(
          "lm_head cannot take an adapter: it is tied to the embedding, which merging would "
          "change too. Leave it out of the targets");
    }
    bool matches = false;
    for (const auto& [name, layer] : layers) {
      if (!names_layer(target, name)) continue;
      chosen.insert(layer);
      matches = true;
    }
    if (matches) continue;
    refuse("the LoRA target {} matches no linear layer. This model has {}", show_setting(target),
           fmt::join(last_names_of(model), ", "));
  }
  return chosen;
}

// PEFT saves a copy of the head beside its adapter.
void load_adapter_weights(LanguageModel& model, const NamedTensors& weights) {
  constexpr std::string_view kBaseLayer = ".base_layer";
  const NamedTensors live = model.state_dict();
  for (const auto& [stored_name, value] : weights) {
    std::string name = stored_name;
    if (const size_t at = name.find(kBaseLayer); at != name.npos) name.erase(at, kBaseLayer.size());
    const Tensor* own = live.find(name);
    if (own == nullptr)
      refuse("the adapter has {}, which its targets and model do not", show_setting(name));
    if (own->shape() != value.shape() || !is_floating(value.dtype())) {
      refuse("the adapter's {} is {} {}, but its rank and model need f32 {}", name,
             to_string(value.dtype()), to_string(value.shape()), to_string(own->shape()));
    }
    if (own->requires_grad()) {
      own->detach().copy_(value);
    } else if (!equal_weights(*own, value)) {
      refuse("the adapter also changes {} of its base model. Merge it in PEFT first", name);
    }
  }
  for (const auto& [name, value] : live) {
    if (value.requires_grad() && !weights.contains(name)) refuse("the adapter lacks {}", name);
  }
}

}  // namespace

bool holds_adapter(const fs::path& folder) { return fs::exists(folder / kAdapterConfig); }

Adapter read_adapter(const fs::path& folder) {
  Adapter adapter;
  read_settings_object(folder / kAdapterConfig, [&](const json& object) {
    require_plain_lora(object);
    const bool drops = setting(object, "lora_dropout").is_number() && object["lora_dropout"] != 0;
    adapter = {.rank = whole_setting(object, "r", adapter.rank),
               .alpha = positive_setting(object, "lora_alpha", adapter.alpha),
               .targets = parse_targets(object),
               .dropout = drops ? positive_setting(object, "lora_dropout", 0) : 0,
               .rank_stabilized = switch_setting(object, "use_rslora"),
               .base = find_base_model(folder, object)};
  });
  if (!fs::exists(folder / kAdapterWeights) && fs::exists(folder / "adapter_model.bin")) {
    refuse("{} has adapter_model.bin but no {}. Load it in PEFT and call save_pretrained",
           folder.string(), kAdapterWeights);
  }
  adapter.weights = load_safetensors(folder / kAdapterWeights).tensors;
  if (adapter.weights.empty()) refuse("{} holds no tensors", (folder / kAdapterWeights).string());
  return adapter;
}

Adapter add_adapter(LanguageModel& model, Adapter adapter) {
  if (adapter.rank < 1 || adapter.rank > kMaxLoraRank)
    refuse("LoRA's rank must be from 1 to {}, but is {}", kMaxLoraRank, adapter.rank);
  if (!(adapter.dropout >= 0 && adapter.dropout < 1))
    refuse("LoRA's dropout must be at least 0 and below 1, but is {}", adapter.dropout);
  const FamilyRules& rules = rules_of(model.config.family);
  const NamedTensors weights = under_own_names(std::exchange(adapter.weights, {}), rules);
  for (const auto& [name, value] : weights) {  // Before anything of that rank is allocated.
    if (name.ends_with(kDownWeight) && (value.dim() != 2 || value.size(0) != adapter.rank))
      refuse("the adapter's rank is {}, but it has a lora_A of {}", adapter.rank,
             to_string(value.shape()));
  }
  if (!weights.empty()) adapter.targets = stored_targets(adapter.targets, weights, rules);
  adapter.targets = spelled_out(adapter.targets, model);
  const std::set<Projection*> chosen = targeted_layers(adapter.targets, model);

  for (const Tensor& parameter : model.parameters()) parameter.requires_grad_(false);
  const auto rank = static_cast<double>(adapter.rank);
  const double scale = adapter.alpha / (adapter.rank_stabilized ? std::sqrt(rank) : rank);
  for (const auto& [name, layer] : projections_of(model)) {  // In an order that repeats.
    if (chosen.contains(layer)) layer->adapt(adapter.rank, scale, adapter.dropout);
  }
  if (!weights.empty()) load_adapter_weights(model, weights);
  return adapter;
}

void save_adapter(const fs::path& folder, const LanguageModel& model, const Adapter& adapter) {
  const FamilyRules& rules = rules_of(model.config.family);
  NamedTensors weights;
  for (const auto& [name, value] : model.named_parameters()) {
    if (name.find(".lora_") != name.npos)
      weights.set(std::string(kPeftPrefix) + rules.full_name(name), value);
  }
  const json config{{"peft_type", "LORA"},
                    {"task_type", "CAUSAL_LM"},
                    {"base_model_name_or_path", os::normalized(adapter.base).string()},
                    {"r", adapter.rank},
                    {"lora_alpha", adapter.alpha},
                    {"lora_dropout", adapter.dropout},
                    {"use_rslora", adapter.rank_stabilized},
                    {"target_modules", adapter.targets},
                    {"fan_in_fan_out", rules.has_gpt2_layout},
                    {"bias", "none"}};
  fs::create_directories(folder);
  save_safetensors(folder / kAdapterWeights, weights);
  write_file_atomically(folder / kAdapterConfig, settings_text(config).view());
}

std::string describe(const Adapter& adapter) {
  return fmt::format("lora(rank={}, alpha={}{}{}, targets={})", adapter.rank, adapter.alpha,
                     adapter.rank_stabilized ? ", rank-stabilized" : "",
                     adapter.dropout > 0 ? fmt::format(", dropout={}", adapter.dropout) : "",
                     fmt::join(adapter.targets, ","));
}

}  // namespace lockstep::apps
