#include "apps/data/table/typing.h"

#include <cctype>
#include <cmath>
#include <map>
#include <set>
#include <unordered_set>

#include "apps/cli/refuse.h"
#include "apps/data/table/columns.h"
#include "apps/data/table/text.h"
#include "apps/data/table/values.h"

namespace lockstep::apps::table {
namespace {

constexpr int64_t kFewValues = 20;
constexpr int64_t kMostGuessedCategories = 1000;

// A tally of what a column's cells look like.
struct Census {
  int64_t filled = 0;    // Cells that are not missing.
  int64_t distinct = 0;  // Of those, counted only to just beyond kMostGuessedCategories.
  int64_t dates = 0, with_units = 0;
  std::map<std::string, int64_t> numbers_by_unit;
  bool whole = true;        // No number has a fraction.
  std::string_view padded;  // The first cell such as 007, which is likelier a code than an amount.
  bool counts_up = true;    // Each cell is one more than the last.
  bool rises = true;        // Each cell is more than the last.

  Census(const Table& table, size_t column) {
    std::unordered_set<std::string_view> seen;
    std::optional<double> previous;
    for (int64_t row = 0; row < table.rows(); ++row) {
      const std::string_view cell = table.cell(row, column);
      const Value value = table.value(row, column);
      counts_up &= value.readings[0] && (!previous || *value.readings[0] == *previous + 1);
      rises &= value.readings[0] && (!previous || *value.readings[0] > *previous);
      previous = value.readings[0];
      if (value.kind == Value::Kind::missing) continue;
      ++filled;
      if (distinct <= kMostGuessedCategories) distinct += seen.insert(cell).second;
      dates += value.kind == Value::Kind::date;
      if (value.kind != Value::Kind::number) continue;
      ++numbers_by_unit[value.unit];
      if (padded.empty() && cell.size() > 1 && cell[0] == '0' &&
          cell.find_first_not_of("0123456789") == std::string_view::npos)
        padded = cell;
      with_units += !value.unit.empty();
      for (const std::optional<double>& reading : value.readings)
        whole &= !reading || *reading == std::floor(*reading);
    }
  }

  // If half of the cells are numbers or dates, the column is, and the other cells are errors.
  // With few values, "1st" and "2nd" or "3A" and "4B" are categories, not numbers in mixed units.
  Column guess(const std::string& name) const {
    Column column{name, Column::Type::number};
    int64_t most = 0;
    for (const auto& [unit, count] : numbers_by_unit) {
      if (count <= most) continue;
      column.unit = unit;
      most = count;
    }
    if (column.unit.empty() ? 2 * most >= filled
                            : most == filled || (2 * with_units >= filled &&
                                                 distinct > kFewValues && 4 * most >= filled))
      return column;
    return {name, 2 * dates >= filled ? Column::Type::date : Column::Type::category};
  }

