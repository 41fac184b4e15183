#include "apps/models/language/folder.h"

#include <algorithm>

#include "apps/cli/refuse.h"
#include "apps/data/pictures/config.h"
#include "apps/data/text/settings_file.h"
#include "apps/data/text/tokenizer_files.h"
#include "apps/models/language/family.h"
#include "apps/models/language/weights.h"

namespace lockstep::apps {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr char kModelConfig[] = "config.json", kGenerationConfig[] = "generation_config.json",
               kTokenizerFile[] = "tokenizer.json", kTokenizerConfig[] = "tokenizer_config.json",
               kTemplate[] = "chat_template.jinja", kMoreTemplates[] = "additional_chat_templates";
constexpr const char* kCompanionFiles[] = {
    kGenerationConfig,   kTokenizerFile, kTokenizerConfig, "special_tokens_map.json",
    "added_tokens.json", "vocab.json",   "merges.txt",     kTemplate,
    "chat_template.json"};
constexpr size_t kMaxFolderFiles = 64;

// One id or a list. Transformers writes GPT-2's own 50256 even for a model with fewer tokens.
std::vector<int32_t> parse_end_tokens(const json& object, int64_t vocabulary) {
  std::vector<int32_t> tokens;
  for (const json& id : setting(object, "eos_token_id")) {
    if (!id.is_number_integer())
      refuse("eos_token_id has {}, not a whole number", show_setting(id));
    if (id >= 0 && id < vocabulary) tokens.push_back(id.get<int32_t>());
  }
  return tokens;
}

json with_f32_weights(json config) {
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config.contains(key)) config[key] = "float32";
  }
  return config;
}

void parse_model_config(const json& object, LanguageSettings& settings) {
  require_setting(object, "model_type", {"gpt2", "llama", "qwen2"});
  require_setting(object, "quantization_config", {nullptr});
  const json& type = setting(object, "model_type");
  settings.config =
      (type.is_null() || type == "gpt2" ? gpt_rules() : llama_rules()).from_json(object);
  settings.end_tokens = parse_end_tokens(object, settings.config.vocabulary);
  settings.files[kModelConfig] = settings_text(object);
}

// A chat model has several end tokens, and its tokenizer names the one that ends an answer.
void put_tokenizers_end_first(const json& tokenizer_config, LanguageSettings& settings) {
  const json& given = setting(tokenizer_config, "eos_token");
  const json& text = given.is_object() ? setting(given, "content") : given;
  const Tokenizer& tokenizer = *settings.tokenizer;
  std::stable_partition(settings.end_tokens.begin(), settings.end_tokens.end(), [&](int32_t id) {
    return id < tokenizer.size() && text == tokenizer.decode(id);
  });
}

void keep_companion_files(LanguageSettings& settings) {
  const auto keep = [&](const fs::path& name) {
    if (!fs::is_regular_file(settings.folder / name)) return;
    if (settings.files.size() == kMaxFolderFiles)
      refuse("{} has more than {} files of settings", settings.folder.string(), kMaxFolderFiles);
    settings.files[name.generic_string()] = settings_bytes(settings.folder / name);
  };
  for (const char* name : kCompanionFiles) keep(name);
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(settings.folder / kMoreTemplates, absent))
    keep(kMoreTemplates / entry.path().filename());
}

// GPT2Tokenizer would add <|endoftext|> to a vocabulary that lacks it, unless told of no such
// token.
json tokenizer_config_json(const LanguageSettings& settings) {
  json end_text;
  for (const AddedToken& token : settings.tokenizer->vocabulary().added) {
    if (!settings.end_tokens.empty() && token.id == settings.end_tokens[0]) end_text = token.text;
  }
  return {{"tokenizer_class", "GPT2Tokenizer"},
          {"model_max_length", settings.config.context},
          {"add_prefix_space", false},
          {"clean_up_tokenization_spaces", false},
          {"bos_token", end_text},
          {"eos_token", end_text},
          {"unk_token", end_text}};
}

