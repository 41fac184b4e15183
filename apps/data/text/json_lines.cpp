#include "apps/data/text/json_lines.h"

#include <algorithm>
#include <cctype>

#include "apps/cli/refuse.h"
#include "apps/data/text/mapped_tokens.h"
#include "apps/data/text/settings_file.h"

namespace lockstep::apps {
namespace {

using nlohmann::json;

constexpr size_t kMaxJsonLineBytes = 16 << 20;
constexpr int64_t kMaxHeldOutRows = 256;

// A line becomes these two numbers, and then its tokens.
enum LineHeader { kLineTokens, kPromptTokens, kLineHeaderSize };

class LineEncoder {
 public:
  LineEncoder(const Tokenizer& tokenizer, int32_t end_token)
      : encoder_(tokenizer,
                 [this](auto more) { record_.insert(record_.end(), more.begin(), more.end()); }),
        end_token_(end_token) {}

  std::span<const int32_t> encode(std::string_view line) {
    if (line.size() > kMaxJsonLineBytes) refuse("it is over {} MiB", kMaxJsonLineBytes >> 20);
    const json row = json::parse(line);
    if (!row.is_object())
      refuse("it is {}, but each line must be one JSON object", show_setting(row));
    record_.assign(kLineHeaderSize, 0);
    if (!setting(row, "prompt").is_null() && row.contains("completion")) {
      // Apart, as when the model is given the prompt and writes the rest.
      encoder_.begin(field(row, "prompt"));
      record_[kPromptTokens] = count();
      const size_t before = record_.size();
      encoder_.append(field(row, "completion"));
      end_after(before);
    } else if (row.contains("text")) {
      encoder_.begin(field(row, "text"));
      end_after(kLineHeaderSize);
    } else {
      refuse(R"(it needs "text", or "prompt" and "completion"{})",
             row.contains("messages") ? R"(. Apply the model's chat template to "messages" first)"
                                      : "");
    }
    record_[kLineTokens] = count();
    return record_;
  }

 private:
  static const std::string& field(const json& row, const char* key) {
    const json& value = row.at(key);
    if (!value.is_string()) refuse("\"{}\" is {}, not a string", key, show_setting(value));
    return value.get_ref<const std::string&>();
  }
  int32_t count() const { return static_cast<int32_t>(record_.size()) - kLineHeaderSize; }
  // Unless the text that began there has ended itself.
  void end_after(size_t start) {
    if (record_.size() == start || record_.back() != end_token_) record_.push_back(end_token_);
  }

  std::vector<int32_t> record_;
  Tokenizer::Encoder encoder_;
  int32_t end_token_;
};

void encode_lines(std::string_view text, const std::string& source, LineEncoder& encoder,
                  const TokenSink& take) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  for (int64_t number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(text.size(), line.size() + 1));
    if (line.find_first_not_of(" \t\r") == line.npos) continue;
    try {
      take(encoder.encode(line));
    } catch (const json::exception& error) {
      // The library counts lines within this one, and quotes the bytes that it choked on.
      std::string_view complaint = json_complaint(error);
      complaint = complaint.substr(0, complaint.find("; last read"));
      if (const size_t column = complaint.find("column"); column != complaint.npos)
        complaint.remove_prefix(column);
      refuse("{}, line {}: {}. {}", source, number, complaint,
             valid_utf8_length(line) < line.size() ? "It is not UTF-8: give --encoding"
                                                   : "Each line must be one whole JSON object");
    } catch (const InputError& error) {
      refuse("{}, line {}: {}", source, number, error.what());
    }
  }
}

}  // namespace

bool is_json_lines(const std::string& source) {
  std::string extension = std::filesystem::path(source).extension().string();
  for (char& letter : extension)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return extension == ".jsonl" || extension == ".ndjson";
}

