// Tables and arrays that are easy to misread give the clean result, or a message with the cause.

#include <fmt/format.h>

#include <cmath>
#include <set>

#include "apps/data/encoding.h"
#include "apps/data/source.h"
#include "apps/data/table/encode.h"
#include "apps/data/table/text.h"
#include "apps/models/trained.h"
#include "lockstep/autograd/ops.h"
#include "tests/data/commands.h"

namespace lockstep::test {
namespace {

using apps::table::Column;

// A header, and line(row) for each row.
std::string table_of(std::string text, int rows, const std::function<std::string(int)>& line) {
  for (int row = 0; row < rows; ++row) text += '\n' + line(row);
  return text + '\n';
}

struct Reread {
  explicit Reread(std::string_view text, const std::string& target = "y",
                  const apps::table::Options& options = {}, const apps::Reading& reading = {}) {
    apps::table::Notices notices;
    const apps::table::Table table(Bytes::copy_of(text), "t.csv", {target}, notices, reading);
    const auto data = learn_table(table, target, options, 0, notices);
    schema = data.schema;
    result = fmt::format("{} {} {}", data.train->size(), data.train->fingerprint(),
                         apps::table::Schema{schema.features, schema.target}.to_json());
    for (const std::string& notice : notices) told += notice + '\n';
  }

