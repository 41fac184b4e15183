#include "apps/data/table/columns.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <set>

#include "apps/cli/refuse.h"
#include "apps/data/table/text.h"

namespace lockstep::apps::table {

NumberReader::NumberReader(const Table& table, std::string_view decimal, std::vector<size_t> others,
                           char training_separator, Notices& notices)
    : table_(table),
      others_(std::move(others)),
      like_training_table_(table.separator() == training_separator || table.columns() == 1),
      notices_(notices) {
  if (decimal == "point") given_decimal_ = Value::kPointOrMonthFirst;
  if (decimal == "comma") given_decimal_ = Value::kCommaOrDayFirst;
}

std::vector<double> NumberReader::read(size_t index, Column& column, std::string_view advice) {
  const auto kind = column.type == Column::Type::date ? Value::Kind::date : Value::Kind::number;
  std::optional<Convention> convention = convention_of(index, kind);
  std::vector<double> values(table_.rows(), NAN);
  for (int64_t row = 0; row < table_.rows(); ++row) {
    const std::string_view cell = table_.cell(row, index);
    const Value value = table_.value(row, index);
    if (value.kind == Value::Kind::missing) continue;
    if (value.kind != kind || value.unit != column.unit)
      refuse("{}: expected a {}{} but found {}. Correct the cell or empty it{}.",
             table_.place(row, index), to_string(column.type),
             column.unit.empty() ? "" : " with the unit " + shown(column.unit), shown(cell),
             advice);

    if (!convention && value.is_ambiguous()) {
      convention = convention_of_file(kind);
      if (convention == Value::kCommaOrDayFirst && has_decimal_point(cell, value))
        notices_.push_back(fmt::format(
            "{}: {} is read as {}, since other columns have decimal commas. If it is {}, pass "
            "--decimal point, and name those columns in --categorical",
            table_.place(row, index), shown(cell), *value.readings[1], *value.readings[0]));
    }
    if (!convention && value.is_ambiguous() &&
        (column.convention == Value::kCommaOrDayFirst || !has_decimal_point(cell, value)))
      convention = convention_of_training(row, index, column);
    const std::optional<double> reading = value.readings[convention.value_or(Convention{})];
    if (!reading)
      refuse("{}: {} does not fit --decimal {}", table_.place(row, index), shown(cell),
             convention == Value::kCommaOrDayFirst ? "comma" : "point");
    values[row] = *reading;
  }
  if (kind == Value::Kind::date && (!like_training_table_ || !column.convention))
    check_short_years(index, values);
  column.convention = convention;
  return values;
}

NumberReader::Proofs NumberReader::proofs_in(size_t index, Value::Kind kind) const {
  Proofs proofs;
  for (int64_t row = 0; row < table_.rows(); ++row) {
    const Value value = table_.value(row, index);
    const std::optional<Convention> proof = value.proof();
    if (value.kind == kind && proof && !proofs[*proof]) proofs[*proof] = row;
  }
  return proofs;
}

std::optional<Value::Convention> NumberReader::convention_of_file(Value::Kind kind) {
  const auto [known, is_new] = file_conventions_.try_emplace(kind);
  if (!is_new) return known->second;
  bool proven[2] = {};
  for (size_t index : others_) {
    if (holds_lists(table_, index)) continue;
    const Proofs proofs = proofs_in(index, kind);
    for (int convention : {0, 1}) proven[convention] |= proofs[convention].has_value();
  }
  if (proven[0] != proven[1]) known->second = static_cast<Convention>(proven[1]);
  return known->second;
}

std::optional<Value::Convention> NumberReader::convention_of(size_t index, Value::Kind kind) {
  const bool numbers = kind == Value::Kind::number;
  if (numbers && given_decimal_) return given_decimal_;
  const auto [first, second] = proofs_in(index, kind);
  if (first && second) {
    const auto [earlier, later] = std::minmax(*first, *second);
    refuse("{}: {} and {} on line {} disagree on {}; write them alike", table_.place(later, index),
           shown(table_.cell(later, index)), shown(table_.cell(earlier, index)),
           table_.line(earlier),
           numbers ? "the decimal mark" : "whether the day or the month comes first");
  }
  if (first || second) return static_cast<Convention>(second.has_value());
  return std::nullopt;
}

// Where commas part the columns, 1.234 is as good as proof. So is $292,000 anywhere.
bool NumberReader::has_decimal_point(std::string_view cell, const Value& value) const {
  if (value.kind != Value::Kind::number) return false;
  if (cell.find(',') == std::string_view::npos)
    return table_.separator() == ',' || table_.columns() == 1;
  constexpr std::string_view kCurrencies[] = {"$", "US$", "£", "¥", "₹", "₩"};
  return std::count(std::begin(kCurrencies), std::end(kCurrencies), value.unit) > 0;
}

Value::Convention NumberReader::convention_of_training(int64_t row, size_t index,
                                                       const Column& column) {
  if (!like_training_table_ || !column.convention) refuse_ambiguous(row, index);
  constexpr const char* kWays[2][2] = {{"a decimal point", "a decimal comma"},
                                       {"the month first", "the day first"}};
  const bool is_date = column.type == Column::Type::date;
  notices_.push_back(fmt::format("{}: {} is read with {}, as in the training table",
                                 table_.place(row, index), shown(table_.cell(row, index)),
                                 kWays[is_date][*column.convention]));
  return *column.convention;
}

// 24/01/01 to 24/01/31 is likelier one month than the 24th of January in 31 years.
void NumberReader::check_short_years(size_t index, const std::vector<double>& days) {
  if (table_.reading().has_first_rules()) return;
  std::optional<int64_t> latest;
  std::vector<double> as_read, year_first;
  for (int64_t row = 0; row < table_.rows(); ++row) {
    if (std::isnan(days[row])) continue;
    const Value value = table_.value(row, index);
    as_read.push_back(days[row]);
    if (value.year_first) year_first.push_back(*value.year_first);
    if (value.has_short_year && (!latest || days[row] > days[*latest])) latest = row;
  }
  if (!latest) return;
  const auto span = [](const std::vector<double>& values) {
    const auto [low, high] = std::minmax_element(values.begin(), values.end());
    return *high - *low;
  };
  const std::string place = table_.place(*latest, index), cell = shown(table_.cell(*latest, index));
  if (year_first.size() == as_read.size() && span(year_first) < span(as_read))
    refuse("{}: {} is ambiguous: the year could come first or last. Write dates as 2024-01-31.",
           place, cell);
  const std::chrono::year_month_day date{
      std::chrono::sys_days(std::chrono::days(static_cast<int>(std::floor(days[*latest]))))};
  notices_.push_back(fmt::format(
      "{}: {} is read as {}-{:02}-{:02}; a two-digit year comes last, and is 1969 to 2068", place,
      cell, static_cast<int>(date.year()), static_cast<unsigned>(date.month()),
      static_cast<unsigned>(date.day())));
}

void NumberReader::refuse_ambiguous(int64_t row, size_t index) const {
  const Value value = table_.value(row, index);
  const std::string place = table_.place(row, index), cell = shown(table_.cell(row, index));
  if (value.kind == Value::Kind::date)
    refuse("{}: {} is ambiguous: the day or the month could come first. Write dates as 2024-01-31.",
           place, cell);
  refuse("{}: {} is ambiguous. Pass --decimal point if it is {}, or --decimal comma if it is {}.",
         place, cell, *value.readings[0], *value.readings[1]);
}

bool holds_lists(const Table& table, size_t column) {
  if (table.reading().has_first_rules()) return false;
  constexpr int kMostChoices = 20;
  std::set<int> alone, listed;
  bool only_halves = true;
  for (int64_t row = 0; row < table.rows(); ++row) {
    const std::string_view cell = table.cell(row, column);
    if (table.value(row, column).kind == Value::Kind::missing) continue;
    std::set<int> choices;
    for (size_t start = 0; start <= cell.size();) {
      const std::string_view part = cell.substr(start, cell.find(',', start) - start);
      const bool is_choice = !part.empty() && part.size() <= 2 && part[0] != '0' &&
                             part.find_first_not_of("0123456789") == std::string_view::npos;
      if (!is_choice || !choices.insert(std::stoi(std::string(part))).second) return false;
      start += part.size() + 1;
    }
    only_halves &= choices.size() == 1 || (choices.size() == 2 && cell.ends_with(",5"));
    (choices.size() == 1 ? alone : listed).merge(choices);
  }
  const auto stands_alone = [&](int choice) { return alone.contains(choice); };
  return !only_halves && std::any_of(listed.begin(), listed.end(), stands_alone) &&
         std::all_of(listed.begin(), listed.end(),
                     [&](int choice) { return choice <= kMostChoices || stands_alone(choice); });
}

std::string category_key(std::string_view cell, bool verbatim) {
  if (verbatim || cell.size() == 1) return std::string(cell);
  const Value value = read_value(cell);
  // Longer codes would lose their last digits in a double.
  if (value.kind == Value::Kind::number && value.unit.empty() && !value.is_ambiguous() &&
      cell.size() <= 15)
    return fmt::format("{}", value.readings[0] ? *value.readings[0] : *value.readings[1]);
  std::string key = fold(cell);
  if (key.size() > 2 && key.back() == '.') key.pop_back();
  return key;
}

}  // namespace lockstep::apps::table