  bool is_free_text() const {
    return distinct > kMostGuessedCategories || (distinct > kFewValues && 2 * distinct > filled);
  }
};

std::set<size_t> columns_named(const Table& table, const std::vector<std::string>& names,
                               std::string_view flag) {
  std::set<size_t> columns;
  for (const std::string& name : names) columns.insert(table.column_named(name, flag));
  return columns;
}

// What pandas and readr call a column that had no name, and pandas an index that it has reset.
bool is_row_index(const std::string& name, const Census& census) {
  for (const std::string_view start : {"Unnamed: ", "..."})
    if (name.starts_with(start) && name.size() > start.size() &&
        name.find_first_not_of("0123456789.", start.size()) == std::string::npos)
      return true;
  const bool all_differ =
      census.distinct == census.filled || census.distinct > kMostGuessedCategories;
  return (name == "index" || name == "level_0") && all_differ && census.whole &&
         census.guess(name).type == Column::Type::number;
}

// Whether the file's decimal mark is, or may be, the point.
bool has_points(const Table& table, std::string_view decimal) {
  if (decimal != "auto") return decimal == "point";
  for (int64_t row = 0; row < table.rows(); ++row)
    for (size_t column = 0; column < table.columns(); ++column)
      if (table.cell(row, column).find('.') != std::string_view::npos) {
        const Value value = table.value(row, column);
        if (value.kind == Value::Kind::number && value.readings[0]) return true;
      }
  return false;
}

// Nothing if the column is no use as an input.
std::optional<Column> type_feature(const Table& table, size_t index, bool commas_may_list,
                                   Notices& notices) {
  const Census census(table, index);
  const std::string& name = table.name(index);
  const auto tell = [&](std::string_view what) {
    notices.push_back(fmt::format("{}: column {} {}", table.source(),
                                  name.empty() ? std::to_string(index + 1) : shown(name), what));
    return std::nullopt;
  };
  if (name.empty()) return census.filled == 0 ? std::nullopt : tell("has no name; left out");
  if (census.filled == 0) return tell("has no values; left out");
  if (!table.reading().has_first_rules() && is_row_index(name, census))
    return tell("is a row index; left out (rename it if it is an input)");
  const bool lists = commas_may_list && holds_lists(table, index);
  const Column column = lists ? Column{name, Column::Type::category} : census.guess(name);
  if (column.is_category() && census.is_free_text())
    return tell(
        "has too many different values to be a category; left out (--categorical keeps it)");
  if (lists)
    tell("lists choices, each list a category (--decimal comma reads them as numbers)");
  else if (column.is_category() && !census.numbers_by_unit.empty())
    tell("has numbers, but also much text or several units, so its values count as categories");
  const bool numbers_rows = census.counts_up || (index == 0 && census.rises && census.whole);
  if (column.type == Column::Type::number && numbers_rows && census.filled > kFewValues)
    tell("counts up like a row number; if it is one, leave it out with --ignore");
  else if (column.type == Column::Type::number && !census.padded.empty())
    tell(
        fmt::format("is read as numbers, but {} looks like a code; if it is one, name the column "
                    "in --categorical or --ignore",
                    shown(census.padded)));
  return column;
}

Column type_target(const Table& table, size_t index, std::string_view task, Notices& notices) {
  const Census census(table, index);
  const std::string& name = table.name(index);
  if (census.filled == 0) refuse("{}: the target {} has no values", table.source(), shown(name));
  if (task == "classify") return {name, Column::Type::category};
  const Column column = census.guess(name);
  if (column.type == Column::Type::date)
    refuse("{}: the target {} holds dates; give a number of days instead", table.source(),
           shown(name));
  if (task == "regress") return {name, Column::Type::number, 0, 1, column.unit};
  if (column.is_category() && census.is_free_text())
    refuse("{}: the target {} is text with few repeats; pass --task classify if those are classes",
           table.source(), shown(name));
  const bool all_alike =
      census.numbers_by_unit == std::map<std::string, int64_t>{{column.unit, census.filled}};
  if (!column.unit.empty() && table.reading().has_first_rules()) return column;
  if (!all_alike || census.distinct > kMostGuessedCategories || 2 * census.distinct > census.filled)
    return column;

  // Numbers that repeat could be either, so the user hears of the choice.
  const bool few = census.distinct <= kFewValues;
  // 3G and 4G may be labels, unlike $3 and 4%.
  const bool may_label = column.unit.empty() || std::isalpha(static_cast<uint8_t>(column.unit[0]));
  const bool classes = may_label && census.whole && (few || !census.padded.empty());
  if (few || census.whole)
    notices.push_back(fmt::format("{}: the target {} has {}, taken as {}", table.source(),
                                  shown(name), counted(census.distinct, "different number"),
                                  classes ? "classes (--task regress predicts an amount)"
                                          : "amounts (--task classify makes them classes)"));
  return classes ? Column{name, Column::Type::category} : column;
}

}  // namespace

Schema type_columns(const Table& table, std::string_view target, const Options& options,
                    Notices& notices) {
  if (target.empty())
    refuse("{} is a table, so --target must name the column to predict: {}", table.source(),
           table.list_columns());
  const size_t target_index = table.column_named(target, "--target");
  const std::set<size_t> ignored = columns_named(table, options.ignore, "--ignore");
  const std::set<size_t> categorical = columns_named(table, options.categorical, "--categorical");
  if (ignored.contains(target_index)) refuse("--ignore names the target, {}", shown(target));
  const bool commas_may_list = has_points(table, options.decimal);
  const bool forced_classes =
      options.task == "auto" &&
      (categorical.contains(target_index) || (commas_may_list && holds_lists(table, target_index)));

  Schema schema{
      {},
      type_target(table, target_index, forced_classes ? "classify" : options.task, notices),
      options.verbatim,
      table.separator(),
      table.reading()};
  std::map<std::string, Column> by_name;
  for (size_t index = 0; index < table.columns(); ++index) {
    if (index == target_index || ignored.contains(index)) continue;
    const std::optional<Column> column = categorical.contains(index)
                                             ? Column{table.name(index), Column::Type::category}
                                             : type_feature(table, index, commas_may_list, notices);
    if (!column) continue;
    table.column_named(column->name, "training");  // Refuses a name that is there twice.
    by_name.emplace(fold(column->name), *column);
  }
  for (auto& [key, column] : by_name) schema.features.push_back(std::move(column));
  if (schema.features.empty())
    refuse("{} has no column of numbers, dates or categories from which to predict {}",
           table.source(), shown(target));
  return schema;
}

}  // namespace lockstep::apps::table