  apps::table::Schema schema;
  std::string result, told;  // The first is equal for tables that train alike.
};

TEST(Misreadings, L1_AMissingValueWordInTheTargetIsNoClass) {
  const auto with = [](const std::string& gap, const char* yes, const char* no) {
    return table_of("x,y", 30, [&](int row) {
      return fmt::format("{}.5,{}", row % 7, row % 5 == 2 ? gap : row % 2 ? yes : no);
    });
  };
  for (const char* word : {"NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "?", "-"}) {
    const Reread read(with(word, "cat", "dog"));
    EXPECT_EQ(read.result, Reread(with("", "cat", "dog")).result) << word;
    EXPECT_TRUE(contains(read.told, {"line 4", "no target", "left out 6 rows", "--verbatim"}));
  }
  EXPECT_EQ(Reread(with("None", "TRUE", "FALSE")).result, Reread(with("", "TRUE", "FALSE")).result);

  EXPECT_EQ(Reread(with("NA", "EU", "AS"), "y", {.verbatim = true}).schema.target.width(), 3);
  EXPECT_EQ(Reread(with("-", "+", "o")).schema.target.width(), 3);
  EXPECT_EQ(Reread(with("Na", "K", "Li")).schema.target.width(), 3);
  EXPECT_TRUE(contains(Reread(with("None", "mild", "severe")).told,
                       {"\"None\" counts as a class", "3 classes"}));
}

TEST(Misreadings, L2_OneColumnsCommasLeaveAnothersPointsAlone) {
  const auto survey = [](char separator) {
    return table_of(fmt::format("answers{}y", separator), 30, [&](int row) {
      const char* answers[] = {"1", "2", "\"1,2\"", "\"2,3\""};
      return fmt::format("{}{}{}.{:03}", answers[row % 4], separator, 2 + row % 3, 384 + 7 * row);
    });
  };
  const Reread read(survey(','));
  EXPECT_NEAR(read.schema.target.mean, 3.5, 0.3);
  EXPECT_EQ(read.schema.features[0].categories, (Lines{"1", "1,2", "2", "2,3"}));
  EXPECT_EQ(read.result, Reread(survey(','), "y", {.categorical = {"answers"}}).result);
  EXPECT_TRUE(throws([&] { Reread{survey(';')}; }, {"\"2.384\" is ambiguous", "--decimal"}));
  EXPECT_EQ(Reread(survey(';'), "y", {.decimal = "point"}).schema.target.mean,
            read.schema.target.mean);

  // Decimal commas that are no lists still decide, aloud.
  const Reread german("area,y\n\"50,5\",1.200\n\"80,25\",950\n", "y", {.holdout = 0});
  EXPECT_EQ(german.schema.target.mean, 1075);
  EXPECT_TRUE(contains(german.told, {"\"1.200\" is read as 1200", "--decimal point"}));
  EXPECT_EQ(Reread("stars;y\n1;1.200\n1,5;900\n5;900\n", "y", {.holdout = 0}).schema.target.mean,
            1000);
  EXPECT_EQ(Reread("kg,y\n\"1,2\",1.200\n\"2,4\",950\n", "y", {.holdout = 0}).schema.target.mean,
            1075);
}

std::string sale(int row) {
  return fmt::format("{},{},{}", row % 2 ? "north" : "south", 50 + row * 37 % 100, 200 + row * 7);
}

TEST(Misreadings, L3_ATotalsRowUnderAnyLabelIsLeftOut) {
  const std::string clean = table_of("region,area,y", 20, sale);
  const std::string rows = clean.substr(clean.find('\n') + 1);
  for (const char* totals :
       {"All,1930,5330\n", ",1930,5330\n", "合計,,5330\n", "Total,1930,5331\n"}) {
    EXPECT_EQ(Reread(clean + totals).result, Reread(clean).result) << totals;
    EXPECT_TRUE(contains(Reread(clean + totals).told, {"line 22: the row holds the totals"}));
    EXPECT_EQ(Reread("region,area,y\n" + (totals + rows)).result, Reread(clean).result) << totals;
  }
  EXPECT_TRUE(
      throws([&] { Reread(clean + "A,1000,3000\nB,930,2330\nAll,1930,5330\n"); }, {"subtotals"}));

  const std::string doubling =
      table_of("size,y", 16, [](int row) { return fmt::format("{},{}.5", 1 << row, row); });
  for (const std::string& samples : {doubling, clean + "north,9000,70000\n"})
    EXPECT_FALSE(contains(Reread(samples).told, {"totals"}));
}

TEST(Misreadings, L3_ARowIndexIsLeftOut) {
  const std::string clean = Reread(table_of("region,area,y", 25, sale)).result;
  const auto filtered = [](int row) { return fmt::format("{},{}", row * 8 / 7, sale(row)); };
  for (const std::string name : {"Unnamed: 0", "Unnamed: 0.1", "...1", "index", ""}) {
    const Reread read(table_of(name + ",region,area,y", 25, filtered));
    EXPECT_EQ(read.result, clean) << name;
    EXPECT_TRUE(contains(read.told, {"left out"}));
  }
  EXPECT_TRUE(contains(Reread(table_of("n,region,area,y", 25, filtered)).told, {"a row number"}));

  const auto of_r = [](int row) { return fmt::format("\"{}\",{}", row + 1, sale(row)); };
  const Reread named(table_of("\"region\",\"area\",\"y\"", 25, of_r));
  EXPECT_EQ(named.result, clean);
  EXPECT_TRUE(contains(named.told, {"row names"}));
  EXPECT_TRUE(throws([&] { Reread(table_of("region,area,y", 25, filtered)); }, {"row names"}));
}

TEST(Misreadings, L4_LabelsWithAUnitAreClasses) {
  const auto with = [](const char* before, const char* after) {
    return table_of("x,y", 18, [&](int row) {
      return fmt::format("{}.5,{}{}{}", row % 5, before, 3 + row % 3, after);
    });
  };
  const Reread generations(with("", "G"));
  EXPECT_EQ(generations.schema.target.categories, (Lines{"3G", "4G", "5G"}));
  EXPECT_TRUE(contains(generations.told, {"--task regress"}));
  EXPECT_FALSE(Reread(with("", " kg"), "y", {.task = "regress"}).schema.target.is_category());
  EXPECT_TRUE(contains(Reread(with("$", "")).told, {"taken as amounts", "--task classify"}));
}

TEST(Misreadings, L4_AccountingFormatIsNumbers) {
  EXPECT_EQ(Reread("x,y\n1,\" $1,000.00 \"\n2,\" $(1,234.00)\"\n3, $-   \n4,$ (5.50)\n").result,
            Reread("x,y\n1,$1000.00\n2,-$1234\n3,$0\n4,-$5.5\n").result);
  EXPECT_EQ(Reread("x;y\n1;1.000,00 €\n2;(5,50) €\n3; -   €\n").result,
            Reread("x;y\n1;1000,0 €\n2;-5,5 €\n3;0 €\n").result);
}

TEST(Misreadings, L4_TwoDigitYearsAreRightOrRefused) {
  const auto january = [](const char* format) {
    return table_of("day,y", 28, [&](int row) {
      return fmt::format(fmt::runtime(format), row + 1) + fmt::format(",{}.5", row);
    });
  };
  EXPECT_TRUE(throws([&] { Reread(january("24/01/{:02}")); },
                     {"\"24/01/28\" is ambiguous", "the year could come first", "2024-01-31"}));
  const Column clean = Reread(january("2024-01-{:02}")).schema.features[0];
  for (const char* format : {"{:02}/01/24", "1/{}/24", "{}-Jan-24"}) {
    const Reread read(january(format));
    EXPECT_EQ(read.schema.features[0].mean, clean.mean) << format;
    EXPECT_TRUE(contains(read.told, {"is read as 2024-01-28", "1969 to 2068"}));
  }
}

TEST_F(DataCommands, L5_EmptyRowsOfOneColumnKeepTheirPlace) {
  const std::string rows =
      table_of("x,y", 20, [](int row) { return fmt::format("{0},{0}.5", row % 9); });
  ASSERT_EQ(train({"--data", file("t.csv", rows), "--target", "y", "--steps", "5"}).code, 0);
  const auto answers = [&](std::string_view text) {
    return predict({"--data", file("n.csv", text)}).out;
  };
  const std::string clean = answers("x\nNA\n1.0\nNA\n2.0\nNA\n");
  EXPECT_EQ(lines_in(clean).size(), 6u);
  EXPECT_EQ(answers("x\n\"\"\n1.0\n\"\"\n2.0\n\"\"\n"), clean);
  EXPECT_EQ(answers("x\r\n\r\n1.0\r\n\r\n2.0\r\n\"\"\r\n\r\n"), clean);
  EXPECT_EQ(answers("x\r\r\n\"\"\r\r\n1.0\r\r\n\"\"\r\r\n2.0\r\r\n\"\""), clean);
  EXPECT_TRUE(contains(predict({"--data", file("n.csv", "x\n1\n\n")}).err, {"1 blank line"}));
}

TEST_F(DataCommands, PredictKeepsARowThatEqualsTheSumOfTheOthers) {
  const std::string rows = table_of("region,area,y", 20, sale);
  ASSERT_EQ(train({"--data", file("t.csv", rows), "--target", "y", "--steps", "1"}).code, 0);
  const std::string sums =
      table_of("region,area", 7, [](int row) { return fmt::format("north,{}", row == 0 ? 6 : 1); });
  EXPECT_EQ(lines_in(predict({"--data", file("n.csv", sums)}).out).size(), 8u);
}

std::string cities(std::string_view first, std::string_view second) {
  return table_of("x,y", 20, [&](int row) {
    return fmt::format("{}.5,{}", row % 2 * 9, row % 2 ? first : second);
  });
}

TEST(Misreadings, L6_OtherEncodingsAreReadByNameAndTheRemedyIsNamed) {
  const struct {
    const char *encoding, *bytes, *text;
    bool is_partly_utf8;
  } cases[] = {{"windows-1252",
                "\x84"
                "Fu\xDF\x93",
                "„Fuß“", true},
               {"cp1250",
                "\xA3\xF3"
                "d\x9F",
                "Łódź", false},
               {"GBK", "\xC9\xCF\xBA\xA3", "上海", true},
               {"shift_jis", "\x93\x8C\x8B\x9E", "東京", false}};
  for (const auto& each : cases) {
    const std::string file = cities(each.bytes, "Oslo");
    const Reread named(file, "y", {}, {each.encoding});
    EXPECT_EQ(named.result, Reread(cities(each.text, "Oslo")).result) << each.encoding;
    EXPECT_FALSE(contains(named.told, {"--encoding"}));
    if (each.is_partly_utf8) {
      EXPECT_TRUE(throws([&] { Reread{file}; }, {"line 3", "not valid UTF-8", "--encoding"}));
    } else {
      EXPECT_TRUE(contains(Reread(file).told, {"read as Windows-1252", "--encoding"}));
    }
  }
  std::string wide;
  for (char byte : cities("Lyon", "Oslo")) wide += {byte, 0};
  EXPECT_TRUE(contains(Reread(wide).told, {"read as UTF-16LE", "--encoding"}));
  EXPECT_FALSE(contains(Reread("\xFF\xFE" + wide, "y", {}, {"gbk"}).told, {"--encoding"}));
  EXPECT_TRUE(throws([&] { Reread(wide + "x", "y", {}, {"utf-16le"}); }, {"line 22", "utf-16le"}));
  // The five bytes that Windows-1252 leaves out.
  EXPECT_EQ(Reread(cities("a\x81\x8D\x8F\x90\x9D", "b")).schema.target.categories[0], "a�����");

  // More than the converter's buffer holds.
  const Bytes accents = Bytes::copy_of(std::string(50'000, '\xE9'));
  const Bytes text = apps::decoded_text(accents, "a.txt", "iso-8859-1");
  EXPECT_TRUE(text.size() == 100'000 && text.view().ends_with("éé"));
}

TEST_F(DataCommands, L6_ARunPredictsWithItsOwnEncoding) {
  const std::string rows =
      "city,y\n\xA3\xF3"
      "d\x9F,a\nKrak\xF3w,b\n";
  const std::string data = file("t.csv", rows);
  EXPECT_TRUE(contains(train({"--data", data, "--encoding", "klingon"}).err, {"iconv -l"}));
  EXPECT_EQ(train({"--data", data, "--encoding", "utf-8//IGNORE"}).code, 2);
  ASSERT_EQ(train({"--data", data, "--target", "y", "--encoding", "windows-1250"}).code, 0);

  const Lines expected = {"city,y", "Łódź,a", "Kraków,b"};
  const Outcome as_trained = predict({"--data", data, "--keep", "city"});
  EXPECT_EQ(lines_in(as_trained.out), expected);
  EXPECT_TRUE(contains(as_trained.err, {"\"windows-1250\", as in training", "--encoding"}));
  const std::string utf8 = "city\nŁódź\nKraków\n";
  EXPECT_EQ(
      lines_in(
          predict({"--data", file("u.csv", utf8), "--keep", "city", "--encoding", "utf-8"}).out),
      expected);
  EXPECT_EQ(
      lines_in(predict({"--data", file("u.csv", "\xEF\xBB\xBF" + utf8), "--keep", "city"}).out),
      expected);
}

TEST_F(DataCommands, L6_TextTakesAnEncodingToo) {
  std::string polish, utf8;
  for (int line = 0; line < 20; ++line)
    polish +=
        "Krak\xF3w i \xA3"
        "eba\n",
        utf8 += "Kraków i Łeba\n";
  const auto learn = [&](const std::string& text, Args flags) {
    flags.insert(flags.begin(), {program("lockstep"), "train", "gpt", "--data", file("t.txt", text),
                                 "--out", path("run"), "--overwrite", "--steps", "1", "--layers",
                                 "1", "--heads", "1", "--width", "8", "--context", "8"});
    const Outcome outcome = run(flags);
    EXPECT_EQ(outcome.code, 0) << outcome;
    return std::pair(read_file(path("run/model.safetensors")), outcome.err);
  };
  const auto clean = learn(utf8, {}), as_bytes = learn(polish, {});
  EXPECT_TRUE(learn(polish, {"--encoding", "windows-1250"}).first == clean.first);
  EXPECT_TRUE(as_bytes.first != clean.first);
  EXPECT_TRUE(contains(as_bytes.second, {"bytes as they are", "--encoding"}));
  EXPECT_FALSE(contains(clean.second, {"--encoding"}));
}

TEST_F(DataCommands, L7_ArraysWithNanAreRefused) {
  const Tensor clean = zeros({3, 2}), holed = tensor<float>({0, 0, 0, 0, 0, NAN}, {3, 2});
  const Outcome outcome = train({"--data", arrays("a", holed, arange(3))});
  EXPECT_EQ(outcome.code, 2);
  EXPECT_TRUE(contains(outcome.err, {"x holds NaN in row 2"}));
  const std::string good = arrays("good", clean, ones({3}));
  const std::string endless = arrays("b", clean, tensor<float>({1, INFINITY, 1}));
  EXPECT_TRUE(throws([&] { apps::load_source({good, endless}); }, {"y holds infinity", "row 1"}));

  ASSERT_EQ(train({"--data", good, "--steps", "1"}).code, 0);
  const Outcome answers = predict({"--data", path("a")});
  EXPECT_TRUE(contains(answers.err, {"NaN for 1 row"}));
  EXPECT_TRUE(lines_in(answers.out).back().ends_with("nan"));
}

TEST_F(DataCommands, L7_WholeNumberPricesAreNotClasses) {
  const std::string prices = arrays("a", zeros({4, 2}), tensor<int64_t>({1200, 950, 3100, 780}));
  EXPECT_TRUE(
      throws([&] { apps::load_source({prices}); }, {"look like amounts", "--task regress"}));
  const apps::Source amounts = apps::load_source({.data = prices, .table = {.task = "regress"}});
  EXPECT_TRUE(!amounts.classifies && amounts.outputs == 1);
  EXPECT_TRUE(same_bits((*amounts.train->gather(std::vector<int64_t>{1}))["y"], full({1, 1}, 950)));
  EXPECT_EQ(apps::load_source({.data = prices, .table = {.task = "classify"}}).outputs, 3101);

  const std::string ages = arrays("b", zeros({4, 2}), tensor<int64_t>({18, 64, 30, 41}));
  EXPECT_TRUE(contains(train({"--data", ages, "--steps", "1"}).err,
                       {"taken as classes", "--task regress"}));
}

TEST_F(DataCommands, L7_HoldoutSplitsArrays) {
  const std::string data = arrays("a", arange(50).to(DType::f32), ones({50}));
  EXPECT_FALSE(apps::load_source({data}).test);
  const apps::Source source = apps::load_source({.data = data, .table = {.holdout = 0.2}});
  ASSERT_TRUE(source.test && source.test->size() == 10 && source.train->size() == 40);
  std::set<float> seen;
  Generator random;
  for (const auto& part : {source.train, source.test})
    for (int64_t row = 0; row < part->size(); ++row)
      seen.insert(part->get(row, random)["x"].item());
  EXPECT_EQ(seen.size(), 50u);
}

TEST_F(DataCommands, L8_ALargeTargetThatVariesLittleKeepsItsDigits) {
  const std::string rows = table_of("x,y", 40, [](int row) {
    return fmt::format("{},{}", row % 10, 1'700'000'000.25 + row % 10);
  });
  ASSERT_EQ(train({"--data", file("t.csv", rows), "--target", "y", "--steps", "400"}).code, 0);
  const Lines lines = lines_in(predict({"--data", file("n.csv", "x\n3\n6\n")}).out);
  ASSERT_EQ(lines.size(), 3u);
  EXPECT_NEAR(std::stod(lines[1]), 1'700'000'003.25, 0.5);
  EXPECT_NEAR(std::stod(lines[2]), 1'700'000'006.25, 0.5);
}

TEST_F(DataCommands, L8_EscapesInLabelsNeverReachTheTerminal) {
  const std::string data =
      file("t.csv", "x\x1b[1m,y\x07\n" + cities("\x1b[2Jred", "\u009Bblue").substr(4) +
                        std::string(400, '\n'));
  const Outcome trained = train({"--data", data, "--target", "y\x07"});
  const Outcome outcome = predict({"--data", data, "--keep", "y\x07", "--probabilities"});
  EXPECT_TRUE(contains(outcome.out, {"\\x1b[2Jred,\\x1b[2Jred", "p(\\x9bblue)", "y\\x07"}))
      << trained;
  const std::string all = trained.out + trained.err + outcome.out + outcome.err;
  EXPECT_EQ(all.find_first_of("\x1b\x07\x9b"), std::string::npos);
}

// Marks are sorted in short runs only, which is what keeps the time linear.
TEST(Misreadings, L8_ThousandsOfCombiningMarksAreNotSortedAsOne) {
  std::string above, below;
  for (int mark = 0; mark < 16'000; ++mark) above += "\u0301", below += "\u0316";
  const std::string folded = apps::table::fold("Q" + above + below);
  EXPECT_TRUE(folded == "q" + above + below);
  EXPECT_EQ(apps::table::fold("Q\u0301\u0316"), "q\u0316\u0301");
}

// The first release trained on this table's index, totals and NA, and read 4.384 as 4384. It wrote
// the folder and printed the answers. Never make them again.
TEST_F(DataCommands, ARunOfTheFirstRulesResumesAndPredictsUnderThem) {
  const std::string old = fixture("runs_v1/misread"), data = old + "/table.csv";
  std::filesystem::copy(old, path("run"));
  const Lines answers = lines_in(predict({"--data", data, "--probabilities"}).out);
  const Lines expected = lines_in(read_file(old + "/expected.csv"));
  ASSERT_EQ(answers.size(), expected.size());
  const auto last = [](const std::string& line) {
    return std::stod(line.substr(line.rfind(',') + 1));
  };
  for (size_t row = 1; row < answers.size(); ++row)
    EXPECT_NEAR(last(answers[row]), last(expected[row]), 1e-4);

  for (const char* steps : {"6", "8"}) {
    const Outcome resumed = train({"--data", data, "--target", "y", "--width", "4", "--steps",
                                   steps, "--resume", "--nproc", "2"});
    EXPECT_TRUE(contains(resumed.err, {"Resuming after step"})) << resumed;
    EXPECT_EQ(read_file(path("run/schema.json")), read_file(old + "/schema.json"));
  }
  ASSERT_EQ(train({"--data", data, "--target", "y", "--steps", "1", "--overwrite"}).code, 0);
  EXPECT_EQ(apps::load_run(path("run"))->target.categories, (Lines{"no", "yes"}));
}

// Never make this folder again either.
TEST(TrainedModel, ARunOfSchemaVersionTwoPredictsWithItsEncodingAndRules) {
  const std::string folder = fixture("runs_v2/mlp");
  const auto run = apps::load_run(folder);
  const std::vector<apps::Prediction> rows = run->predict(folder + "/rows.csv", {.keep = {"city"}});
  const Lines expected = lines_in(read_file(folder + "/expected.csv"));
  ASSERT_EQ(rows.size() + 1, expected.size());
  EXPECT_EQ(rows[0].keys, Lines{"Łódź"});
  for (size_t row = 0; row < rows.size(); ++row)
    EXPECT_NEAR(rows[row].values.at(0), std::stod(expected[row + 1]), 1e-2);
  EXPECT_TRUE(throws([&] { run->generate({.prompt = "a"}); }, {"continues no text"}));
  EXPECT_TRUE(throws([] { apps::load_run(fixture("runs_v1/gpt"))->predict("a.csv"); }, {"prompt"}));
}

}  // namespace
}  // namespace lockstep::test
