#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep::apps::table {

// What one cell could mean. "1,234" and "01/02/2024" each have two readings, and only the other
// cells can say which is meant.
struct Value {
  enum class Kind : uint8_t { missing, number, date, text };
  // For numbers, with a decimal point or comma. For dates, with the month or the day first.
  enum Convention : uint8_t { kPointOrMonthFirst, kCommaOrDayFirst };

  Kind kind = Kind::text;
  std::array<std::optional<double>, 2> readings;  // By convention. Dates are days since 1970.
  std::string unit;                               // Written beside a number: "$", "%", "kg".
  // For a date such as 24/01/31: that its year has two digits, and the days if the year is first.
  bool has_short_year = false;
  std::optional<double> year_first;

  bool is_ambiguous() const { return readings[0] && readings[1] && readings[0] != readings[1]; }
  // The convention that this cell proves, if it has one reading only.
  std::optional<Convention> proof() const {
    if (readings[0].has_value() == readings[1].has_value()) return std::nullopt;
    return readings[0] ? kPointOrMonthFirst : kCommaOrDayFirst;
  }
};

// `accounting` admits a spreadsheet's $(5.00) and $-, which are -5 and 0.
Value read_value(std::string_view cell, bool accounting = true);

}  // namespace lockstep::apps::table
