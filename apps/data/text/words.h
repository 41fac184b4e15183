#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

// What a tokenizer does to a text before it merges bytes.
namespace lockstep::apps {

// The longest word. A longer one is cut, so that encoding needs little memory whatever the text.
inline constexpr size_t kMaxWordBytes = 1 << 20;

enum class SplitRule : uint8_t {
  // Contractions, white space, and runs of letters, of digits or of anything else, each with the
  // space before it.
  gpt2,
  // Like it, but a word takes any one sign before it, line ends stay together, and digits go in
  // threes, or singly.
  llama3,
  qwen2,
  // Digits apart from all else: one by one, or in runs.
  each_digit,
  digit_runs
};
inline constexpr SplitRule kGpt2Splitting[] = {SplitRule::gpt2};

// The rule that tokenizer.json writes as this regular expression.
std::optional<SplitRule> split_rule_of(std::string_view pattern);

// Cuts text into words: by the first rule, then each piece by the next, and so on. A byte that is
// not part of valid UTF-8 is a word by itself. The words, joined, are the text.
void split_words(std::string_view text, const std::function<void(std::string_view)>& take,
                 std::span<const SplitRule> rules = kGpt2Splitting);

// The text in Unicode's form NFC, or nothing if it is in that form already. Bad bytes stay.
std::optional<std::string> composed_text(std::string_view text);

// How much of the text, from its start, is valid UTF-8.
size_t valid_utf8_length(std::string_view text);

}  // namespace lockstep::apps
