#include "apps/data/text/tokenizer_files.h"

#include <algorithm>
#include <charconv>

#include "apps/cli/refuse.h"
#include "apps/data/text/settings_file.h"
#include "apps/data/text/spelling.h"

namespace lockstep::apps {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr size_t kMaxAddedTokens = 4096, kMaxAddedTokenBytes = 256, kMaxTokenizerSteps = 8;
constexpr char kEndOfText[] = "<|endoftext|>";

// Gathers a vocabulary from tokens as the files spell them.
class VocabularyReader {
 public:
  explicit VocabularyReader(int64_t model_vocabulary) : limit_(model_vocabulary) {}

  void add_tokens(const json& ids) {
    if (!ids.is_object()) refuse("the vocabulary is {}, not an object", show_setting(ids));
    for (const auto& [spelling, id] : ids.items()) {
      const int32_t index = checked_id(id, limit_);
      if (index >= std::ssize(vocabulary.tokens)) vocabulary.tokens.resize(index + size_t{1});
      // Special tokens, which are not spelled, may be listed here too.
      vocabulary.tokens[index] = unspell_token(spelling).value_or(spelling);
      ids_[spelling] = index;
    }
  }

  std::optional<int32_t> find(const std::string& spelling) const {
    const auto found = ids_.find(spelling);
    return found == ids_.end() ? std::nullopt : std::optional(found->second);
  }

  // The first file to name a word decides its id. The model may lack a row for it.
  void add_whole(const std::string& text, const json& id, bool normalized) {
    std::vector<AddedToken>& added = vocabulary.added;
    if (std::any_of(added.begin(), added.end(), [&](auto& known) { return known.text == text; }))
      return;
    if (added.size() == kMaxAddedTokens || text.size() > kMaxAddedTokenBytes) {
      refuse("the limit is {} added tokens, of {} bytes each", kMaxAddedTokens,
             kMaxAddedTokenBytes);
    }
    added.push_back({checked_id(id, limit_ + kMaxAddedTokens), text, normalized});
  }

  void add_described(const json& token, const json& id) {
    for (const char* key : {"lstrip", "rstrip", "single_word"})
      require_setting(token, key, {false});
    add_whole(token.at("content").get<std::string>(), id,
              switch_setting(token, "normalized", !switch_setting(token, "special")));
  }

  // Two tokens with a space between them.
  void add_merge(const std::string& pair) {
    const size_t space = pair.find(' ');
    const auto left = find(pair.substr(0, space)), right = find(pair.substr(space + 1));
    if (space == pair.npos || !left || !right) {
      refuse("merge {}, {}, is not two tokens of the vocabulary", vocabulary.merges.size() + 1,
             json(pair).dump(-1, ' ', true, json::error_handler_t::replace).substr(0, 80));
    }
    vocabulary.merges.push_back({*left, *right});
  }

  void add_opening(const json& id) { vocabulary.opening.push_back(checked_id(id, limit_)); }

  Vocabulary vocabulary;

 private:
  int32_t checked_id(const json& id, uint64_t limit) const {
    if (!id.is_number_integer() || id.get<uint64_t>() >= limit) {
      refuse("the token id {} is outside the model's vocabulary of {}", show_setting(id), limit_);
    }
    return id.get<int32_t>();
  }

