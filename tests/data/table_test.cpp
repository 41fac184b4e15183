#include <cmath>
#include <numeric>

#include "apps/data/table/encode.h"
#include "apps/data/table/text.h"
#include "apps/data/table/values.h"
#include "tests/support/expect.h"

namespace lockstep::test {
namespace {

using namespace apps::table;
using namespace std::string_literals;

constexpr std::string_view kHomes =
    "area,größe,city,kind\n"
    "50.5,1200,Zürich,flat\n"
    "120,-3,New York,house\n"
    "80.25,,Zürich,flat\n"
    "200,7,Lyon,house\n";

std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (size_t at; (at = text.find(from)) != text.npos; text.remove_prefix(at + from.size()))
    result.append(text.substr(0, at)).append(to);
  return result.append(text);
}

std::string as_latin1(std::string_view text) {
  return replaced(replaced(replaced(text, "ö", "\xF6"), "ß", "\xDF"), "ü", "\xFC");
}

std::string as_utf16(std::string_view text, bool big_endian) {
  std::string wide;
  for (char byte : as_latin1(text))
    wide += big_endian ? std::string{0, byte} : std::string{byte, 0};
  return wide;
}

NamedTensors all_rows(const nn::Dataset& dataset) {
  std::vector<int64_t> rows(dataset.size());
  std::iota(rows.begin(), rows.end(), 0);
  return *dataset.gather(rows);
}

// Trains on every row, unless the options say otherwise.
struct Learned {
  explicit Learned(std::string_view text, const std::string& target = "kind",
                   const Options& options = {.holdout = 0})
      : data(learn_table({Bytes::copy_of(text), "t.csv", {target}, notices}, target, options, 0,
                         notices)),
        rows(all_rows(*data.train)) {}

  Tensor encode(std::string_view text, bool with_targets = false) {
    const Schema saved = Schema::from_json(data.schema.to_json(), "schema.json");
    const Table table(Bytes::copy_of(text), "new.csv", saved.feature_names(), notices);
    return all_rows(*encode_table(table, saved, with_targets, "auto", notices))["x"];
  }
  std::string told() const { return std::accumulate(notices.begin(), notices.end(), ""s); }

