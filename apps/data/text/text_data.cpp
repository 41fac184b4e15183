#include "apps/data/text/text_data.h"

#include <algorithm>

#include "apps/cli/refuse.h"
#include "apps/data/text/mapped_tokens.h"
#include "lockstep/dist/settings.h"
#include "lockstep/kernels/log.h"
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

TokenSequence open_token_array(const std::string& source, const Bytes& bytes) {
  const StoredArray array = parse_npy(bytes, source);
  if (is_floating(array.dtype()) || array.shape().size() != 1) {
    refuse(
        "{} holds {} {}, but tokens are one dimension of integers. Flatten it with "
        "array.ravel().astype(\"int32\")",
        source, to_string(array.dtype()), to_string(array.shape()));
  }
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
  return {source, array, largest + 1};
}

}  // namespace

TokenSequence open_tokens(const std::string& source, const std::optional<Tokenizer>& tokenizer,
                          int64_t context) {
  if (source != "synthetic" && std::filesystem::is_directory(source)) {
    refuse("{} is a folder, but gpt takes a text file or a .npy file of tokens", source);
  }
  const Bytes bytes = source == "synthetic"
                          ? Bytes::copy_of(synthetic_text(std::max<size_t>(1 << 18, 64 * context)))
                          : map_file(source);
  const std::string_view text = bytes.view();
  if (text.starts_with("\x93NUMPY") || source.ends_with(".npy")) {
    return open_token_array(source, bytes);
  }
  if (!tokenizer) {
    refuse(
        "{} is text, but the --init model has no tokenizer. Copy its tokenizer.json "
        "into its folder, or give a .npy file of tokens",
        source);
  }
  const bool is_encoded =
      text.starts_with("\x1F\x8B") || text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF");
  if (is_encoded && dist::read_settings().rank == 0) {
    log_notice(source +
               " looks like gzip or UTF-16, but gpt learns its bytes as they are. If that "
               "is not what you want, convert it to plain UTF-8 first");
  }
  if (tokenizer->vocabulary() != Vocabulary::of_bytes()) {
    return {source, mapped_tokens(text, *tokenizer), tokenizer->size()};
  }
  return {source, {{Encoding::u8, {std::ssize(text)}}, bytes}, tokenizer->size()};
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