  uint64_t limit_;
  std::unordered_map<std::string, int32_t> ids_;
};

// A stage of tokenizer.json is null, one step, or a "Sequence" of them under `list`.
std::vector<const json*> steps_of(const json& object, const char* stage, const char* list) {
  const json& value = setting(object, stage);
  if (value.is_null()) return {};
  if (setting(value, "type") != "Sequence") return {&value};
  std::vector<const json*> steps;
  for (const json& step : value.at(list)) steps.push_back(&step);
  if (steps.size() > kMaxTokenizerSteps)
    refuse("{} has {} steps, and the limit is {}", stage, steps.size(), kMaxTokenizerSteps);
  return steps;
}

[[noreturn]] void refuse_step(const char* stage, const json& step, const char* supported) {
  refuse("{} has a step of the type {}, but Lockstep supports only {}", stage,
         show_setting(setting(step, "type")), supported);
}

SplitRule parse_split(const json& step) {
  require_setting(step, "behavior", {"Isolated"});
  require_setting(step, "invert", {false});
  const json& pattern = setting(step.at("pattern"), "Regex");
  if (const auto rule = split_rule_of(pattern.is_string() ? pattern.get<std::string>() : ""))
    return *rule;
  refuse(
      "pre_tokenizer splits by the Regex {}, but Lockstep knows only those of GPT-2, Llama 3 "
      "and Qwen2",
      show_setting(pattern));
}

std::vector<SplitRule> parse_pre_tokenizer(const json& object) {
  const std::vector<const json*> steps = steps_of(object, "pre_tokenizer", "pretokenizers");
  std::vector<SplitRule> rules;
  for (const json* const& step : steps) {
    const json& type = setting(*step, "type");
    if (type == "Split") {
      rules.push_back(parse_split(*step));
    } else if (type == "Digits") {
      rules.push_back(switch_setting(*step, "individual_digits") ? SplitRule::each_digit
                                                                 : SplitRule::digit_runs);
    } else if (type == "ByteLevel" && &step == &steps.back()) {
      require_setting(*step, "add_prefix_space", {false});
      if (switch_setting(*step, "use_regex", true)) rules.push_back(SplitRule::gpt2);
      return rules;
    } else {
      refuse_step("pre_tokenizer", *step, "Split and Digits, and then ByteLevel");
    }
  }
  refuse(
      "pre_tokenizer does not end with ByteLevel. Lockstep reads only byte-level tokenizers, "
      "and not those of SentencePiece, such as Llama 2's");
}

void parse_post_processor(const json& object, VocabularyReader& reader) {
  for (const json* step : steps_of(object, "post_processor", "processors")) {
    if (setting(*step, "type") == "ByteLevel") continue;  // It changes only offsets.
    if (setting(*step, "type") != "TemplateProcessing")
      refuse_step("post_processor", *step, "ByteLevel and TemplateProcessing");
    const json& pieces = step->at("single");
    for (const json& piece : pieces) {
      const bool is_last = &piece == &pieces.back();
      if (!piece.contains(is_last ? "Sequence" : "SpecialToken"))
        refuse("post_processor may add tokens only before a text");
      if (is_last) break;
      const auto name = piece.at("SpecialToken").at("id").get<std::string>();
      for (const json& id : step->at("special_tokens").at(name).at("ids")) reader.add_opening(id);
    }
  }
}

void parse_bpe_model(const json& model, VocabularyReader& reader) {
  require_setting(model, "type", {"BPE"});
  require_setting(model, "dropout", {0});
  require_setting(model, "continuing_subword_prefix", {""});
  require_setting(model, "end_of_word_suffix", {""});
  reader.vocabulary.takes_whole_words = switch_setting(model, "ignore_merges");
  reader.add_tokens(model.at("vocab"));
  for (const json& merge : model.at("merges")) {
    reader.add_merge(merge.is_array()
                         ? merge.at(0).get<std::string>() + " " + merge.at(1).get<std::string>()
                         : merge.get<std::string>());
  }
  for (const std::string& byte : Vocabulary::of_bytes().tokens) {
    if (reader.find(spell_token(byte))) continue;
    require_setting(model, "byte_fallback", {false});
    const json& unknown = setting(model, "unk_token");
    if (unknown.is_null()) return;
    require_setting(model, "fuse_unk", {false});
    reader.vocabulary.unknown = reader.find(unknown.get<std::string>());
    if (!reader.vocabulary.unknown) refuse("unk_token is not in the vocabulary");
    return;
  }
}

void parse_tokenizer_json(const json& object, VocabularyReader& reader) {
  reader.vocabulary.splitting = parse_pre_tokenizer(object);
  for (const json* step : steps_of(object, "normalizer", "normalizers")) {
    if (setting(*step, "type") != "NFC") refuse_step("normalizer", *step, "NFC");
    reader.vocabulary.composes = true;
  }
  parse_post_processor(object, reader);
  parse_bpe_model(object.at("model"), reader);
  for (const json& token : setting(object, "added_tokens"))
    reader.add_described(token, token.at("id"));
}

void parse_merges_text(std::string_view text, VocabularyReader& reader) {
  while (!text.empty()) {
    std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(text.size(), line.size() + 1));
    if (line.ends_with('\r')) line.remove_suffix(1);
    if (!line.empty() && !line.starts_with("#version")) reader.add_merge(std::string(line));
  }
}

