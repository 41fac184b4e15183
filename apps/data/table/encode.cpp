#include "apps/data/table/encode.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <set>
#include <utility>

#include "apps/cli/refuse.h"
#include "apps/data/encoding.h"
#include "apps/data/holdout.h"
#include "apps/data/table/columns.h"
#include "apps/data/table/dataset.h"
#include "apps/data/table/text.h"
#include "apps/data/table/typing.h"

namespace lockstep::apps::table {
namespace {

constexpr size_t kMostCategories = 10'000;
constexpr int64_t kMostInputs = 100'000;
constexpr int64_t kMostGapNotices = 10;

using Rows = std::vector<int64_t>;

// Among classes that are words, NA and its like still mean that there is none, unless the column is
// known to have such a class. "None", sodium and a "-" beside a "+" are likelier classes.
std::function<bool(std::string_view)> missing_words(const Table& table, size_t index,
                                                    const Schema& schema) {
  std::set<std::string> classes;
  for (const std::string& name : schema.target.categories) classes.insert(fold(name));
  bool yes_or_no = true;
  for (int64_t row = 0; row < table.rows(); ++row) {
    const std::string_view cell = table.cell(row, index);
    if (cell == "+") classes.insert("-");
    if (cell == "Na") classes.insert("na");
    if (yes_or_no && table.value(row, index).kind != Value::Kind::missing) {
      const std::string word = fold(cell);
      yes_or_no = word == "true" || word == "false" || word == "yes" || word == "no";
    }
  }
  if (!yes_or_no) classes.insert("none");
  return [classes](std::string_view cell) {
    return read_value(cell).kind == Value::Kind::missing && !classes.contains(fold(cell));
  };
}

Rows rows_with_target(const Table& table, const Schema& schema, Notices& notices) {
  const Column& target = schema.target;
  const size_t index = table.column_named(target.name, "--target");
  bool among_numbers = true;
  for (int64_t row = 0; row < table.rows() && among_numbers && target.is_category(); ++row)
    among_numbers = table.value(row, index).kind != Value::Kind::text;
  std::function<bool(std::string_view)> is_missing_word;
  if (!among_numbers && !schema.verbatim && !table.reading().has_first_rules())
    is_missing_word = missing_words(table, index, schema);

  Rows kept, left_out;
  std::optional<int64_t> first_word, first_doubt;
  for (int64_t row = 0; row < table.rows(); ++row) {
    const std::string_view cell = table.cell(row, index);
    const bool looks_missing = table.value(row, index).kind == Value::Kind::missing;
    const bool is_word = looks_missing && !cell.empty() && !among_numbers;
    const bool missing = is_word ? is_missing_word && is_missing_word(cell) : looks_missing;
    if (auto& first = missing ? first_word : first_doubt; is_word && !first) first = row;
    (missing ? left_out : kept).push_back(row);
  }
  if (first_word)
    notices.push_back(
        fmt::format("{}: {} means that there is no target (--verbatim makes it a class)",
                    table.place(*first_word, index), shown(table.cell(*first_word, index))));
  if (first_doubt && target.categories.empty())
    notices.push_back(
        fmt::format("{}: {} counts as a class; if it means no target, empty the cells",
                    table.place(*first_doubt, index), shown(table.cell(*first_doubt, index))));
  if (kept.empty()) refuse("{}: the target {} has no values", table.source(), shown(target.name));
  if (!left_out.empty())
    notices.push_back(fmt::format("{}: no target; left out {} like this",
                                  table.place(left_out.front(), index),
                                  counted(std::ssize(left_out), "row")));
  return kept;
}

void learn_statistics(Column& column, const std::vector<double>& values, const Rows& rows) {
  double count = 0, squares = 0;
  for (int64_t row : rows) {  // Welford's method.
    if (std::isnan(values[row])) continue;
    const double change = values[row] - column.mean;
    column.mean += change / ++count;
    squares += change * (values[row] - column.mean);
  }
  column.flags_missing = count < static_cast<double>(rows.size());
  if (squares / count > 0) column.scale = std::sqrt(squares / count);
}

// Turns one table's columns into codes, as TableDataset holds them. Given rows to learn from, it
// first fills in each column's statistics or categories.
class Encoder {
 public:
  Encoder(const Table& table, Schema& schema, bool with_targets, std::string_view decimal,
          Notices& notices)
      : table_(table),
        schema_(schema),
        numbers_(table, decimal, numeric_columns(with_targets), schema.separator, notices),
        notices_(notices) {}

  Tensor features(const Rows* learn_from) {
    const int64_t width = std::ssize(schema_.features);
    const Tensor codes = empty({table_.rows(), width});
    for (int64_t feature = 0; feature < width; ++feature) {
      const std::vector<float> values = encode(schema_.features[feature], learn_from);
      float* target = codes.data<float>() + feature;
      for (int64_t row = 0; row < table_.rows(); ++row) target[row * width] = values[row];
    }
    if (columns_with_gaps_ > kMostGapNotices)
      notices_.push_back(fmt::format("{}: missing or unseen values in {}", table_.source(),
                                     counted(columns_with_gaps_ - kMostGapNotices, "more column")));
    return codes;
  }

