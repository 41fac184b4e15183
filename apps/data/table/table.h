#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "apps/data/reading.h"
#include "apps/data/table/notices.h"
#include "apps/data/table/records.h"
#include "apps/data/table/values.h"
#include "lockstep/tensor/file.h"

namespace lockstep::apps::table {

// The cells of a CSV or TSV file, as trimmed UTF-8 text. It works out the separator
// and where the header is, and refuses rows that do not fit the header.
class Table {
 public:
  static constexpr size_t kLargestFile = size_t{1} << 30;

  // `expected` are names that the header should have, which tell it from the lines above it.
  // If it has none of them, no rows are read. Errors and notices name `source`.
  Table(const Bytes& file, std::string source, const std::vector<std::string>& expected,
        Notices& notices, Reading reading = {});

  const std::string& source() const { return source_; }
  const Reading& reading() const { return reading_; }
  char separator() const { return separator_; }
  int64_t rows() const { return std::ssize(lines_); }
  size_t columns() const { return names_.size(); }
  // Empty for a column that the header does not name.
  const std::string& name(size_t column) const { return names_[column]; }
  std::string_view cell(int64_t row, size_t column) const {
    const size_t index = row * columns() + column;
    return {cells_.data() + bounds_[index], bounds_[index + 1] - bounds_[index]};
  }
  Value value(int64_t row, size_t column) const {
    return read_value(cell(row, column), !reading_.has_first_rules());
  }
  int64_t line(int64_t row) const { return lines_[row]; }

  // Ignores letter case and spacing. Throws, listing the columns, unless there is exactly one.
  // `purpose` says who wants it: "--target", "the model".
  size_t column_named(std::string_view name, std::string_view purpose) const;
  // "a", "b", "c"
  std::string list_columns() const;
  // homes.csv, line 7, column "area"
  std::string place(int64_t row, size_t column) const;

 private:
  void set_header(const std::vector<std::string>& fields);
  void read_rows(RecordReader& reader, Notices& notices);
  void add_row(std::span<const std::string> fields, int64_t line);
  void add_empty_rows(int64_t count);
  void leave_out_totals(Notices& notices);
  void refuse_totals_row() const;

  std::string source_;
  Reading reading_;
  char separator_ = ',';
  int64_t header_line_ = 0;
  bool header_is_words_ = false;  // Unlike 0,1,2, which a row of data may equal.
  std::vector<std::string> names_;
  size_t named_width_ = 0;  // Up to the last name.
  std::unordered_multimap<std::string, size_t> columns_by_key_;
  std::string cells_;
  std::vector<uint32_t> bounds_ = {0};  // Of each cell in `cells_`, row by row.
  std::vector<uint32_t> lines_;
};

}  // namespace lockstep::apps::table
