#include "apps/data/text/tokenizer.h"

#include <algorithm>
#include <queue>

#include "apps/cli/refuse.h"

namespace lockstep::apps {
namespace {

constexpr int32_t kNoToken = -1;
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

Tokenizer::Tokenizer(Vocabulary vocabulary)
    : vocabulary_(std::move(vocabulary)), texts_(vocabulary_.tokens) {
  const std::vector<std::string>& tokens = vocabulary_.tokens;
  for (int32_t id = 0; id < size(); ++id) ids_.emplace(tokens[id], id);

  for (int byte = 0; byte < 256; ++byte) {
    const auto found = ids_.find(std::string(1, static_cast<char>(byte)));
    byte_tokens_[byte] =
        found != ids_.end() ? found->second : vocabulary_.unknown.value_or(kNoToken);
  }
  int32_t rank = 0;
  for (const auto& [left, right] : vocabulary_.merges) {
    const auto found = ids_.find(decode(left) + decode(right));
    if (found == ids_.end()) {
      refuse("the result of merge {} is not in the vocabulary", rank + 1);
    }
    merges_[pair_key(left, right)] = {rank++, found->second};
  }
  index_added_tokens();
  const auto gap = std::find(texts_.begin(), texts_.end(), "");
  if (gap != texts_.end()) refuse("no token has the id {}", gap - texts_.begin());
  for (const int32_t id : vocabulary_.opening) decode(id);
}

void Tokenizer::index_added_tokens() {
  for (AddedToken token : vocabulary_.added) {
    if (token.id < 0 || token.text.empty()) refuse("added token {} is empty", token.id);
    if (token.id >= size()) texts_.resize(static_cast<size_t>(token.id) + 1);
    texts_[token.id] = token.text;
    if (token.normalized && vocabulary_.composes)
      token.text = composed_text(token.text).value_or(token.text);
    AddedByFirstByte& index = token.normalized ? normalized_added_ : raw_added_;
    index[static_cast<uint8_t>(token.text[0])].push_back(token);
  }
  for (AddedByFirstByte* index : {&raw_added_, &normalized_added_}) {
    for (std::vector<AddedToken>& rivals : *index) {
      std::stable_sort(rivals.begin(), rivals.end(),
                       [](const auto& a, const auto& b) { return a.text.size() > b.text.size(); });
    }
  }
}

const std::string& Tokenizer::decode(int64_t token) const {
  if (token < 0 || token >= size()) {
    refuse("token {} is outside the vocabulary of {}", token, size());
  }
  return texts_[token];
}

std::vector<int32_t> Tokenizer::encode(std::string_view text) const {
  std::vector<int32_t> tokens;
  Encoder(*this, [&](auto more) {
    tokens.insert(tokens.end(), more.begin(), more.end());
  }).begin(text);
  return tokens;
}

void Tokenizer::Encoder::begin(std::string_view text) {
  const std::vector<int32_t>& opening = tokenizer_.vocabulary_.opening;
  if (!opening.empty() && !text.starts_with(tokenizer_.decode(opening[0]))) take_(opening);
  append(text);
}

void Tokenizer::Encoder::append(std::string_view text) {
  cut_out(tokenizer_.raw_added_, text, take_, [this](std::string_view raw) {
    const auto composed = tokenizer_.vocabulary_.composes ? composed_text(raw) : std::nullopt;
    append_normalized(composed ? *composed : raw);
  });
}

void Tokenizer::Encoder::append_normalized(std::string_view text) {
  cut_out(tokenizer_.normalized_added_, text, take_, [this](std::string_view plain) {
    split_words(
        plain, [this](std::string_view word) { append_word(word); },
        tokenizer_.vocabulary_.splitting);
  });
}

void Tokenizer::Encoder::append_word(std::string_view word) {
  if (word.size() > kRememberedWordBytes) return take_(tokenizer_.encode_word(word));
  if (remembered_.size() == kRememberedWords) remembered_.clear();
  const auto [entry, is_new] = remembered_.try_emplace(std::string(word));
  if (is_new) entry->second = tokenizer_.encode_word(word);
  take_(entry->second);
}

void Tokenizer::cut_out(const AddedByFirstByte& added, std::string_view text, const TokenSink& take,
                        const std::function<void(std::string_view)>& rest) {
  size_t start = 0;  // Of the text since the last added token.
  for (size_t at = 0; at < text.size();) {
    const std::vector<AddedToken>& rivals = added[static_cast<uint8_t>(text[at])];
    const auto found = std::find_if(rivals.begin(), rivals.end(), [&](const AddedToken& token) {
      return text.substr(at).starts_with(token.text);
    });
    if (found == rivals.end()) {
      ++at;
      continue;
    }
    if (at > start) rest(text.substr(start, at - start));
    take({&found->id, 1});
    start = at += found->text.size();
  }
  if (start < text.size()) rest(text.substr(start));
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
  if (vocabulary_.takes_whole_words) {
    if (const auto whole = ids_.find(std::string(word)); whole != ids_.end())
      return {whole->second};
  }
  std::vector<Piece> pieces;
  pieces.reserve(word.size());
  int32_t end = 0;
  for (const unsigned char byte : word) {
    if (byte_tokens_[byte] == kNoToken) continue;
    pieces.push_back({byte_tokens_[byte], end - 1, end + 1});
    ++end;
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
