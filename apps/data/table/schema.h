#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "apps/data/reading.h"
#include "apps/data/table/values.h"

namespace lockstep::apps::table {

// What training learned about one column, and so how its cells become numbers.
struct Column {
  enum class Type : uint8_t { number, date, category };

  std::string name;
  Type type = Type::number;

  // A number or a date is one input, (value - mean) / scale, which is 0 for a missing cell.
  double mean = 0, scale = 1;
  std::string unit;
  bool flags_missing = false;                   // A second input is 1 for a missing cell.
  std::optional<Value::Convention> convention;  // How its cells were written, if that was settled.

  // A category is one input for each of these, of which at most one is 1.
  std::vector<std::string> categories;  // As the user wrote them.

  bool is_category() const { return type == Type::category; }
  int64_t width() const { return is_category() ? std::ssize(categories) : 1 + flags_missing; }
};

const char* to_string(Column::Type type);

struct Schema {
  static constexpr std::string_view kFileName = "schema.json";

  std::vector<Column> features;
  Column target;
  bool verbatim = false;
  char separator = ',';  // Of the training table.
  Reading reading;       // Its rules are the file's version.

  int64_t inputs() const;
  std::vector<std::string> feature_names() const;

  std::string to_json() const;
  // Errors name `source`.
  static Schema from_json(std::string_view text, const std::string& source);
};

}  // namespace lockstep::apps::table
