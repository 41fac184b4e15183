#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace lockstep::apps {

// What defines a byte-pair tokenizer. Tokens are raw bytes, and their ids are their positions.
struct Vocabulary {
  using Pair = std::array<int32_t, 2>;

  std::vector<std::string> tokens;
  std::vector<Pair> merges;  // Earlier ones are applied first.
  // Tokens that are found in the text whole, before anything else: "<|endoftext|>".
  std::vector<int32_t> special;

  // Each byte is the token of its own value.
  static Vocabulary of_bytes();
  bool operator==(const Vocabulary&) const = default;
};

// GPT-2's tokenizer. Any bytes can be encoded, and decode to themselves.
class Tokenizer {
 public:
  // Throws InputError unless every byte, and the result of every merge, is a token.
  explicit Tokenizer(Vocabulary vocabulary = Vocabulary::of_bytes());

  const Vocabulary& vocabulary() const { return vocabulary_; }
  int64_t size() const { return static_cast<int64_t>(vocabulary_.tokens.size()); }

  std::vector<int32_t> encode(std::string_view text) const;
  // The same, a few tokens at a time, for a text whose tokens need not fit in memory.
  void encode(std::string_view text,
              const std::function<void(std::span<const int32_t>)>& take) const;
  // The token's bytes, which may be part of a character.
  const std::string& decode(int64_t token) const;

 private:
  struct Merge {
    int32_t rank, result;
  };
  const Merge* find_merge(int32_t left, int32_t right) const;
  std::vector<int32_t> encode_word(std::string_view word) const;
  // The longest special token that the text starts with, or -1.
  int32_t leading_special(std::string_view text) const;

  Vocabulary vocabulary_;
  std::array<int32_t, 256> byte_tokens_{};
  std::unordered_map<uint64_t, Merge> merges_;
  std::array<std::vector<int32_t>, 256> special_by_first_byte_;  // Longest first.
};

}  // namespace lockstep::apps