  // Rows other than `rows` get a 0 that is never used.
  Tensor targets(const Rows& rows, const Rows* learn_from) {
    Column& target = schema_.target;
    const std::vector<float> codes = encode(target, learn_from);
    std::vector<float> used(codes.size());
    for (int64_t row : rows) {
      if (std::isnan(codes[row]))
        refuse("{}: {} is not one of the training data's classes",
               table_.place(row, index_of(target)), shown(table_.cell(row, index_of(target))));
      used[row] = codes[row];
    }
    return target.is_category() ? tensor(used).to(DType::i64) : tensor(used, {table_.rows(), 1});
  }

 private:
  size_t index_of(const Column& column) const {
    return table_.column_named(column.name, "the model");
  }
  bool is_target(const Column& column) const { return &column == &schema_.target; }

  std::vector<size_t> numeric_columns(bool with_target) const {
    std::vector<size_t> indices;
    for (const Column& column : schema_.features)
      if (const size_t index = index_of(column); !column.is_category()) indices.push_back(index);
    if (with_target && !schema_.target.is_category()) indices.push_back(index_of(schema_.target));
    return indices;
  }

  std::vector<float> encode(Column& column, const Rows* learn_from) {
    const size_t index = index_of(column);
    if (column.is_category() && learn_from) learn_categories(column, index, *learn_from);
    std::vector<float> codes =
        column.is_category() ? positions(column, index) : standardised(column, index, learn_from);
    // Held-out rows with a rare category are expected, and targets have their own rules.
    if (!is_target(column) && !(column.is_category() && learn_from)) tell_of_gaps(column, codes);
    return codes;
  }

  std::vector<float> standardised(Column& column, size_t index, const Rows* learn_from) {
    const std::string_view advice = !learn_from ? ""
                                    : is_target(column)
                                        ? ", or pass --task classify"
                                        : ", or name the column in --categorical or --ignore";
    const std::vector<double> values = numbers_.read(index, column, advice);
    if (learn_from) learn_statistics(column, values, *learn_from);
    if (is_target(column)) column.flags_missing = false;
    std::vector<float> codes(values.size());
    for (int64_t row = 0; row < table_.rows(); ++row) {
      const double code = (values[row] - column.mean) / column.scale;
      if (std::abs(code) > 1e18)
        refuse("{}: {} is too far from the training rows, whose mean is {:g}",
               table_.place(row, index), shown(table_.cell(row, index)), column.mean);
      codes[row] = static_cast<float>(code);
    }
    return codes;
  }

  // Each category is named by its commonest spelling. Numbers sort by value, before any text.
  void learn_categories(Column& column, size_t index, const Rows& rows) {
    std::unordered_map<std::string_view, int64_t> counts;
    Rows first_rows;
    for (int64_t row : rows) {
      if (counts[table_.cell(row, index)]++ == 0) first_rows.push_back(row);
      if (first_rows.size() > kMostCategories)
        refuse("{}: the column has more than {} different values, which is the limit",
               table_.place(row, index), kMostCategories);
    }
    const auto count_of = [&](int64_t row) { return counts[table_.cell(row, index)]; };
    std::stable_sort(first_rows.begin(), first_rows.end(),
                     [&](int64_t a, int64_t b) { return count_of(a) > count_of(b); });

    std::map<std::pair<double, std::string>, std::string_view> sorted;
    bool told = false;
    for (int64_t row : first_rows) {
      const std::string_view cell = table_.cell(row, index);
      const std::string key = category_key(cell, schema_.verbatim);
      const double order = read_value(key, false).readings[0].value_or(INFINITY);
      const auto [known, is_new] = sorted.try_emplace({order, key}, cell);
      if (!is_new && !std::exchange(told, true))
        notices_.push_back(fmt::format("{}: {} counts as {} (--verbatim keeps spellings apart)",
                                       table_.place(row, index), shown(cell),
                                       shown(known->second)));
    }
    for (const auto& [key, spelling] : sorted) column.categories.emplace_back(spelling);
  }

  std::vector<float> positions(const Column& column, size_t index) const {
    std::unordered_map<std::string, float> by_key;
    std::unordered_map<std::string_view, float> by_spelling;  // Spares most cells the folding.
    for (size_t i = 0; i < column.categories.size(); ++i)
      by_spelling[column.categories[i]] =
          by_key[category_key(column.categories[i], schema_.verbatim)] = static_cast<float>(i);

    std::vector<float> codes(table_.rows(), NAN);
    for (int64_t row = 0; row < table_.rows(); ++row) {
      const std::string_view cell = table_.cell(row, index);
      if (const auto same = by_spelling.find(cell); same != by_spelling.end()) {
        codes[row] = same->second;
      } else if (const auto alike = by_key.find(category_key(cell, schema_.verbatim));
                 alike != by_key.end()) {
        codes[row] = alike->second;
      }
    }
    return codes;
  }

