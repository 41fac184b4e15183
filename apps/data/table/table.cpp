#include "apps/data/table/table.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "apps/cli/refuse.h"
#include "apps/data/table/text.h"
#include "apps/data/table/totals.h"

namespace lockstep::apps::table {
namespace {

constexpr int kRecordsSearched = 100;

// numpy.savetxt starts its header with "# ".
std::string_view header_name(const std::vector<std::string>& fields, size_t column) {
  const std::string_view name = fields[column];
  return column == 0 && name.starts_with("# ") ? trim(name.substr(1)) : name;
}

// The likeliest header under one separator, and how well that separator fits the file.
struct Dialect {
  char separator = ',';
  int64_t header_line = 0;
  size_t expected_found = 0;
  size_t words = 0;  // Cells of the header that are not numbers.
  size_t filled = 0, width = 0;
  int rows_that_fit = 0;

  auto as_header() const { return std::tuple(expected_found, words); }
  auto fit() const { return std::tuple(expected_found, width > 1, rows_that_fit); }
};

Dialect as_header(const RecordReader& record, char separator,
                  const std::set<std::string>& expected) {
  Dialect header{separator, record.line()};
  std::set<std::string> found;
  header.width = record.fields().size();
  for (size_t column = 0; column < header.width; ++column) {
    const std::string_view name = header_name(record.fields(), column);
    if (const std::string key = fold(name); expected.contains(key)) found.insert(key);
    header.filled += !name.empty();
    header.words += !name.empty() && read_value(name, false).kind == Value::Kind::text;
  }
  header.expected_found = found.size();
  return header;
}

// The header is the first record with the most expected names and, among those, the most words.
// A title has fewer of both; a row of data has no more.
Dialect try_separator(std::string_view text, char separator, const std::string& source,
                      const std::set<std::string>& expected) {
  Dialect best{separator};
  RecordReader reader(text, separator, source);
  try {
    for (int record = 0; record < kRecordsSearched && reader.next(); ++record) {
      const Dialect candidate = as_header(reader, separator, expected);
      // A row that holds the target's name as a value must not displace a header that fits it.
      const bool settled = best.expected_found >= std::max<size_t>(1, candidate.expected_found) &&
                           best.width == candidate.width && best.filled > 1 &&
                           best.filled + 1 >= best.width;
      if (record == 0 || (!settled && candidate.as_header() > best.as_header())) {
        best = candidate;
      } else {
        best.rows_that_fit += candidate.width == best.width;
      }
    }
  } catch (const InputError&) {
    // Perhaps only under this separator. If it is chosen, reading the file reports the error.
  }
  return best;
}

Dialect find_dialect(std::string_view text, const std::string& source,
                     const std::vector<std::string>& names) {
  std::set<std::string> expected;
  for (const std::string& name : names) expected.insert(fold(name));
  expected.erase("");  // Would match any empty cell.
  // Excel's "sep=;" line.
  if (text.size() > 5 && fold(text.substr(0, 4)) == "sep=" &&
      (text[5] == '\n' || text[5] == '\r') && text[4] != '\n' && text[4] != '\r')
    return try_separator(text, text[4], source, expected);
  // Commas lose ties, since they also turn up inside numbers and names.
  Dialect best = try_separator(text, '\t', source, expected);
  for (char separator : {';', '|', ','}) {
    const Dialect other = try_separator(text, separator, source, expected);
    if (other.fit() > best.fit()) best = other;
  }
  return best;
}

}  // namespace

Table::Table(const Bytes& file, std::string source, const std::vector<std::string>& expected,
             Notices& notices, Reading reading)
    : source_(std::move(source)), reading_(std::move(reading)) {
  if (file.size() > kLargestFile)
    refuse("{} has {} bytes, and the limit for a table is 1 GiB; save it as x.npy and y.npy",
           source_, file.size());
  const Bytes text = table_text(file, source_, reading_.encoding, notices);
  const Dialect dialect = find_dialect(text.view(), source_, expected);
  separator_ = dialect.separator;

  RecordReader reader(text.view(), separator_, source_);
  int64_t above = 0;
  for (;; ++above) {
    if (!reader.next()) refuse("{} is empty", source_);
    if (reader.line() >= dialect.header_line) break;
  }
  header_line_ = reader.line();
  set_header(reader.fields());
  // Without the expected names an error follows, and a guess at the header would only mislead.
  if (above > 0 && dialect.expected_found > 0)
    notices.push_back(fmt::format("{}: the header is on line {}; skipped {} above it", source_,
                                  header_line_, counted(above, "line")));
  if (dialect.expected_found == 0) return;
  if (2 * dialect.words < dialect.filled)
    notices.push_back(
        fmt::format("{}, line {}: taken as the header, though it is mostly numbers; if it is a row "
                    "of data, put "
                    "a line of names above it",
                    source_, header_line_));

  cells_.reserve(text.size());
  header_is_words_ = dialect.words > 1;
  read_rows(reader, notices);
  if (rows() == 0) refuse("{} has no rows below its header on line {}", source_, header_line_);
  if (!reading_.has_first_rules() && !reading_.keeps_totals) leave_out_totals(notices);
  refuse_totals_row();
}

void Table::read_rows(RecordReader& reader, Notices& notices) {
  bool told_of_line_breaks = false, has_row_names = false;
  int64_t empty_rows = 0, first_gap = 0;
  while (reader.next()) {
    const std::span<const std::string> fields = reader.fields();
    if (fields.size() == 1 && fields[0] == "```") continue;  // Pasted Markdown.
    // With one column, an empty row is an empty cell, and a prediction for it keeps rows in line.
    if (columns() == 1) {
      add_empty_rows(reader.empty_records_before());
    } else {
      if (empty_rows == 0) first_gap = reader.line() - reader.empty_records_before();
      empty_rows += reader.empty_records_before();
    }
    // R's write.table puts a name before each row, and nothing above those in the header.
    if (rows() == 0 && fields.size() == columns() + 1 && !fields.back().empty() &&
        reader.starts_with_quoted_name() && read_value(fields[0]).kind == Value::Kind::number) {
      has_row_names = true;
      notices.push_back(fmt::format(
          "{}, line {}: {} has no name in the header, so the rows' first cells are taken for row "
          "names and left out",
          source_, reader.line(), shown(fields[0])));
    }
    add_row(fields.subspan(has_row_names), reader.line());
    if (reader.spans_lines() && !std::exchange(told_of_line_breaks, true))
      notices.push_back(fmt::format("{}, line {}: a cell in quotes runs over several lines",
                                    source_, reader.line()));
  }
  if (columns() == 1) {
    add_empty_rows(reader.empty_records_before() - reader.blank_lines_before());
    if (reader.blank_lines_before() > 0)
      notices.push_back(fmt::format("{}: skipped {} at the end; an empty last row is written \"\"",
                                    source_, counted(reader.blank_lines_before(), "blank line")));
  }
  if (empty_rows > 0)
    notices.push_back(fmt::format("{}, line {}: the row is empty; skipped {} like this", source_,
                                  first_gap, counted(empty_rows, "row")));
}

void Table::set_header(const std::vector<std::string>& fields) {
  for (size_t column = 0; column < fields.size(); ++column) {
    names_.emplace_back(header_name(fields, column));
    if (names_.back().empty()) continue;
    columns_by_key_.emplace(fold(names_.back()), column);
    named_width_ = column + 1;
  }
  names_.resize(named_width_);
}

void Table::add_row(std::span<const std::string> fields, int64_t line) {
  if (fields.size() < named_width_)
    refuse(
        "{}, line {}: the row ends before column {}: it has {} and the header on line {} has {}. "
        "Complete the row or remove it; it starts with {}.",
        source_, line, shown(names_[fields.size()]), counted(std::ssize(fields), "cell"),
        header_line_, named_width_, shown(fields.empty() ? "" : fields.front()));
  for (size_t column = named_width_; column < fields.size(); ++column)
    if (!fields[column].empty())
      refuse(
          "{}, line {}, column {}: {} is beyond the {} of the header on line {}. Put quotes "
          "around any cell that holds a {}, or give the column a name. If the rows start with row "
          "names, start "
          "the header with a separator.",
          source_, line, column + 1, shown(fields[column]), counted(named_width_, "column"),
          header_line_, shown({&separator_, 1}));
  if (header_is_words_ && std::equal(names_.begin(), names_.end(), fields.begin()))
    refuse("{}, line {}: the header is repeated, as in files that were joined; remove that line",
           source_, line);
  for (size_t column = 0; column < named_width_; ++column) {
    cells_ += fields[column];
    bounds_.push_back(static_cast<uint32_t>(cells_.size()));
  }
  lines_.push_back(static_cast<uint32_t>(line));
}

void Table::add_empty_rows(int64_t count) {
  const std::string empty[1];
  while (count-- > 0) add_row(empty, 1 + (rows() == 0 ? header_line_ : line(rows() - 1)));
}

void Table::leave_out_totals(Notices& notices) {
  if (columns() == 1) return;
  for (const bool last : {true, false}) {
    const int64_t row = last ? rows() - 1 : 0;
    if (holds_totals(*this, row, 2))
      refuse("{}, line {}: the row seems to hold totals, and others subtotals; remove them all",
             source_, line(row));
    if (!holds_totals(*this, row)) continue;
    notices.push_back(fmt::format("{}, line {}: the row holds the totals of the others; left out",
                                  source_, line(row)));
    const auto cells = bounds_.begin() + (last ? row * std::ssize(names_) + 1 : 0);
    bounds_.erase(cells, cells + std::ssize(names_));
    lines_.erase(lines_.begin() + row);
    return;
  }
}

// Totals that do not add up, such as those of a filtered sheet, would pass for a sample.
void Table::refuse_totals_row() const {
  const int64_t last = rows() - 1;
  const std::set<std::string> words = {"total", "totals", "total:", "grand total", "sum", "summe"};
  if (last < 2 || !words.contains(fold(cell(last, 0)))) return;
  for (int64_t row = 0; row < last; ++row)
    if (cell(row, 0) == cell(last, 0)) return;
  refuse("{}: the last row starts with {}, so it seems to hold totals, not a sample; remove it",
         place(last, 0), shown(cell(last, 0)));
}

size_t Table::column_named(std::string_view name, std::string_view purpose) const {
  const auto [first, end] = columns_by_key_.equal_range(fold(name));
  if (first == end)
    refuse("{} has no column {}, which {} asks for. Its header seems to be line {}: {}", source_,
           shown(name), purpose, header_line_, list_columns());
  if (const auto second = std::next(first); second != end)
    refuse("{}, line {}: columns {} and {} are both named {}; rename one", source_, header_line_,
           std::min(first->second, second->second) + 1, std::max(first->second, second->second) + 1,
           shown(name));
  return first->second;
}

std::string Table::list_columns() const {
  constexpr size_t kMostListed = 30;
  std::string list;
  for (size_t column = 0; column < std::min(columns(), kMostListed); ++column)
    list += (column == 0 ? "" : ", ") + shown(names_[column]);
  if (columns() > kMostListed) list += fmt::format(" and {} more", columns() - kMostListed);
  return list;
}

std::string Table::place(int64_t row, size_t column) const {
  return fmt::format("{}, line {}, column {}", source_, line(row),
                     name(column).empty() ? std::to_string(column + 1) : shown(name(column)));
}

}  // namespace lockstep::apps::table
