#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::apps::table {

// Splits UTF-8 text into records and fields, as RFC 4180 does, but with any separator and any kind
// of line end. Fields are trimmed. Records in which every field is empty are passed over.
class RecordReader {
 public:
  static constexpr size_t kMostFields = 16384;
  static constexpr size_t kLongestField = 1 << 16;

  // `source` is the file's name, for errors.
  RecordReader(std::string_view text, char separator, const std::string& source)
      : rest_(text), separator_(separator), source_(source) {}

  // False at the end of the text.
  bool next();
  const std::vector<std::string>& fields() const { return fields_; }
  // The line on which the record starts, from 1, and whether it goes on to another.
  int64_t line() const { return line_; }
  bool spans_lines() const { return spans_lines_; }
  int64_t empty_records_before() const { return empty_records_; }
  // Of those, the last ones that are blank lines, without even quotes or a separator.
  int64_t blank_lines_before() const { return blank_lines_; }
  // Whether the first field is in quotes and some other is not.
  bool starts_with_quoted_name() const { return first_is_quoted_ && has_plain_field_; }

 private:
  void read_record();
  bool read_quoted(std::string& field);
  void read_plain(std::string& field);
  bool ends_field(char byte) const { return byte == separator_ || byte == '\n' || byte == '\r'; }
  size_t after_spaces(size_t at) const;
  [[noreturn]] void refuse_field(std::string_view problem) const;

  std::string_view rest_;
  char separator_;
  const std::string& source_;
  std::vector<std::string> fields_;
  int64_t line_ = 0, next_line_ = 1, empty_records_ = 0, blank_lines_ = 0;
  bool spans_lines_ = false, first_is_quoted_ = false, has_plain_field_ = false;
};

}  // namespace lockstep::apps::table