void parse_tokenizer_config(const json& object, VocabularyReader& reader) {
  for (const char* key : {"add_prefix_space", "add_eos_token", "split_special_tokens"})
    require_setting(object, key, {false});
  if (reader.vocabulary.opening.empty()) require_setting(object, "add_bos_token", {false});
  for (const auto& [key, token] : setting(object, "added_tokens_decoder").items()) {
    int64_t id = -1;
    std::from_chars(key.data(), key.data() + key.size(), id);
    reader.add_described(token, id);
  }
}

}  // namespace

std::optional<Tokenizer> read_tokenizer(const fs::path& folder, int64_t model_vocabulary) {
  VocabularyReader reader(model_vocabulary);
  const auto read = [&](const char* name, const std::function<void(const json&)>& parse) {
    const bool exists = fs::exists(folder / name);
    if (exists) read_settings_object(folder / name, parse);
    return exists;
  };
  const char* source = "tokenizer.json";
  if (!read(source, [&](const json& all) { parse_tokenizer_json(all, reader); })) {
    source = "vocab.json";
    if (!read(source, [&](const json& ids) { reader.add_tokens(ids); })) return std::nullopt;
    read_settings_file(folder / "merges.txt", [&](auto text) { parse_merges_text(text, reader); });
    if (const auto id = reader.find(kEndOfText)) reader.add_whole(kEndOfText, *id, false);
  }
  read("tokenizer_config.json", [&](const json& all) { parse_tokenizer_config(all, reader); });
  read("added_tokens.json", [&](const json& ids) {
    for (const auto& [text, id] : ids.items()) reader.add_whole(text, id, true);
  });
  try {
    return Tokenizer(std::move(reader.vocabulary));
  } catch (const InputError& error) {
    refuse("{}: {}", (folder / source).string(), error.what());
  }
}

bool follows_gpt2_rules(const Vocabulary& vocabulary) {
  return vocabulary == Vocabulary{vocabulary.tokens, vocabulary.merges, vocabulary.added};
}

Bytes tokenizer_json(const Vocabulary& vocabulary) {
  std::vector<std::string> spellings;
  for (const std::string& token : vocabulary.tokens) spellings.push_back(spell_token(token));
  json ids = json::object(), merges = json::array(), added = json::array();
  for (const auto& [left, right] : vocabulary.merges) {
    merges.push_back(spellings[left] + " " + spellings[right]);
  }
  for (const AddedToken& token : vocabulary.added) {
    if (token.id < std::ssize(spellings)) spellings[token.id] = token.text;
    added.push_back({{"id", token.id},
                     {"content", token.text},
                     {"special", !token.normalized},
                     {"normalized", token.normalized},
                     {"single_word", false},
                     {"lstrip", false},
                     {"rstrip", false}});
  }
  for (size_t id = 0; id < spellings.size(); ++id) ids[spellings[id]] = id;
  const json byte_level = {
      {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", true}};
  return settings_text({{"version", "1.0"},
                        {"added_tokens", added},
                        {"pre_tokenizer", byte_level},
                        {"decoder", byte_level},
                        {"model", {{"type", "BPE"}, {"vocab", ids}, {"merges", merges}}}},
                       /*indent=*/-1);
}

}  // namespace lockstep::apps
