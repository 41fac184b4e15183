#pragma once

#include "apps/table/schema.h"
#include "apps/table/table.h"
#include "apps/table/values.h"

namespace lockstep::apps::table {

// Reads a table's columns of numbers or dates. Where a cell has two readings, its own column
// decides, and then the other columns. It never guesses.
class NumberReader {
 public:
  // `decimal` is auto, point or comma. `others` are the columns that count as evidence.
  NumberReader(const Table& table, std::string_view decimal, std::vector<size_t> others);

  // A value for each row, with NaN for a missing cell. Throws for any cell that is neither, and
  // adds `advice` to that message.
  std::vector<double> read(size_t index, const Column& column, std::string_view advice);

 private:
  using Convention = Value::Convention;
  using Proofs = std::array<std::optional<int64_t>, 2>;  // The first row to prove each convention.

  Proofs proofs_in(size_t index, Value::Kind kind) const;
  std::optional<Convention> convention_of_file(Value::Kind kind);
  std::optional<Convention> convention_of(size_t index, Value::Kind kind);
  [[noreturn]] void refuse_ambiguous(int64_t row, size_t index, const Value& value) const;

  const Table& table_;
  std::optional<Convention> given_decimal_;
  std::vector<size_t> others_;
  std::unordered_map<Value::Kind, std::optional<Convention>> file_conventions_;
};

// Equal for cells that are the same category: see `fold`. "1" and "1.0" are one, as are "flat" and
// "flat."; a single letter keeps its case.
std::string category_key(std::string_view cell, bool verbatim);

}  // namespace lockstep::apps::table
