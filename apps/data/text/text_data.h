#pragma once

#include <optional>

#include "apps/data/reading.h"
#include "apps/data/text/tokenizer.h"
#include "lockstep/nn/data/dataset.h"

namespace lockstep::apps {

// One long sequence of tokens, which stay in their mapped file.
struct TokenSequence {
  std::string source;
  StoredArray tokens;
  int64_t vocabulary = 0;  // Every token is below this.
};

// `source` is a text file, a .npy file of tokens, or "synthetic". Text needs a tokenizer.
TokenSequence open_tokens(const std::string& source, const std::optional<Tokenizer>& tokenizer,
                          int64_t context, const Reading& reading = {});

// A sequence cut into windows that follow one another. "x" is `context` tokens, and "y" is the
// token after each of them.
class TokenWindows : public nn::Dataset {
 public:
  // Throws InputError if there are fewer than `least` windows.
  TokenWindows(const TokenSequence& sequence, int64_t context, int64_t least = 1);
  // Moves the last tenth of the windows, at least 1 and at most 256, to a set of their own.
  TokenWindows hold_out_tail();

  int64_t size() const override { return count_; }
  nn::Sample get(int64_t index, Generator& random) const override;
  uint64_t fingerprint() const override;

 private:
  StoredArray tokens_;
  int64_t context_, first_ = 0, count_;
};

}  // namespace lockstep::apps
