#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "apps/data/text/words.h"

namespace lockstep::apps {

// A token that is found in the text whole, before it is split: "<|endoftext|>", or a user's word.
struct AddedToken {
  int32_t id = 0;
  std::string text;
  bool normalized = false;  // Looked for after the others, in the normalized text.

  bool operator==(const AddedToken&) const = default;
};

// What defines a byte-pair tokenizer.
struct Vocabulary {
  using Pair = std::array<int32_t, 2>;

  std::vector<std::string> tokens;  // Raw bytes. Their ids are their positions.
  std::vector<Pair> merges;         // Earlier ones are applied first.
  std::vector<AddedToken> added;    // Among those ids, or after them.
  std::vector<SplitRule> splitting = {SplitRule::gpt2};
  bool composes = false;           // Puts the text in Unicode's form NFC.
  bool takes_whole_words = false;  // A word that is a token is not made by merging.
  std::optional<int32_t> unknown;  // For a byte that has no token. Without it, that byte vanishes.
  std::vector<int32_t> opening;    // What the model expects before a text.

  // Each byte is the token of its own value.
  static Vocabulary of_bytes();
  bool operator==(const Vocabulary&) const = default;
};

using TokenSink = std::function<void(std::span<const int32_t>)>;

// The byte-level tokenizer of GPT-2, Llama 3, SmolLM2 and Qwen2. It takes any bytes.
class Tokenizer {
 public:
  // Throws InputError unless every id up to the last has a token, as has the result of every merge.
  explicit Tokenizer(Vocabulary vocabulary = Vocabulary::of_bytes());

  const Vocabulary& vocabulary() const { return vocabulary_; }
  int64_t size() const { return static_cast<int64_t>(texts_.size()); }

  // The opening tokens come first, unless the text has them already, as a chat template's does.
  std::vector<int32_t> encode(std::string_view text) const;
  // The token's bytes, which may be part of a character.
  const std::string& decode(int64_t token) const;

  // Encodes a few tokens at a time, for texts whose tokens need not fit in memory. Most of a text
  // is a few short words over and over, so it remembers theirs.
  class Encoder {
   public:
    Encoder(const Tokenizer& tokenizer, TokenSink take)
        : tokenizer_(tokenizer), take_(std::move(take)) {}
    // As `encode` does.
    void begin(std::string_view text);
    // With no opening tokens.
    void append(std::string_view text);

   private:
    void append_normalized(std::string_view text);
    void append_word(std::string_view word);

    const Tokenizer& tokenizer_;
    const TokenSink take_;
    std::unordered_map<std::string, std::vector<int32_t>> remembered_;
  };

 private:
  struct Merge {
    int32_t rank, result;
  };
  using AddedByFirstByte = std::array<std::vector<AddedToken>, 256>;  // Longest first.

  void index_added_tokens();
  const Merge* find_merge(int32_t left, int32_t right) const;
  std::vector<int32_t> encode_word(std::string_view word) const;
  // Gives `take` the added tokens, and `rest` the text between them.
  static void cut_out(const AddedByFirstByte& added, std::string_view text, const TokenSink& take,
                      const std::function<void(std::string_view)>& rest);

  Vocabulary vocabulary_;
  std::vector<std::string> texts_;
  std::unordered_map<std::string, int32_t> ids_;
  std::array<int32_t, 256> byte_tokens_{};
  std::unordered_map<uint64_t, Merge> merges_;
  AddedByFirstByte raw_added_, normalized_added_;
};

}  // namespace lockstep::apps