  void tell_of_gaps(const Column& column, const std::vector<float>& codes) {
    const auto is_gap = [](float code) { return std::isnan(code); };
    const int64_t row = std::find_if(codes.begin(), codes.end(), is_gap) - codes.begin();
    if (row == table_.rows() || ++columns_with_gaps_ > kMostGapNotices) return;
    const size_t index = index_of(column);
    notices_.push_back(fmt::format(
        "{}: {} ({} like this)", table_.place(row, index),
        column.is_category() ? shown(table_.cell(row, index)) +
                                   " was not seen in training, and counts as no category"
                             : "no value, so the training mean stands in",
        counted(std::count_if(codes.begin(), codes.end(), is_gap), "cell")));
  }

  const Table& table_;
  Schema& schema_;
  NumberReader numbers_;
  Notices& notices_;
  int64_t columns_with_gaps_ = 0;
};

// `numbers "a", "b"`, or nothing.
std::string list_of_type(const Schema& schema, Column::Type type, std::string_view label) {
  constexpr int64_t kMostListed = 12;
  std::string list;
  int64_t count = 0;
  for (const Column& column : schema.features) {
    if (column.type != type || ++count > kMostListed) continue;
    list += (count == 1 ? fmt::format("\n  {}: ", label) : ", ") + shown(column.name);
    if (column.is_category()) list += fmt::format(" ({})", column.width());
  }
  return count > kMostListed ? fmt::format("{} and {} more", list, count - kMostListed) : list;
}

std::string summarise(const Table& table, const Schema& schema, size_t train, size_t held) {
  const Column& target = schema.target;
  return fmt::format(
      "{}: {} to train on, {} held out\n  target: {}, {}{}{}{}", table.source(),
      counted(train, "row"), held, shown(target.name),
      target.is_category() ? fmt::format("{} classes", target.width()) : "a number (regression)",
      list_of_type(schema, Column::Type::number, "numbers"),
      list_of_type(schema, Column::Type::date, "dates"),
      list_of_type(schema, Column::Type::category, "categories"));
}

}  // namespace

TrainingData learn_table(const Table& table, std::string_view target, const Options& options,
                         uint64_t seed, Notices& notices) {
  Schema schema = type_columns(table, target, options, notices);
  const Rows labelled = rows_with_target(table, schema, notices);
  Rows train = labelled;
  const Rows held = hold_out(train, options.holdout.value_or(kUsualHoldout), seed);

  Encoder encoder(table, schema, true, options.decimal, notices);
  const Tensor codes = encoder.features(&train);
  // A class that only held-out rows have still needs an output.
  const Tensor targets =
      encoder.targets(labelled, schema.target.is_category() ? &labelled : &train);
  if (schema.target.is_category() && schema.target.width() < 2)
    refuse("{}: the target {} is {} in every row, so there is nothing to learn", table.source(),
           shown(schema.target.name), shown(schema.target.categories.front()));
  if (schema.inputs() > kMostInputs)
    refuse(
        "{}: the columns and their categories make {} inputs, and the limit is {}; leave some "
        "out with --ignore",
        table.source(), schema.inputs(), kMostInputs);

  notices.push_back(summarise(table, schema, train.size(), held.size()));
  const auto all = std::make_shared<TableDataset>(schema, codes, targets);
  return {schema, nn::subset(all, train), held.empty() ? nullptr : nn::subset(all, held)};
}

TrainingData follow_schema(const Table& table, const Schema& schema, const Options& options,
                           uint64_t seed, Notices& notices) {
  TrainingData data{schema, encode_table(table, schema, true, options.decimal, notices)};
  data.test = hold_out(data.train, options.holdout.value_or(kUsualHoldout), seed);
  notices.push_back(
      summarise(table, schema, data.train->size(), data.test ? data.test->size() : 0));
  return data;
}

Table open_like_training(const std::filesystem::path& path, const Schema& schema, bool with_targets,
                         const std::string& encoding, Notices& notices) {
  const Bytes file = map_file(path);
  Reading reading = schema.reading;
  reading.keeps_totals = !with_targets;
  if (!encoding.empty()) {
    reading.encoding = encoding;
  } else if (!reading.encoding.empty() && marked_encoding(file.view()).empty()) {
    notices.push_back(fmt::format("{} is read as {}, as in training; --encoding names another",
                                  path.string(), shown(reading.encoding)));
  }
  return {file, path.string(), schema.feature_names(), notices, reading};
}

std::shared_ptr<const nn::Dataset> encode_table(const Table& table, const Schema& schema,
                                                bool with_targets, std::string_view decimal,
                                                Notices& notices) {
  Schema known = schema;
  Encoder encoder(table, known, with_targets, decimal, notices);
  const Tensor codes = encoder.features(nullptr);
  if (!with_targets) return std::make_shared<TableDataset>(known, codes, Tensor());
  const Rows labelled = rows_with_target(table, known, notices);
  return nn::subset(
      std::make_shared<TableDataset>(known, codes, encoder.targets(labelled, nullptr)), labelled);
}

}  // namespace lockstep::apps::table