TextRows::TextRows(std::string_view text, const std::string& source, const Tokenizer& tokenizer,
                   int32_t end_token, int64_t context)
    : tokens_(mapped_tokens(text, tokenizer, fmt::format("lines that end with {}", end_token),
                            [&](const TokenSink& take) {
                              LineEncoder encoder(tokenizer, end_token);
                              encode_lines(text, source, encoder, take);
                            })),
      context_(context) {
  index_rows(source);
}

void TextRows::index_rows(const std::string& source) {
  const auto* numbers = reinterpret_cast<const int32_t*>(tokens_.bytes().data());
  int64_t lines = 0, cut = 0, emptied = 0, longest = 0;
  for (int64_t at = 0; at < tokens_.shape()[0]; ++lines) {
    const int64_t start = at + kLineHeaderSize, positions = numbers[at + kLineTokens] - 1;
    const int32_t prompt = numbers[at + kPromptTokens];
    at = start + positions + 1;
    vocabulary_ =
        std::max<int64_t>(vocabulary_, *std::max_element(numbers + start, numbers + at) + 1);
    const auto add = [&](int64_t first, int32_t ignored) {
      rows_.push_back(
          {start + first, static_cast<int32_t>(std::min(context_, positions - first)), ignored});
    };
    if (prompt == 0) {
      for (int64_t first = 0; first < positions; first += context_) add(first, 0);
      continue;
    }
    longest = std::max(longest, positions);
    cut += positions > context_;
    if (prompt > context_) {
      ++emptied;
    } else {
      add(0, prompt - 1);
    }
  }
  if (cut > 0) {
    notice_ = fmt::format("{}: {} of {} rows are cut at {} tokens", source, cut, lines, context_);
    if (emptied > 0)
      notice_ += fmt::format(", and {} of those lose their whole answer and are left out", emptied);
    notice_ += fmt::format(". The longest needs --context {}", longest);
  }
  if (rows_.empty()) refuse("{}", cut > 0 ? notice_ : source + " has no rows with any text");
}

std::shared_ptr<TextRows> TextRows::hold_out_tail(int64_t least) {
  const int64_t count = std::clamp(size() / 10, least, kMaxHeldOutRows);
  if (count == 0 || count >= size()) return nullptr;
  auto tail = std::make_shared<TextRows>(*this);
  tail->rows_ = std::vector<Row>(rows_.end() - count, rows_.end());
  rows_.erase(rows_.end() - count, rows_.end());
  return tail;
}

// Attention is causal, so padding at the end changes nothing before it.
NamedTensors TextRows::padded(std::span<const int64_t> indices, int64_t length) const {
  const Shape shape{std::ssize(indices), length};
  const Tensor x = zeros(shape, DType::i64), y = full(shape, kIgnoredLabel, DType::i64);
  for (int64_t i = 0; i < shape[0]; ++i) {
    const Row& row = rows_.at(indices[i]);
    const auto* tokens = reinterpret_cast<const int32_t*>(tokens_.bytes().data()) + row.start;
    std::copy_n(tokens, row.length, x.data<int64_t>() + i * length);
    std::copy(tokens + 1 + row.ignored, tokens + 1 + row.length,
              y.data<int64_t>() + i * length + row.ignored);
  }
  return {{"x", x}, {"y", y}};
}

nn::Sample TextRows::get(int64_t index, Generator& /*random*/) const {
  const NamedTensors one = padded({&index, 1}, context_);
  return {{"x", one["x"][0]}, {"y", one["y"][0]}};
}

std::optional<NamedTensors> TextRows::gather(std::span<const int64_t> indices) const {
  int32_t longest = 1;
  for (const int64_t index : indices) longest = std::max(longest, rows_.at(index).length);
  // Few distinct lengths let the allocator reuse its blocks.
  return padded(indices, std::min(context_, (longest + int64_t{15}) / 16 * 16));
}

uint64_t TextRows::fingerprint() const {
  return nn::TensorDataset({{"tokens", tokens_}}).fingerprint() ^ Dataset::fingerprint();
}

}  // namespace lockstep::apps
