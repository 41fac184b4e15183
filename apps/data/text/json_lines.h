#pragma once

#include <memory>
#include <string>
#include <vector>

#include "apps/data/text/tokenizer.h"
#include "lockstep/nn/data/dataset.h"

namespace lockstep::apps {

// The label of a position that does not count, which cross_entropy skips.
inline constexpr int64_t kIgnoredLabel = -100;

// By its name: .jsonl or .ndjson.
bool is_json_lines(const std::string& source);

// JSON lines, each with "text", or with "prompt" and "completion", and followed by `end_token`. "x"
// is a row's tokens. "y" is the token after each, or kIgnoredLabel within the prompt and the
// padding. A text that exceeds the context becomes several rows, and a completion is cut.
//
// The tokens stay in a mapped file, so memory holds only where each row is.
class TextRows : public nn::Dataset {
 public:
  // `text` is the file's contents. Throws InputError, naming `source` and the line.
  TextRows(std::string_view text, const std::string& source, const Tokenizer& tokenizer,
           int32_t end_token, int64_t context);
  // Moves the last tenth of the rows, at least `least` and at most 256, to a set of their own. Null
  // if that is none, or all.
  std::shared_ptr<TextRows> hold_out_tail(int64_t least = 0);

  int64_t vocabulary() const { return vocabulary_; }  // Every token is below this.
  // What the context cut off, for the user. Empty if nothing.
  const std::string& notice() const { return notice_; }

  int64_t size() const override { return std::ssize(rows_); }
  // Padded to the context.
  nn::Sample get(int64_t index, Generator& random) const override;
  // Padded to the longest of them, in whole 16s.
  std::optional<NamedTensors> gather(std::span<const int64_t> indices) const override;
  uint64_t fingerprint() const override;

 private:
  struct Row {
    int64_t start;
    int32_t length, ignored;  // Positions, and how many of the first do not count.
  };
  void index_rows(const std::string& source);
  NamedTensors padded(std::span<const int64_t> indices, int64_t length) const;

  StoredArray tokens_;
  int64_t context_, vocabulary_ = 0;
  std::vector<Row> rows_;
  std::string notice_;
};

}  // namespace lockstep::apps
