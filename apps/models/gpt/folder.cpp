#include "apps/models/gpt/folder.h"

#include <nlohmann/json.hpp>

#include "apps/cli/refuse.h"
#include "apps/data/text/spelling.h"
#include "apps/models/gpt/weights.h"
#include "lockstep/tensor/file.h"

namespace lockstep::apps {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr size_t kMaxSettingsBytes = 64 << 20;
constexpr size_t kMaxSpecialTokens = 1024, kMaxSpecialTokenBytes = 256;
constexpr char kEndOfText[] = "<|endoftext|>";

// Passes the file's text to `read`, and names the file in whatever goes wrong.
void read_settings_file(const fs::path& file, const std::function<void(std::string_view)>& read) {
  const Bytes bytes = map_file(file);
  try {
    if (bytes.size() > kMaxSettingsBytes) refuse("it is over {} MiB", kMaxSettingsBytes >> 20);
    read(bytes.view());
  } catch (const json::exception& error) {
    const std::string_view message = error.what();  // "[json.exception.KIND] what happened"
    refuse("{}: {}", file.string(), message.substr(message.find(' ') + 1, 300));
  } catch (const Error& error) {
    refuse("{}: {}", file.string(), error.what());
  }
}

void read_settings_object(const fs::path& file, const std::function<void(const json&)>& read) {
  read_settings_file(file, [&](std::string_view text) {
    const json object = json::parse(text);
    if (!object.is_object()) refuse("expected a JSON object, but found {}", object.type_name());
    read(object);
  });
}

void write_settings_object(const fs::path& file, const json& object, int indent = 2) {
  write_file_atomically(file, object.dump(indent) + "\n");
}

// Null if there is none.
const json& setting(const json& object, const char* key) {
  static const json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

std::string show_setting(const json& value) {
  return value.is_structured() ? fmt::format("an {}", value.type_name())
                               : value.dump().substr(0, 80);
}

// The setting is absent or null, which means its default, or is one of `supported`.
void require_setting(const json& object, const char* key, const std::vector<json>& supported) {
  const json& value = setting(object, key);
  if (value.is_null() || std::count(supported.begin(), supported.end(), value) > 0) return;
  refuse("{} is {}, but Lockstep supports only {}", key, show_setting(value), supported[0].dump());
}

int64_t whole_setting(const json& object, const char* key, int64_t fallback) {
  const json& value = setting(object, key);
  if (value.is_null()) return fallback;
  if (!value.is_number_integer()) refuse("{} is {}, not a whole number", key, show_setting(value));
  return value.get<int64_t>();
}

// ---- config.json

// A missing size has Transformers' default, which is that of GPT-2 small.
GptConfig parse_gpt_config(const json& object) {
  require_setting(object, "model_type", {"gpt2"});
  GptConfig config{.vocabulary = whole_setting(object, "vocab_size", 50257),
                   .context = whole_setting(object, "n_positions", 1024),
                   .width = whole_setting(object, "n_embd", 768),
                   .heads = whole_setting(object, "n_head", 12),
                   .layers = whole_setting(object, "n_layer", 12),
                   .norm_epsilon = object.value("layer_norm_epsilon", 1e-5)};
  check_gpt_sizes(config);
  if (!(config.norm_epsilon > 0)) refuse("layer_norm_epsilon must be above 0");
  require_setting(object, "activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  require_setting(object, "n_inner", {4 * config.width});
  require_setting(object, "scale_attn_weights", {true});
  require_setting(object, "scale_attn_by_inverse_layer_idx", {false});
  require_setting(object, "add_cross_attention", {false});
  require_setting(object, "tie_word_embeddings", {true});
  return config;
}

json gpt_config_json(const GptSettings& settings) {
  const GptConfig& config = settings.config;
  const json end_token = settings.end_token ? json(*settings.end_token) : json();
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
          {"tie_word_embeddings", true},
          {"bos_token_id", end_token},
          {"eos_token_id", end_token}};
}

// ---- The tokenizer: tokenizer.json, or the older pair of vocab.json and merges.txt

// Gathers a vocabulary from tokens as the files spell them.
class VocabularyReader {
 public:
  explicit VocabularyReader(int64_t model_vocabulary) : limit_(model_vocabulary) {}

  void add_tokens(const json& ids) {
    if (!ids.is_object()) refuse("the vocabulary is {}, not an object", show_setting(ids));
    for (const auto& [spelling, id] : ids.items()) {
      // Special tokens, which are not spelled, may be listed here too.
      token(id) = unspell_token(spelling).value_or(spelling);
      ids_[spelling] = id.get<int32_t>();
    }
  }

  void add_special(const std::string& text, const json& id) {
    if (vocabulary_.special.size() == kMaxSpecialTokens || text.size() > kMaxSpecialTokenBytes) {
      refuse("the limit is {} added tokens, of {} bytes each", kMaxSpecialTokens,
             kMaxSpecialTokenBytes);
    }
    token(id) = text;
    vocabulary_.special.push_back(id.get<int32_t>());
  }

  void add_special_if_listed(const std::string& text) {
    if (const auto found = ids_.find(text); found != ids_.end()) add_special(text, found->second);
  }

  // Two tokens with a space between them.
  void add_merge(const std::string& pair) {
    const size_t space = pair.find(' ');
    const auto left = ids_.find(pair.substr(0, space)), right = ids_.find(pair.substr(space + 1));
    if (space == pair.npos || left == ids_.end() || right == ids_.end()) {
      refuse("merge {}, \"{:.80}\", is not two tokens of the vocabulary",
             vocabulary_.merges.size() + 1, pair);
    }
    vocabulary_.merges.push_back({left->second, right->second});
  }

  Tokenizer finish() {
    const auto& tokens = vocabulary_.tokens;
    const auto gap = std::find(tokens.begin(), tokens.end(), "");
    if (gap != tokens.end()) refuse("no token has the id {}", gap - tokens.begin());
    return Tokenizer(std::move(vocabulary_));
  }

 private:
  std::string& token(const json& id) {
    if (!id.is_number_integer() || id.get<uint64_t>() >= limit_) {
      refuse("the token id {} is outside the model's vocabulary of {}", show_setting(id), limit_);
    }
    const auto index = id.get<size_t>();
    if (index >= vocabulary_.tokens.size()) vocabulary_.tokens.resize(index + 1);
    return vocabulary_.tokens[index];
  }

  uint64_t limit_;
  Vocabulary vocabulary_;
  std::unordered_map<std::string, int32_t> ids_;
};

Tokenizer parse_tokenizer_json(const json& object, VocabularyReader reader) {
  require_setting(object, "normalizer", {nullptr});
  const json& splitter = object.at("pre_tokenizer");
  if (splitter.is_null()) refuse("pre_tokenizer is null, but Lockstep supports only \"ByteLevel\"");
  require_setting(splitter, "type", {"ByteLevel"});
  require_setting(splitter, "add_prefix_space", {false});
  require_setting(splitter, "use_regex", {true});
  const json& finisher = setting(object, "post_processor");
  if (setting(finisher, "single").size() > 1 || finisher.contains("cls")) {
    refuse("post_processor adds tokens around each text, which Lockstep does not support");
  }
  const json& model = object.at("model");
  require_setting(model, "type", {"BPE"});
  require_setting(model, "dropout", {0});
  require_setting(model, "continuing_subword_prefix", {""});
  require_setting(model, "end_of_word_suffix", {""});
  require_setting(model, "ignore_merges", {false});

  reader.add_tokens(model.at("vocab"));
  for (const json& added : setting(object, "added_tokens")) {
    for (const char* key : {"lstrip", "rstrip", "single_word"})
      require_setting(added, key, {false});
    reader.add_special(added.at("content").get<std::string>(), added.at("id"));
  }
  for (const json& merge : model.at("merges")) {
    reader.add_merge(merge.is_array()
                         ? merge.at(0).get<std::string>() + " " + merge.at(1).get<std::string>()
                         : merge.get<std::string>());
  }
  return reader.finish();
}

void parse_merges_text(std::string_view text, VocabularyReader& reader) {
  while (!text.empty()) {
    std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(text.size(), line.size() + 1));
    if (line.ends_with('\r')) line.remove_suffix(1);
    if (!line.empty() && !line.starts_with("#version")) reader.add_merge(std::string(line));
  }
}

std::optional<Tokenizer> read_gpt_tokenizer(const fs::path& folder, int64_t model_vocabulary) {
  if (const fs::path file = folder / "tokenizer_config.json"; fs::exists(file)) {
    read_settings_object(file, [](const json& object) {
      for (const char* key : {"add_prefix_space", "add_bos_token", "add_eos_token"}) {
        require_setting(object, key, {false});
      }
    });
  }
  std::optional<Tokenizer> tokenizer;
  VocabularyReader reader(model_vocabulary);
  if (const fs::path file = folder / "tokenizer.json"; fs::exists(file)) {
    read_settings_object(file, [&](auto& all) { tokenizer = parse_tokenizer_json(all, reader); });
  } else if (fs::exists(folder / "vocab.json")) {
    read_settings_object(folder / "vocab.json", [&](const json& ids) { reader.add_tokens(ids); });
    reader.add_special_if_listed(kEndOfText);
    if (const fs::path added = folder / "added_tokens.json"; fs::exists(added)) {
      read_settings_object(added, [&](const json& ids) {
        for (const auto& [text, id] : ids.items()) reader.add_special(text, id);
      });
    }
    read_settings_file(folder / "merges.txt", [&](std::string_view text) {
      parse_merges_text(text, reader);
      tokenizer = reader.finish();
    });
  } else if (model_vocabulary == 256) {
    tokenizer.emplace();
  }
  return tokenizer;
}

json tokenizer_json(const Vocabulary& vocabulary) {
  std::vector<std::string> spellings;
  for (const std::string& token : vocabulary.tokens) spellings.push_back(spell_token(token));
  json ids = json::object(), merges = json::array(), added = json::array();
  for (const auto& [left, right] : vocabulary.merges) {
    merges.push_back(spellings[left] + " " + spellings[right]);
  }
  for (const int32_t id : vocabulary.special) {
    spellings[id] = vocabulary.tokens[id];
    added.push_back({{"id", id},
                     {"content", spellings[id]},
                     {"special", true},
                     {"normalized", false},
                     {"single_word", false},
                     {"lstrip", false},
                     {"rstrip", false}});
  }
  for (size_t id = 0; id < spellings.size(); ++id) ids[spellings[id]] = id;
  const json byte_level = {
      {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", true}};
  return {{"version", "1.0"},
          {"added_tokens", added},
          {"pre_tokenizer", byte_level},
          {"decoder", byte_level},
          {"model", {{"type", "BPE"}, {"vocab", ids}, {"merges", merges}}}};
}

// GPT2Tokenizer would add <|endoftext|> to a vocabulary that lacks it, unless told of no such
// token.
json tokenizer_config_json(const GptSettings& settings) {
  json end_text;
  for (const int32_t id : settings.tokenizer->vocabulary().special) {
    if (id == settings.end_token) end_text = settings.tokenizer->decode(id);
  }
  return {{"tokenizer_class", "GPT2Tokenizer"},
          {"model_max_length", settings.config.context},
          {"add_prefix_space", false},
          {"clean_up_tokenization_spaces", false},
          {"bos_token", end_text},
          {"eos_token", end_text},
          {"unk_token", end_text}};
}

}  // namespace

const Tokenizer& GptSettings::require_tokenizer(const fs::path& folder) const {
  if (tokenizer) return *tokenizer;
  refuse(
      "{} has no tokenizer for its {} tokens, so it cannot read text. Copy in the model's "
      "tokenizer.json, or its vocab.json and merges.txt",
      folder.string(), config.vocabulary);
}

GptSettings read_gpt_settings(const fs::path& folder) {
  if (!fs::exists(folder / "config.json")) {
    refuse(
        "{} has no config.json. Give the output folder of `lockstep train gpt`, or a Hugging Face "
        "GPT-2 folder",
        folder.string());
  }
  GptSettings settings;
  read_settings_object(folder / "config.json", [&](const json& object) {
    settings.config = parse_gpt_config(object);
    // Transformers writes GPT-2's own 50256 even for a model with fewer tokens.
    const int64_t end_token = whole_setting(object, "eos_token_id", -1);
    if (end_token >= 0 && end_token < settings.config.vocabulary) settings.end_token = end_token;
  });
  settings.tokenizer = read_gpt_tokenizer(folder, settings.config.vocabulary);
  return settings;
}

void write_gpt_settings(const fs::path& folder, const GptSettings& settings) {
  write_settings_object(folder / "config.json", gpt_config_json(settings));
  if (settings.tokenizer) {
    write_settings_object(folder / "tokenizer.json",
                          tokenizer_json(settings.tokenizer->vocabulary()), /*indent=*/-1);
    write_settings_object(folder / "tokenizer_config.json", tokenizer_config_json(settings));
  } else {  // An earlier run's would be taken for this model's.
    fs::remove(folder / "tokenizer.json");
    fs::remove(folder / "tokenizer_config.json");
  }
}

}  // namespace lockstep::apps
