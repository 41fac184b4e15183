#include "apps/data/text/tokenizer.h"

#include <algorithm>
#include <queue>

#include "apps/cli/refuse.h"
#include "apps/data/text/words.h"

namespace lockstep::apps {
namespace {

constexpr int32_t kNoToken = -1;
// Most of a text is a few short words over and over, so their tokens are remembered.
constexpr size_t kRememberedWords = 1 << 17, kRememberedWordBytes = 64;

uint64_t pair_key(int32_t left, int32_t right) {
  return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
}

}  // namespace

Vocabulary Vocabulary::of_bytes() {
  Vocabulary bytes;
  for (int byte = 0; byte < 256; ++byte) bytes.tokens.emplace_back(1, static_cast<char>(byte));
  return bytes;
}

Tokenizer::Tokenizer(Vocabulary vocabulary) : vocabulary_(std::move(vocabulary)) {
  std::unordered_map<std::string_view, int32_t> ids;
  for (int32_t id = 0; id < size(); ++id) ids.emplace(decode(id), id);

  for (int byte = 0; byte < 256; ++byte) {
    const auto found = ids.find(std::string(1, static_cast<char>(byte)));
    if (found == ids.end()) refuse("the vocabulary has no token for byte {}", byte);
    byte_tokens_[byte] = found->second;
  }
  int32_t rank = 0;
  for (const auto& [left, right] : vocabulary_.merges) {
    const auto found = ids.find(decode(left) + decode(right));
    if (found == ids.end()) {
      refuse("the result of merge {} is not in the vocabulary", rank + 1);
    }
    merges_[pair_key(left, right)] = {rank++, found->second};
  }
  for (const int32_t id : vocabulary_.special) {
    if (decode(id).empty()) refuse("special token {} is empty", id);
    special_by_first_byte_[static_cast<uint8_t>(decode(id)[0])].push_back(id);
  }
  for (std::vector<int32_t>& rivals : special_by_first_byte_) {
    std::sort(rivals.begin(), rivals.end(),
              [&](int32_t a, int32_t b) { return decode(a).size() > decode(b).size(); });
  }
}

const std::string& Tokenizer::decode(int64_t token) const {
  if (token < 0 || token >= size()) {
    refuse("token {} is outside the vocabulary of {}", token, size());
  }
  return vocabulary_.tokens[token];
}

std::vector<int32_t> Tokenizer::encode(std::string_view text) const {
  std::vector<int32_t> tokens;
  encode(text, [&](auto more) { tokens.insert(tokens.end(), more.begin(), more.end()); });
  return tokens;
}

void Tokenizer::encode(std::string_view text,
                       const std::function<void(std::span<const int32_t>)>& take) const {
  std::unordered_map<std::string_view, std::vector<int32_t>> remembered;
  const std::function take_word = [&](std::string_view word) {
    if (word.size() > kRememberedWordBytes) return take(encode_word(word));
    if (remembered.size() == kRememberedWords) remembered.clear();
    const auto [entry, is_new] = remembered.try_emplace(word);
    if (is_new) entry->second = encode_word(word);
    take(entry->second);
  };

  size_t start = 0;  // Of the ordinary text since the last special token.
  for (size_t at = 0; at < text.size();) {
    const int32_t special = leading_special(text.substr(at));
    if (special == kNoToken) {
      ++at;
      continue;
    }
    split_words(text.substr(start, at - start), take_word);
    take({&special, 1});
    start = at += decode(special).size();
  }
  split_words(text.substr(start), take_word);
}

int32_t Tokenizer::leading_special(std::string_view text) const {
  for (const int32_t id : special_by_first_byte_[static_cast<uint8_t>(text[0])]) {
    if (text.starts_with(vocabulary_.tokens[id])) return id;
  }
  return kNoToken;
}

const Tokenizer::Merge* Tokenizer::find_merge(int32_t left, int32_t right) const {
  const auto found = merges_.find(pair_key(left, right));
  return found == merges_.end() ? nullptr : &found->second;
}

// Starts from one token per byte, and keeps joining the neighbours whose merge ranks first, the
// leftmost among equals. A linked list and a heap of candidates make that O(n log n).
std::vector<int32_t> Tokenizer::encode_word(std::string_view word) const {
  struct Piece {
    int32_t token, previous, next;
  };
  const auto end = static_cast<int32_t>(word.size());
  std::vector<Piece> pieces;
  pieces.reserve(word.size());
  for (int32_t at = 0; at < end; ++at) {
    pieces.push_back({byte_tokens_[static_cast<uint8_t>(word[at])], at - 1, at + 1});
  }

  const auto merge_at = [&](int32_t at) -> const Merge* {
    if (at < 0 || pieces[at].next == end) return nullptr;
    return find_merge(pieces[at].token, pieces[pieces[at].next].token);
  };
  using Candidate = std::pair<int32_t, int32_t>;  // The rank, and the left piece.
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto consider = [&](int32_t at) {
    if (const Merge* merge = merge_at(at)) candidates.emplace(merge->rank, at);
  };
  for (int32_t at = 0; at < end; ++at) consider(at);

  while (!candidates.empty()) {
    const auto [rank, at] = candidates.top();
    candidates.pop();
    const Merge* merge = merge_at(at);
    if (merge == nullptr || merge->rank != rank) continue;  // One of the two has changed since.
    Piece& left = pieces[at];
    Piece& right = pieces[left.next];
    left = {merge->result, left.previous, right.next};
    right.token = kNoToken;
    if (left.next != end) pieces[left.next].previous = at;
    consider(left.previous);
    consider(at);
  }

  std::vector<int32_t> tokens;
  for (int32_t at = 0; at != end; at = pieces[at].next) tokens.push_back(pieces[at].token);
  return tokens;
}

}  // namespace lockstep::apps
