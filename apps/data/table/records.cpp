#include "apps/data/table/records.h"

#include <algorithm>

#include "apps/cli/refuse.h"
#include "apps/data/table/text.h"

namespace lockstep::apps::table {

bool RecordReader::next() {
  for (empty_records_ = blank_lines_ = 0; !rest_.empty(); ++empty_records_) {
    read_record();
    for (const std::string& field : fields_)
      if (!field.empty()) return true;
    blank_lines_ = fields_.size() == 1 && !first_is_quoted_ ? blank_lines_ + 1 : 0;
  }
  return false;
}

void RecordReader::read_record() {
  fields_.clear();
  line_ = next_line_;
  has_plain_field_ = false;
  while (true) {
    std::string& field = fields_.emplace_back();
    if (fields_.size() > kMostFields)
      refuse_field(fmt::format("the limit is {} columns", kMostFields));
    const bool quoted = read_quoted(field);
    if (!quoted) read_plain(field);
    if (fields_.size() == 1) first_is_quoted_ = quoted;
    has_plain_field_ |= !quoted && !field.empty();
    if (!rest_.starts_with(separator_)) break;
    rest_.remove_prefix(1);
  }
  spans_lines_ = next_line_++ != line_;
  rest_.remove_prefix(rest_.starts_with("\r\r\n"));  // Python's csv module, on Windows.
  rest_.remove_prefix(rest_.starts_with("\r\n") ? 2 : !rest_.empty());
}

// False, having read nothing, unless the whole field is in quotes: "Big" Joe is plain text.
bool RecordReader::read_quoted(std::string& field) {
  size_t at = after_spaces(0);
  if (at == rest_.size() || rest_[at] != '"') return false;
  int64_t line_ends = 0;
  for (++at;; ++at) {
    if (at == rest_.size()) refuse_field("the quote that opens this cell is never closed");
    if (field.size() > kLongestField)
      refuse_field("the cell is beyond the limit of 64 KiB; is its closing quote missing?");
    char byte = rest_[at];
    if (byte == '"' && (++at == rest_.size() || rest_[at] != '"')) break;
    if (byte == '\r') {
      at += rest_.substr(at).starts_with("\r\n");
      byte = '\n';
    }
    line_ends += byte == '\n';
    field += byte;
  }
  at = after_spaces(at);
  if (at < rest_.size() && !ends_field(rest_[at])) {
    if (line_ends == 0) return false;
    refuse_field(fmt::format("the quote that opens this cell is not closed before line {}",
                             next_line_ + line_ends));
  }
  rest_.remove_prefix(at);
  next_line_ += line_ends;
  field = std::string(trim(field));
  return true;
}

void RecordReader::read_plain(std::string& field) {
  size_t end = 0;
  while (end < rest_.size() && !ends_field(rest_[end]))
    if (++end > kLongestField) refuse_field("the cell is beyond the limit of 64 KiB");
  field = trim(rest_.substr(0, end));
  rest_.remove_prefix(end);
}

size_t RecordReader::after_spaces(size_t at) const {
  while (at < rest_.size() && !ends_field(rest_[at]) && (rest_[at] == ' ' || rest_[at] == '\t'))
    ++at;
  return at;
}

void RecordReader::refuse_field(std::string_view problem) const {
  refuse("{}, line {}, column {}: {}", source_, next_line_, fields_.size(), problem);
}

}  // namespace lockstep::apps::table
