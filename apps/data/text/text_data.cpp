#include "apps/data/text/text_data.h"

#include <algorithm>

#include "apps/cli/refuse.h"
#include "apps/data/encoding.h"
#include "apps/data/text/mapped_tokens.h"
#include "lockstep/tensor/npy.h"

namespace lockstep::apps {
namespace {

constexpr int64_t kMaxHeldOutWindows = 256;

// Sentences of a tiny grammar, the same for every seed.
std::string synthetic_text(size_t bytes) {
  const std::vector<std::vector<const char*>> slots = {
      {"The ", "One ", "Every ", "No "},
      {"slow ", "idle ", "quick ", "patient ", "last ", ""},
      {"rank ", "worker ", "thread ", "bucket ", "ring "},
      {"sends ", "sums ", "waits for ", "receives ", "checks "},
      {"a gradient", "the weights", "its share", "one chunk", "the loss"},
      {".\n", " again.\n", " in order.\n", " at each step.\n"}};
  Generator random;
  std::string text;
  while (text.size() < bytes) {
    for (const auto& words : slots) text += words[random.next() % words.size()];
  }
  return text;
}

int64_t vocabulary_of(const std::string& source, const StoredArray& array) {
  constexpr int64_t kScanned = 1 << 16, kAbsurdToken = 1 << 30;
  int64_t largest = 0;
  for (int64_t first = 0; first < array.shape()[0]; first += kScanned) {
    const Tensor part =
        array.row_range(first, std::min(kScanned, array.shape()[0] - first), DType::i64);
    const std::span tokens(part.data<int64_t>(), part.numel());
    for (const int64_t& token : tokens) {
      if (token < 0 || token > kAbsurdToken) {
        refuse("{} holds {} at index {}, which is no token id", source, token,
               first + (&token - tokens.data()));
      }
      largest = std::max(largest, token);
    }
  }
  return largest + 1;
}

TokenSequence open_token_array(const std::string& source, const Bytes& bytes) {
  const StoredArray array = parse_npy(bytes, source);
  if (is_floating(array.dtype()) || array.shape().size() != 1) {
    refuse(
        "{} holds {} {}, but tokens are one dimension of integers. Flatten it with "
        "array.ravel().astype(\"int32\")",
        source, to_string(array.dtype()), to_string(array.shape()));
  }
  return {source, array, vocabulary_of(source, array)};
}

// Text has next to no control bytes, and the high bytes of ids are full of them. A model of bytes
// may learn any other file, so for it they must also lie where those would, or the name must tell.
bool looks_like_token_ids(const std::string& source, std::string_view file, bool reads_bytes) {
  if (file.size() % 2 != 0 || file.starts_with("\x1F\x8B") || !marked_encoding(file).empty())
    return false;
  const std::string_view sample = file.substr(0, 1 << 16);
  size_t controls[2] = {};
  for (size_t at = 0; at < sample.size(); ++at) {
    const auto byte = static_cast<unsigned char>(sample[at]);
    controls[at % 2] += byte < ' ' && (byte < '\t' || byte > '\r') && byte != 0x1B;
  }
  if (20 * (controls[0] + controls[1]) <= sample.size()) return false;
  return !reads_bytes || source.ends_with(".bin") || 4 * controls[1] > 5 * controls[0];
}

}  // namespace

TokenSequence open_tokens(const std::string& source, const std::optional<Tokenizer>& tokenizer,
                          int64_t context, const Reading& reading) {
  if (source != "synthetic" && std::filesystem::is_directory(source)) {
    refuse(
        "{} is a folder, but a language model takes a text file, a .jsonl file or a .npy file of "
        "tokens",
        source);
  }
  const Bytes bytes = source == "synthetic"
                          ? Bytes::copy_of(synthetic_text(std::max<size_t>(1 << 18, 64 * context)))
                          : map_file(source);
  if (bytes.view().starts_with("\x93NUMPY") || source.ends_with(".npy")) {
    return open_token_array(source, bytes);
  }
  if (!tokenizer) {
    refuse(
        "{} is text, but the --init model has no tokenizer. Copy its tokenizer.json "
        "into its folder, or give a .npy file of tokens",
        source);
  }
  const bool reads_bytes = tokenizer->vocabulary() == Vocabulary::of_bytes();
  if (reading.encoding.empty() && !reading.has_first_rules() &&
      looks_like_token_ids(source, bytes.view(), reads_bytes)) {
    refuse(
        "{0} looks like raw token ids, and not text. Give them as a .npy file, which records their "
        "type: numpy.save(\"tokens.npy\", numpy.fromfile(\"{0}\", dtype=\"uint16\")). If it is "
        "text, name its --encoding",
        source);
  }
  const Bytes text = decoded_text(bytes, source, reading.encoding);
  if (reads_bytes) return {source, {{Encoding::u8, {std::ssize(text.view())}}, text}, 256};
  const StoredArray tokens = mapped_tokens(text.view(), *tokenizer);
  return {source, tokens, vocabulary_of(source, tokens)};
}

TokenWindows::TokenWindows(const TokenSequence& sequence, int64_t context, int64_t least)
    : tokens_(sequence.tokens), context_(context), count_((tokens_.shape()[0] - 1) / context) {
  if (count_ >= least) return;
  refuse(
      "{} has {} tokens, but a context of {} needs at least {}. Give more text, or a smaller "
      "--context",
      sequence.source, tokens_.shape()[0], context, least * context + 1);
}

TokenWindows TokenWindows::hold_out_tail() {
  TokenWindows tail = *this;
  tail.count_ = std::clamp<int64_t>(count_ / 10, 1, kMaxHeldOutWindows);
  count_ -= tail.count_;
  tail.first_ = first_ + count_;
  return tail;
}

nn::Sample TokenWindows::get(int64_t index, Generator& /*random*/) const {
  const int64_t start = (first_ + index) * context_;
  return {{"x", tokens_.row_range(start, context_, DType::i64)},
          {"y", tokens_.row_range(start + 1, context_, DType::i64)}};
}

uint64_t TokenWindows::fingerprint() const {
  return nn::TensorDataset({{"tokens", tokens_}}).fingerprint() ^ Dataset::fingerprint();
}

}  // namespace lockstep::apps