  Notices notices;
  TrainingData data;
  NamedTensors rows;
};

TEST(Table, StandardisesNumbersAndSpreadsCategories) {
  const Learned learned("n,c,y\n1,b,10.5\n3,a,30.5\n,,20.5\n", "y");
  // c is "", a or b; then n, and whether it is missing.
  EXPECT_TRUE(
      same_bits(learned.rows["x"], tensor({0, 0, 1, -1, 0, 0, 1, 0, 1, 0, 1, 0, 0, 0, 1}, {3, 5})));
  EXPECT_TRUE(close(learned.rows["y"], tensor({-1.2247449, 1.2247449, 0}, {3, 1})));
  EXPECT_TRUE(contains(learned.told(), {"line 4, column \"n\": no value", "regression"}));
  Generator random;
  EXPECT_TRUE(same_bits(learned.data.train->get(1, random)["x"], learned.rows["x"][1]));
}

TEST(Table, AsPeopleSaveItGivesTheResultOfTheCleanOne) {
  const std::string homes(kHomes), semicolons = replaced(homes, ",", ";");
  const std::string quoted = replaced(replaced('"' + homes, ",", "\",\""), "\n", "\"\n\"") + '"';
  const std::string variants[] = {
      semicolons,
      replaced(homes, ",", "\t"),
      replaced(homes, ",", "|"),
      "sep=:\n" + replaced(homes, ",", ":"),
      replaced(semicolons, ".", ","),
      replaced(replaced(semicolons, ".", ","), "1200", "1.200"),
      replaced(replaced(semicolons, ".", ","), "1200", "1\u00A0200,0"),
      replaced(homes, "1200", "\"1,200\""),
      replaced(quoted, ".", ","),
      "\xEF\xBB\xBF" + homes,
      "\xFF\xFE" + as_utf16(homes, false),
      "\xFE\xFF" + as_utf16(homes, true),
      as_utf16(replaced(homes, ",", "\t"), false),
      as_latin1(homes),
      replaced(homes, "\n", "\r\n"),
      replaced(homes, "\n", "\r"),
      homes.substr(0, homes.size() - 1),
      quoted,
      replaced(quoted, ",", " , "),
      replaced(homes, "\n", " ,\n"),
      replaced(homes, "\n", "\n\n  \n,,,\n"),
      replaced(homes, "area,größe,city,kind", " AREA ,GRÖSSE,City,Kind"),
      "Homes, by kind\n\n" + homes,
      "kind,,,\nExported,2024-01-31,,\n" + homes,
      "sizes,sizes,place,place\n" + homes,
      "# " + homes,
      "```csv\n" + homes + "```\n",
      replaced(homes, "80.25,,Zürich,flat", "8.025e1,N/A,Zu\u0308rich,Flat."),
      replaced(replaced(homes, "-3", "−3"), "120,", "１２０,"),
      replaced(homes, "-3", "(3)"),
      ",kind,city,größe,area\n0,flat,Zürich,1200,50.5\n1,house,New\u00A0York,-3,120\n"
      "2,flat,Zürich,,80.25\n3,house,Lyon,7,200\n"};
  Learned clean(homes);
  for (const std::string& variant : variants) {
    SCOPED_TRACE(variant);
    const Learned learned(variant);
    EXPECT_TRUE(same_bits(learned.rows["x"], clean.rows["x"]));
    EXPECT_TRUE(same_bits(learned.rows["y"], tensor<int64_t>({0, 1, 0, 1})));
    EXPECT_TRUE(same_bits(clean.encode(variant), clean.rows["x"]));
  }
}

TEST(Table, RefusesWithTheLineTheColumnAndTheCause) {
  const std::string homes(kHomes);
  const std::pair<std::string, std::string_view> cases[] = {
      {replaced(homes, "120,", "about 120,"),
       "line 3, column \"area\": expected a number but found \"about 120\""},
      {replaced(homes, "120,", "inf,"), "line 3, column \"area\": expected a number"},
      {replaced(homes, "120,", "120k,"), "line 3, column \"area\": expected a number"},
      {replaced(homes, "120,", "\"12,5\","), "line 3, column \"area\": \"12,5\" and \"50.5\""},
      {replaced(homes, "120,", "12,5,"), "line 3, column 5: \"house\" is beyond the 4 columns"},
      {replaced(homes, "120,", ""), "line 3: the row ends before column \"kind\""},
      {replaced(homes, "New", "\"New"), "line 3, column 3: the quote"},
      {replaced(homes, "Lyon", "Ly\xF6n"), "line 5: the text is not valid UTF-8"},
      {replaced(homes, "größe", "Area"), "columns 1 and 2 are both named"},
      {replaced(homes, "kind", "type"), "no column \"kind\", which --target asks for"},
      {homes + homes, "line 6: the header is repeated"},
      {"a;kind\n1,234;x\n5;y\n", "line 2, column \"a\": \"1,234\" is ambiguous. Pass --decimal"},
      {"a;kind\n1.234;x\n5;y\n", "\"1.234\" is ambiguous"},
      {"a,kind\n01/02/2024,x\n03/04/2024,y\n", "the day or the month could come first"},
      {"c,a,kind\nx,1,p\ny,2,q\nTotal,3,\n", "line 4, column \"c\": the last row starts with"},
      {"a,kind\n\"two\nlines\",x\n1,y,z\n", "line 4, column 3"},
      {"a,kind\n1,x\n2,x\n", "nothing to learn"},
      {"a,kind\n", "no rows"},
      {"kind\nx\ny\n", "no column of numbers, dates or categories"},
      {"\n \n", "is empty"},
      {"PK\3\4", "a workbook"},
      {std::string(64, '\1'), "not a table"},
      {"a,kind\n1," + std::string(70000, 'x'), "line 2, column 2: the cell is beyond the limit"},
      {"a,kind\n1" + std::string(20000, ','), "the limit is 16384 columns"}};
  for (const auto& bad : cases)
    EXPECT_TRUE(throws([&] { Learned{bad.first}; }, {"t.csv", bad.second}));

  Notices notices;
  char untouched = 0;
  const Bytes too_large(&untouched, Table::kLargestFile + 1, nullptr);
  EXPECT_TRUE(throws([&] { Table(too_large, "t.csv", {}, notices); }, {"1 GiB"}));
}

TEST(Table, SaysWhatItLeavesOutOrMerges) {
  std::string text = "My homes\n,id,name,none,a,kind\n";
  for (int row = 0; row < 30; ++row) {
    const std::string n = std::to_string(row), kind = row == 4   ? ""
                                                      : row == 6 ? "Up"
                                                      : row % 2  ? "down"
                                                                 : "up";
    text += n + "," + n + ",name " + n + ",," + n + n + "," + kind + "\n";
  }
  const Learned learned(text);
  EXPECT_EQ(learned.data.train->size(), 29);
  EXPECT_EQ(learned.data.schema.feature_names(), (std::vector{"a"s, "id"s}));
  EXPECT_EQ(learned.data.schema.target.categories, (std::vector{"down"s, "up"s}));
  EXPECT_TRUE(
      contains(learned.told(), {"skipped 1 line above", "column 1 has no name", "\"id\" counts up",
                                "\"name\" has too many different values", "\"none\" has no values",
                                "line 7, column \"kind\": no target; left out 1 row",
                                "line 9, column \"kind\": \"Up\" counts as \"up\""}));

  const Options options{.ignore = {"ID"}, .categorical = {"name"}, .holdout = 0, .verbatim = true};
  const Schema overruled = Learned(text, "kind", options).data.schema;
  EXPECT_EQ(overruled.feature_names(), (std::vector{"a"s, "name"s}));
  EXPECT_EQ(overruled.target.width(), 3);
}

TEST(Table, SaysWhenItSkipsEmptyRowsOrTakesNumbersAsCategories) {
  EXPECT_TRUE(contains(Learned("a,kind\n1,x\n\n,\nlow,y\nhigh,y\n\n").told(),
                       {"line 3: the row is empty; skipped 2 rows", "\"a\" has numbers, but"}));
}

TEST(Table, ColumnsMayBeNamedByNumbers) {
  Learned learned("0,1,2\n0,1,2\n2,a,5\n7,b,9\n", "2");
  EXPECT_EQ(learned.data.train->size(), 3);
  EXPECT_EQ(learned.encode("0,1\n0,1\n").size(0), 1);
}

TEST(Table, TellsClassesFromNumbers) {
  const char* repeated = "a,y\n1,10\n2,9\n3,10\n4,9\n5,10\n6,9.0\n7,10\n8,NA\n";
  EXPECT_EQ(Learned(repeated, "y").data.schema.target.categories, (std::vector{"9"s, "10"s}));
  EXPECT_FALSE(Learned(repeated, "y", {.task = "regress"}).data.schema.target.is_category());
  const char* distinct = "a,y\n1,10\n2,9\n3,8\n";
  EXPECT_FALSE(Learned(distinct, "y").data.schema.target.is_category());
  EXPECT_EQ(Learned(distinct, "y", {.task = "classify"}).data.schema.target.width(), 3);
  EXPECT_EQ(Learned("a,y\n1,A\n2,a\n3,None\n", "y").data.schema.target.width(), 3);
  EXPECT_EQ(Learned("text,spam\nhi,spam\nho,ham\n", "spam").data.train->size(), 2);
}

TEST(Table, TheDecimalFlagSettlesAnAmbiguity) {
  const auto mean = [](const char* decimal) {
    const Learned learned("a;kind\n1,500;x\n2,500;y\n", "kind", {.decimal = decimal, .holdout = 0});
    return learned.data.schema.features[0].mean;
  };
  EXPECT_EQ(mean("point"), 2000);
  EXPECT_EQ(mean("comma"), 2);
}

TEST(Table, CommasInDollarsPartThousands) {
  EXPECT_EQ(Learned("a,kind\n\"$1,500\",x\n\"$2,500\",y\n").data.schema.features[0].mean, 2000);
  EXPECT_TRUE(throws([] { Learned("a;kind\n1,500 €;x\n2,500 €;y\n"); }, {"ambiguous"}));
}

TEST(Table, TheTrainingTableSettlesAnAmbiguityInOneLikeIt) {
  Learned learned("a,d,kind\n1.000,13/01/1970,x\n3.000,15/01/1970,y\n", "kind",
                  {.decimal = "comma", .holdout = 0});
  EXPECT_TRUE(same_bits(learned.encode("a,d\n4.000,01/02/1970\n"), tensor({2, 18}, {1, 2})));
  EXPECT_TRUE(
      contains(learned.told(), {"\"4.000\" is read with a decimal comma", "the day first"}));
  EXPECT_TRUE(throws([&] { learned.encode("a;d\n4;01/02/1970\n"); }, {"ambiguous"}));
}

TEST(Table, SaysWhenNumbersMayBeSomethingElse) {
  std::string text = "zip,code,label\n";
  for (int row = 0; row < 60; ++row)
    text += "0" + std::to_string(1000 + row % 7) + ",0" + std::to_string(row % 30) + "," +
            std::to_string(row % 30) + "\n";
  const Learned codes(text, "code"), amounts(text, "label");
  EXPECT_EQ(codes.data.schema.target.width(), 30);
  EXPECT_TRUE(contains(codes.told(), {"\"01000\" looks like a code", "--task regress"}));
  EXPECT_TRUE(contains(amounts.told(), {"30 different numbers", "--task classify"}));
  EXPECT_TRUE(contains(Learned("5.1,3.5,x\n4,3,x\n5,2,y\n", "x").told(), {"mostly numbers"}));
}

TEST(Table, HeldOutRowsDoNotShapeTheStatistics) {
  std::string text = "a,y\n";
  for (int row = 0; row < 50; ++row)
    text += std::to_string(row * row) + "," + std::to_string(row) + "\n";
  const Learned learned(text, "y", {});
  std::vector<float> train = learned.rows["x"].to_vector();
  const std::vector<float> test = all_rows(*learned.data.test)["x"].to_vector();
  EXPECT_EQ(train.size(), 40u);
  EXPECT_EQ(test.size(), 10u);
  EXPECT_NEAR(std::accumulate(train.begin(), train.end(), 0.0), 0, 1e-5);
  for (float value : test) EXPECT_EQ(std::count(train.begin(), train.end(), value), 0);
}

TEST(Table, NewRowsFollowTheSavedSchema) {
  Learned learned("w,c,kind\n1 kg,a,x\n3 kg,b,y\n");
  EXPECT_TRUE(same_bits(learned.encode("C,extra,W\nb,?,5kg\nnew,?,\n"),
                        tensor({0, 1, 3, 0, 0, 0}, {2, 3})));
  EXPECT_TRUE(contains(learned.told(), {"new.csv, line 3, column \"C\": \"new\" was not seen"}));
  EXPECT_TRUE(throws([&] { learned.encode("c,w\na,5 lb\n"); }, {"line 2", "unit \"kg\""}));
  EXPECT_TRUE(throws([&] { learned.encode("c,v\na,5\n"); }, {"no column \"w\"", "\"v\""}));
  EXPECT_TRUE(
      throws([&] { learned.encode("c,w,kind\na,5 kg,z\n", true); }, {"\"z\" is not one of"}));
  EXPECT_TRUE(throws([] { Schema::from_json(R"({"version": 3})", "s"); }, {"format version 3"}));
  EXPECT_TRUE(throws([] { Schema::from_json(R"({"version": 1})", "s"); }, {"damaged"}));

  Learned one_column("a,kind\n1,x\n3,y\n");
  EXPECT_TRUE(same_bits(one_column.encode("a\n2,5\n4\n"), tensor({0.5, 2}, {2, 1})));
}

TEST(Table, ReadsNumbersAndDates) {
  const std::pair<const char*, double> values[] = {{"+1.5", 1.5},
                                                   {".5", 0.5},
                                                   {"5.", 5},
                                                   {"1E-2", 0.01},
                                                   {"1,234.5", 1234.5},
                                                   {"1.234,5", 1234.5},
                                                   {"1'234", 1234},
                                                   {"12,34,567", 1234567},
                                                   {"0,125", 0.125},
                                                   {"7-", -7},
                                                   {"-$5", -5},
                                                   {"($5.50)", -5.5},
                                                   {"12 %", 12},
                                                   {"1970-01-31", 30},
                                                   {"1970/1/31", 30},
                                                   {"31.01.1970", 30},
                                                   {"1/31/1970", 30},
                                                   {"31/01/1970", 30},
                                                   {"31 Jan 1970", 30},
                                                   {"1/31/70", 30},
                                                   {"31-Jan-00", 10987},
                                                   {"January 31, 1970", 30},
                                                   {"1970-01-02T13:00:00+01:00", 1.5},
                                                   {"1970-01-02 6:00 PM", 1.75}};
  for (const auto& [text, expected] : values) {
    const Value value = read_value(text);
    EXPECT_FALSE(value.is_ambiguous()) << text;
    EXPECT_EQ(value.readings[0].value_or(value.readings[1].value_or(NAN)), expected) << text;
  }
  for (const char* text : {"1.2.3", "1.2.10", "24-01-31", "1,23,4", "1e999", "0x10", "--1", "1-2",
                           "2024-02-30", "A1", "."})
    EXPECT_EQ(read_value(text).kind, Value::Kind::text) << text;
}

TEST(Table, WrittenTextIsNeverAFormula) {
  const std::pair<const char*, const char*> fields[] = {
      {"=1+1", "'=1+1"},         {"+cmd", "'+cmd"}, {"-2+3", "'-2+3"},
      {"@SUM(A1)", "'@SUM(A1)"}, {"＝1", "'＝1"},   {"\t=1", "\"'\t=1\""},
      {"a;=1", "\"a;=1\""},      {"-1.5", "-1.5"},  {"a,\"b\"", "\"a,\"\"b\"\"\""},
      {"flat", "flat"},          {"", "\"\""}};
  for (const auto& [text, expected] : fields) EXPECT_EQ(csv_field(text), expected);
  EXPECT_EQ(shown("\x1b[31mé\n"), "\"\\x1b[31mé\\x0a\"");
}

}  // namespace
}  // namespace lockstep::test
