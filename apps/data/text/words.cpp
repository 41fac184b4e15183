#include "apps/data/text/words.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <vector>

#include "apps/cli/refuse.h"

namespace lockstep::apps {
namespace {

// By SplitRule, and as tokenizer.json spells them. Each matches at any place in any text.
constexpr std::string_view kSplitPatterns[] = {
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)",
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|)"
    R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|)"
    R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
    R"(\p{N}|\P{N}+)", R"(\p{N}+|\P{N}+)"};

// Spells out Unicode's White_Space. PCRE2's \s also takes U+180E, which Hugging Face's does not.
std::string with_unicode_spaces(std::string_view pattern) {
  const std::string spaces = R"(\t-\r\x{85}\p{Z})";
  std::string result(pattern);
  for (const auto& [from, to] : {std::pair<std::string, std::string>{R"([^\s)", "[^" + spaces},
                                 {R"(\s)", "[" + spaces + "]"},
                                 {R"(\S)", "[^" + spaces + "]"}}) {
    for (size_t at = 0; (at = result.find(from, at)) != result.npos;)
      result.replace(at, from.size(), to);
  }
  return result;
}

const pcre2_code* compiled_pattern(SplitRule rule) {
  using Code = std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)>;
  static const std::vector<Code> codes = [] {
    std::vector<Code> made;
    for (const std::string_view pattern : kSplitPatterns) {
      int error = 0;
      PCRE2_SIZE offset = 0;
      made.emplace_back(
          pcre2_compile(reinterpret_cast<PCRE2_SPTR>(with_unicode_spaces(pattern).c_str()),
                        PCRE2_ZERO_TERMINATED, PCRE2_UTF | PCRE2_ANCHORED, &error, &offset,
                        nullptr),
          pcre2_code_free);
      if (!made.back())
        refuse<Error>("the tokenizer needs a PCRE2 built with Unicode support (error {})", error);
      pcre2_jit_compile(made.back().get(), PCRE2_JIT_COMPLETE);  // Else matching is only slower.
    }
    return made;
  }();
  return codes[static_cast<size_t>(rule)].get();
}

// At most `most` bytes, and whole characters.
std::string_view first_characters(std::string_view valid_text, size_t most) {
  while (most < valid_text.size() && (valid_text[most] & 0xC0) == 0x80) --most;
  return valid_text.substr(0, most);
}

class WordMatcher {
 public:
  // PCRE2 stops looking at the first bad byte.
  size_t valid_length(std::string_view text) {
    const int result = match(SplitRule::gpt2, text, 0);
    const bool invalid = result <= PCRE2_ERROR_UTF8_ERR1 && result >= PCRE2_ERROR_UTF8_ERR21;
    return invalid ? pcre2_get_startchar(found_.get()) : text.size();
  }

  void split(std::string_view valid_text, std::span<const SplitRule> rules,
             const std::function<void(std::string_view)>& take) {
    while (!valid_text.empty()) {
      // Only the last rule makes words. What an earlier one leaves together may be a whole book.
      std::string_view piece =
          rules.size() > 1 ? valid_text : first_characters(valid_text, kMaxWordBytes);
      if (!rules.empty()) piece = piece.substr(0, match_length(rules.front(), piece));
      if (rules.size() > 1) {
        split(piece, rules.subspan(1), take);
      } else {
        take(piece);
      }
      valid_text.remove_prefix(piece.size());
    }
  }

 private:
  int match(SplitRule rule, std::string_view text, uint32_t options) {
    return pcre2_match(compiled_pattern(rule), reinterpret_cast<PCRE2_SPTR>(text.data()),
                       text.size(), 0, options, found_.get(), nullptr);
  }

  size_t match_length(SplitRule rule, std::string_view valid_text) {
    const int result = match(rule, valid_text, PCRE2_NO_UTF_CHECK);
    if (result < 0) refuse<Error>("could not split the text into words (PCRE2 error {})", result);
    return pcre2_get_ovector_pointer(found_.get())[1];
  }

  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> found_{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
};

bool is_ascii_byte(char byte) { return (byte & 0x80) == 0; }

std::string compose_valid(std::string_view text) {
  utf8proc_uint8_t* mapped = nullptr;
  const auto size =
      utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text),
                   &mapped, static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
  const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> owner(mapped, std::free);
  if (size < 0) refuse<Error>("could not normalize the text: {}", utf8proc_errmsg(size));
  return {reinterpret_cast<const char*>(mapped), static_cast<size_t>(size)};
}

}  // namespace

std::optional<SplitRule> split_rule_of(std::string_view pattern) {
  for (const SplitRule rule : {SplitRule::gpt2, SplitRule::llama3, SplitRule::qwen2}) {
    if (kSplitPatterns[static_cast<size_t>(rule)] == pattern) return rule;
  }
  return std::nullopt;
}

void split_words(std::string_view text, const std::function<void(std::string_view)>& take,
                 std::span<const SplitRule> rules) {
  WordMatcher matcher;
  while (!text.empty()) {
    const size_t valid = matcher.valid_length(text);
    matcher.split(text.substr(0, valid), rules, take);
    if (valid == text.size()) return;
    take(text.substr(valid, 1));
    text.remove_prefix(valid + 1);
  }
}

// Nothing composes with what comes before an ASCII character, so the text goes by runs of other
// characters, each with the one before it.
std::optional<std::string> composed_text(std::string_view text) {
  WordMatcher matcher;
  std::optional<std::string> result;
  size_t copied = 0;
  for (size_t at = 0; at < text.size();) {
    if (is_ascii_byte(text[at])) {
      ++at;
      continue;
    }
    const size_t begin = at > 0 && is_ascii_byte(text[at - 1]) ? at - 1 : at;
    while (at < text.size() && !is_ascii_byte(text[at])) ++at;
    for (size_t from = begin; from < at;) {
      const std::string_view run = text.substr(from, at - from);
      const std::string_view valid = run.substr(0, matcher.valid_length(run));
      if (const std::string composed = compose_valid(valid); composed != valid) {
        if (!result) result.emplace();
        result->append(text.substr(copied, from - copied)).append(composed);
        copied = from + valid.size();
      }
      from += valid.size() + 1;
    }
  }
  if (result) result->append(text.substr(copied));
  return result;
}

size_t valid_utf8_length(std::string_view text) {
  return text.empty() ? 0 : WordMatcher().valid_length(text);
}

}  // namespace lockstep::apps
