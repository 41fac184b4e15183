#pragma once

#include "apps/data/table/schema.h"
#include "apps/data/table/table.h"
#include "apps/data/table/values.h"

namespace lockstep::apps::table {

// Reads a table's columns of numbers or dates. Where a cell has two readings, its own column
// decides, then the other columns, and then the training table, if it had the same separator.
class NumberReader {
 public:
  // `decimal` is auto, point or comma. `others` are the columns that count as evidence.
  NumberReader(const Table& table, std::string_view decimal, std::vector<size_t> others,
               char training_separator, Notices& notices);

  // A value for each row, with NaN for a missing cell. Throws for any cell that is neither, and
  // adds `advice` to that message. Sets the column's convention to the one that was used.
  std::vector<double> read(size_t index, Column& column, std::string_view advice);

 private:
  using Convention = Value::Convention;
  using Proofs = std::array<std::optional<int64_t>, 2>;  // The first row to prove each convention.

  Proofs proofs_in(size_t index, Value::Kind kind) const;
  std::optional<Convention> convention_of_file(Value::Kind kind);
  std::optional<Convention> convention_of(size_t index, Value::Kind kind);
  bool has_decimal_point(std::string_view cell, const Value& value) const;
  // The last resort: throws if there is none.
  Convention convention_of_training(int64_t row, size_t index, const Column& column);
  void check_short_years(size_t index, const std::vector<double>& days);
  [[noreturn]] void refuse_ambiguous(int64_t row, size_t index) const;

  const Table& table_;
  std::optional<Convention> given_decimal_;
  std::vector<size_t> others_;
  bool like_training_table_;
  Notices& notices_;
  std::unordered_map<Value::Kind, std::optional<Convention>> file_conventions_;
};

// Whether the commas of the column may part a survey's choices, as in 2 and "1,3". They then say
// nothing of the file's decimal mark.
bool holds_lists(const Table& table, size_t column);

// Equal for cells that are the same category: see `fold`. "1" and "1.0" are one, as are "flat" and
// "flat."; a single letter keeps its case.
std::string category_key(std::string_view cell, bool verbatim);

}  // namespace lockstep::apps::table
