#include "apps/data/table/values.h"

#include <algorithm>
#include <cctype>
#include <chrono>
#include <cstdlib>

#include "apps/data/table/text.h"

namespace lockstep::apps::table {
namespace {

constexpr size_t kLongestValue = 400;     // printf's %f writes over 300 digits.
constexpr double kLargestNumber = 1e100;  // So that sums of squares stay finite.
constexpr size_t kLongestUnit = 12;

bool is_decimal_digit(char byte) { return byte >= '0' && byte <= '9'; }

// Takes pieces off the front of a text. Each function takes nothing if it fails.
struct Scanner {
  std::string_view rest;

  bool take(std::string_view token) {
    if (!rest.starts_with(token)) return false;
    rest.remove_prefix(token.size());
    return true;
  }
  // One of these characters, or 0.
  char take_any(std::string_view choices) {
    if (rest.empty() || choices.find(rest.front()) == std::string_view::npos) return 0;
    const char taken = rest.front();
    rest.remove_prefix(1);
    return taken;
  }
  std::string_view digits() {
    const std::string_view run =
        rest.substr(0, std::find_if_not(rest.begin(), rest.end(), is_decimal_digit) - rest.begin());
    rest.remove_prefix(run.size());
    return run;
  }
  // A whole number of so many digits, or -1.
  int integer(size_t fewest, size_t most) {
    Scanner ahead = *this;
    const std::string_view run = ahead.digits();
    if (run.size() < fewest || run.size() > most) return -1;
    *this = ahead;
    int value = 0;
    for (char digit : run) value = value * 10 + (digit - '0');
    return value;
  }
};

// ---- Numbers

// The digits before the decimal mark, without the marks between thousands.
std::optional<std::string> whole_part(Scanner& text, char decimal) {
  std::string digits(text.digits());
  Scanner ahead = text;
  const char mark = ahead.take_any(decimal == '.' ? ", '" : ". '");
  if (mark == 0) return digits;
  if (digits.empty() || digits.size() > 3 || digits.front() == '0') return std::nullopt;
  size_t group = 3;
  while (text.take({&mark, 1})) {
    const std::string_view run = text.digits();
    group = run.size();
    if (group != 3 && (group != 2 || mark != ',')) return std::nullopt;  // India writes 1,23,456.
    digits += run;
  }
  return group == 3 ? std::optional(digits) : std::nullopt;
}

std::optional<double> read_magnitude(std::string_view body, char decimal) {
  Scanner text{body};
  std::optional<std::string> plain = whole_part(text, decimal);
  if (!plain) return std::nullopt;
  if (text.take({&decimal, 1})) plain->append(".").append(text.digits());
  if (plain->empty() || *plain == ".") return std::nullopt;
  if (text.take_any("eE") != 0) {
    plain->append(text.take_any("+-") == '-' ? "e-" : "e");
    const std::string_view exponent = text.digits();
    if (exponent.empty()) return std::nullopt;
    plain->append(exponent);
  }
  if (!text.rest.empty()) return std::nullopt;
  const double value = std::strtod(plain->c_str(), nullptr);  // We never leave the C locale.
  return value <= kLargestNumber ? std::optional(value) : std::nullopt;
}

std::string_view take_currency(Scanner& text) {
  for (std::string_view symbol : {"$", "€", "£", "¥", "₹", "₩", "₽", "R$", "US$"}) {
    if (!text.take(symbol)) continue;
    text.take(" ");
    return symbol;
  }
  return {};
}

// A unit has no digits and no spaces, and starts with a letter or a symbol: kg, %, °C, km/h.
bool is_unit(std::string_view text) {
  const auto first = static_cast<uint8_t>(text.front());
  return text.size() <= kLongestUnit && text.find(' ') == std::string_view::npos &&
         (first >= 0x80 || first == '%' || first == '$' || std::isalpha(first));
}

Value read_number(std::string_view cell) {
  bool negative = cell.size() > 2 && cell.starts_with('(') && cell.ends_with(')');
  Scanner text{negative ? cell.substr(1, cell.size() - 2) : cell};
  std::string_view unit = take_currency(text);
  const char sign = negative ? '-' : text.take_any("+-");
  if (unit.empty()) unit = take_currency(text);

  size_t end = text.rest.find_last_of("0123456789") + 1;
  if (end == 0) return {};
  end += text.rest.substr(end) == ".";
  Scanner after{text.rest.substr(end)};
  negative = sign == '-' || (sign == 0 && after.take("-"));
  if (const std::string_view suffix = trim(after.rest); !suffix.empty()) {
    if (!unit.empty() || !is_unit(suffix)) return {};
    unit = suffix;
  }

  const std::string_view body = text.rest.substr(0, end);
  Value value{Value::Kind::number};
  value.readings[0] = read_magnitude(body, '.');
  const bool has_marks = body.find_first_of(".,") != std::string_view::npos;
  value.readings[1] = has_marks ? read_magnitude(body, ',') : value.readings[0];
  if (!value.readings[0] && !value.readings[1]) return {};
  for (std::optional<double>& reading : value.readings)
    if (reading && negative) reading = 0 - *reading;  // Never -0.
  value.unit = unit;
  return value;
}

// The symbol stands outside the brackets, and a dash is zero.
Value read_accounting(std::string_view cell) {
  if (cell.find_first_of("(-") == std::string_view::npos) return {};
  Scanner text{cell};
  std::string_view unit = take_currency(text), amount = trim(text.rest);
  if (unit.empty()) {
    Scanner after{trim(cell.substr(cell.find_last_of(")-") + 1))};
    amount = trim(cell.substr(0, cell.find_last_of(")-") + 1));
    unit = take_currency(after);
    if (unit.empty() || !after.rest.empty()) return {};
  }
  if (amount != "-" && !amount.starts_with('(')) return {};
  Value value = read_number(amount == "-" ? "0" : amount);
  if (value.kind != Value::Kind::number || !value.unit.empty()) return {};
  value.unit = unit;
  return value;
}

// The usual cell, such as -12.5, without the cost of the general case. Up to 15 digits and their
// power of ten are exact in a double, so the quotient is what strtod gives.
std::optional<Value> read_short_decimal(std::string_view cell) {
  Scanner text{cell};
  const bool negative = text.take("-");
  const std::string_view whole = text.digits();
  const bool has_point = text.take(".");
  const std::string_view fraction = text.digits();
  const bool may_be_thousands = fraction.size() == 3 && whole.size() <= 3;
  if (!text.rest.empty() || whole.empty() || cell.size() > 15 || may_be_thousands) return {};
  double digits = 0, scale = 1;
  for (std::string_view part : {whole, fraction})
    for (char digit : part) digits = digits * 10 + (digit - '0');
  for (size_t i = 0; i < fraction.size(); ++i) scale *= 10;
  const double value = negative ? 0 - digits / scale : digits / scale;
  return Value{Value::Kind::number, {value, has_point ? std::nullopt : std::optional(value)}};
}

// ---- Dates

// From 1, or -1. The text is in lower case.
int take_month_name(Scanner& text) {
  constexpr std::string_view kMonths[] = {"january",   "february", "march",    "april",
                                          "may",       "june",     "july",     "august",
                                          "september", "october",  "november", "december"};
  for (int month = 0; month < 12; ++month)
    if (text.take(kMonths[month]) || text.take(kMonths[month].substr(0, 3))) return month + 1;
  return -1;
}

// What may follow a date, in days: nothing, or a time such as T14:30:05.25+01:00 or 2:30 pm.
std::optional<double> read_time(Scanner text) {
  if (text.rest.empty()) return 0;
  if (text.take_any("t ") == 0) return std::nullopt;
  int hour = text.integer(1, 2);
  const int minute = text.take(":") ? text.integer(2, 2) : -1;
  const int second = text.take(":") ? text.integer(2, 2) : 0;
  if (hour < 0 || hour > 24 || minute < 0 || minute > 59 || second < 0) return std::nullopt;
  if (text.take(".")) text.digits();
  text.take(" ");
  if (text.take("am")) hour %= 12;
  if (text.take("pm")) hour = hour % 12 + 12;
  int offset = 0;
  if (const char sign = text.take_any("+-")) {
    int zone = text.integer(4, 4);
    if (const int hours = text.integer(2, 2); hours >= 0)
      zone = hours * 100 + (text.take(":") ? text.integer(2, 2) : 0);
    if (zone < 0) return std::nullopt;
    offset = (sign == '-' ? -1 : 1) * (zone / 100 * 60 + zone % 100);
  }
  if (!text.rest.empty() && text.rest != "z" && text.rest != "utc") return std::nullopt;
  return ((hour * 60 + minute - offset) * 60 + second) / 86400.0;
}

std::optional<double> days_since_1970(int year, int month, int day, const Scanner& rest) {
  if (year < 0 || month < 0 || day < 0) return std::nullopt;
  const auto date = std::chrono::year(year) / month / day;
  const std::optional<double> time = read_time(rest);
  if (!date.ok() || !time) return std::nullopt;
  return static_cast<double>(std::chrono::sys_days(date).time_since_epoch().count()) + *time;
}

int full_year(int two_digits) { return two_digits + (two_digits < 69 ? 2000 : 1900); }

// Its readings are empty if the text is no date.
Value read_date(Scanner text) {
  Value date{Value::Kind::date};
  const auto either_way = [&](int year, int month, int day) {
    const std::optional<double> days = days_since_1970(year, month, day, text);
    date.readings = {days, days};
    return date;
  };
  if (const int year = text.integer(4, 4); year >= 0) {  // 2024-01-31
    const char mark = text.take_any("-/.");
    const int month = text.integer(1, 2);
    return either_way(year, month, text.take({&mark, 1}) ? text.integer(1, 2) : -1);
  }
  if (const int month = take_month_name(text); month > 0) {  // Jan 31, 2024
    const int day = text.take(" ") ? text.integer(1, 2) : -1;
    text.take(",");
    return either_way(text.take(" ") ? text.integer(4, 4) : -1, month, day);
  }
  const int first = text.integer(1, 2);
  const char mark = text.take_any("-/. ");
  const int named_month = take_month_name(text);
  const int second = named_month > 0 ? named_month : text.integer(1, 2);
  const bool has_year = text.take({&mark, 1});
  int year = has_year ? text.integer(4, 4) : -1;
  // Spreadsheets write 1/31/24 and 31-Jan-24. But 1.2.10 and 24-01-31 may be anything.
  const bool may_be_short = has_year && year < 0 && (mark == '/' || named_month > 0);
  if (const int two = may_be_short ? text.integer(2, 2) : -1; two >= 0) {
    year = full_year(two);
    date.has_short_year = true;
    if (first >= 10 && named_month < 0)
      date.year_first = days_since_1970(full_year(first), second, two, text);
  }
  if (named_month > 0 || mark == '.') return either_way(year, second, first);  // 31.01.2024
  date.readings = {days_since_1970(year, first, second, text),
                   days_since_1970(year, second, first, text)};
  return date;
}

}  // namespace

Value read_value(std::string_view cell, bool accounting) {
  if (cell.empty()) return {Value::Kind::missing};
  if (cell.size() > kLongestValue) return {};
  if (const std::optional<Value> number = read_short_decimal(cell)) return *number;
  const std::string text = plain_punctuation(cell);
  if (accounting)
    if (Value amount = read_accounting(text); amount.kind == Value::Kind::number) return amount;
  std::string lower = text;
  for (char& byte : lower) byte = byte >= 'A' && byte <= 'Z' ? static_cast<char>(byte + 32) : byte;

  if (std::none_of(text.begin(), text.end(), is_decimal_digit)) {
    constexpr std::string_view kMissing[] = {"na",   "n/a",  "#n/a", "<na>", "nan",
                                             "null", "none", "?",    "-"};
    const bool missing = std::count(std::begin(kMissing), std::end(kMissing), lower) > 0;
    return {missing ? Value::Kind::missing : Value::Kind::text};
  }
  const Value date = read_date({lower});
  return date.readings[0] || date.readings[1] ? date : read_number(text);
}

}  // namespace lockstep::apps::table