json model_config_json(const LanguageSettings& settings) {
  const auto kept = settings.files.find(kModelConfig);
  const json end_token = settings.end_tokens.empty() ? json() : json(settings.end_tokens[0]);
  if (kept == settings.files.end()) {
    json made = rules_of(settings.config.family).to_json(settings.config);
    made["bos_token_id"] = made["eos_token_id"] = end_token;
    return made;
  }
  json config = with_f32_weights(json::parse(kept->second.view()));
  const bool has_gained_one = !end_token.is_null() && !settings.files.contains(kGenerationConfig) &&
                              parse_end_tokens(config, settings.config.vocabulary).empty();
  if (has_gained_one) config["eos_token_id"] = end_token;
  return config;
}

}  // namespace

const Tokenizer& LanguageSettings::require_tokenizer() const {
  if (tokenizer) return *tokenizer;
  refuse(
      "{} has no tokenizer for its {} tokens, so it cannot read text. Copy in the model's "
      "tokenizer.json, or its vocab.json and merges.txt",
      folder.string(), config.vocabulary);
}

LanguageSettings read_language_settings(const fs::path& given) {
  LanguageSettings settings{.folder = given};
  if (holds_adapter(given)) {
    settings.adapter = read_adapter(given);
    settings.folder = settings.adapter->base;
  }
  const fs::path& folder = settings.folder;
  if (!fs::exists(folder / kModelConfig)) {
    refuse(
        "{} has no config.json. Give the output folder of `lockstep train gpt` or `llama`, a "
        "Hugging Face folder of GPT-2, Llama, SmolLM2 or Qwen2, or a PEFT adapter's",
        folder.string());
  }
  if (pictures::holds_config(folder))
    refuse("{} holds a model of pictures: use `lockstep train resnet`", folder.string());
  read_settings_object(folder / kModelConfig,
                       [&](const json& object) { parse_model_config(object, settings); });
  keep_companion_files(settings);
  // An adapter that was tuned with a template of its own brings it along.
  if (settings.adapter && fs::is_regular_file(given / kTemplate))
    settings.files[kTemplate] = settings_bytes(given / kTemplate);
  const int64_t vocabulary = settings.config.vocabulary;
  if (settings.files.contains(kGenerationConfig)) {
    read_settings_object(folder / kGenerationConfig, [&](const json& object) {
      const std::vector<int32_t> tokens = parse_end_tokens(object, vocabulary);
      if (!tokens.empty()) settings.end_tokens = tokens;
    });
  }
  if (settings.config.family != LanguageFamily::gpt && settings.files.contains("vocab.json") &&
      !settings.files.contains(kTokenizerFile)) {
    refuse(
        "{} has no tokenizer.json, and vocab.json does not tell how to split text. Load the "
        "tokenizer in Transformers and call save_pretrained",
        folder.string());
  }
  settings.tokenizer = read_tokenizer(folder, vocabulary);
  if (settings.tokenizer && settings.files.contains(kTokenizerConfig)) {
    read_settings_object(folder / kTokenizerConfig,
                         [&](const json& object) { put_tokenizers_end_first(object, settings); });
  }
  if (!settings.tokenizer && vocabulary == 256) settings.tokenizer.emplace();
  return settings;
}

void write_language_settings(const fs::path& folder, const LanguageSettings& settings) {
  std::map<std::string, Bytes> files = settings.files;
  files[kModelConfig] = settings_text(model_config_json(settings));
  if (!settings.tokenizer) {  // An earlier run's would be taken for this model's.
    for (const char* name : {kTokenizerFile, kTokenizerConfig}) fs::remove(folder / name);
  } else if (follows_gpt2_rules(settings.tokenizer->vocabulary())) {
    if (!files.contains(kTokenizerFile))
      files[kTokenizerFile] = tokenizer_json(settings.tokenizer->vocabulary());
    files.try_emplace(kTokenizerConfig, settings_text(tokenizer_config_json(settings)));
  }
  for (const auto& [name, bytes] : files) {
    fs::create_directories((folder / name).parent_path());
    write_file_atomically(folder / name, bytes.view());
  }
}

std::unique_ptr<LanguageModel> open_language_model(const LanguageSettings& settings) {
  std::unique_ptr<LanguageModel> model = load_language_weights(settings.config, settings.folder);
  if (settings.adapter) add_adapter(*model, *settings.adapter);
  return model;
}

}  // namespace lockstep::apps
