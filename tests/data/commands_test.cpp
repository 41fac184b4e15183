// The --data sources, and `lockstep predict` after a real `lockstep train`.

#include "tests/data/commands.h"
#include "apps/data/source.h"
#include "lockstep/autograd/ops.h"
#include "lockstep/tensor/npy.h"
#include "lockstep/tensor/safetensors.h"
#include "tests/data/files.h"
#include "tests/support/expect.h"
#include "tests/support/process.h"

namespace lockstep::test {
namespace {

TEST_F(DataCommands, SourcesGiveTheModelsWidths) {
  const auto source =
      apps::load_source({arrays("a", zeros({3, 2, 4}), tensor<int32_t>({0, 4, 1}, {3, 1}))});
  EXPECT_EQ(source.input, (Shape{2, 4}));
  EXPECT_TRUE(source.classifies && source.outputs == 5 && !source.test);
  EXPECT_TRUE(
      same_bits((*source.train->gather(std::vector<int64_t>{1}))["y"], tensor<int64_t>({4})));

  save_npy(path("x.npy"), arange(3));
  save_npy(path("y.npy"), ones({3}));
  const auto numbers = apps::load_source({path(""), path("")});
  EXPECT_TRUE(!numbers.classifies && numbers.outputs == 1 && numbers.test->size() == 3);
  EXPECT_TRUE(same_bits((*numbers.train->gather(std::vector<int64_t>{2}))["x"], full({1, 1}, 2)));
}

TEST_F(DataCommands, SourcesRefuseWhatCannotBeLearned) {
  const Tensor x = zeros({2, 3});
  const std::string good = arrays("good", x, arange(2));
  save_npy(path("lone.npy"), x);
  const std::pair<apps::SourceOptions, std::string_view> cases[] = {
      {{arrays("a", x, tensor<int64_t>({0, -1}))}, "the label in row 1 is -1"},
      {{arrays("b", x, tensor<int64_t>({0, 1 << 30}))}, "save y as floats"},
      {{arrays("c", x, arange(3))}, "x has 2 rows, but y has the shape [3]"},
      {{arrays("d", x, zeros({2, 2}, DType::i64))}, "one integer class for each row"},
      {{arrays("e", zeros({0, 3}), arange(0))}, "at least one row"},
      {{good, arrays("f", x, tensor<int64_t>({0, 2}))}, "classes are 0 to 1"},
      {{good, arrays("g", zeros({2, 4}), arange(2))}, "the test data has rows of shape [4]"},
      {{good, "", "y"}, "--target"},
      {{path("lone.npy")}, "has x but no y"},
      {{path("")}, "neither x.npy nor train-images"},
      {{path("missing.csv")}, "No such file"},
      {{file("t.csv", "a,b\n1,\n2,3\n4,5\n")},
       "--target must name the column to predict: \"a\", \"b\""},
      {{path("t.csv"), good, "b"}, "--test-data must be one too"}};
  for (const auto& bad : cases) {
    EXPECT_TRUE(throws([&] { apps::load_source(bad.first); }, {bad.second}));
    EXPECT_THROW(apps::load_source(bad.first), InputError);
  }
}

TEST_F(DataCommands, PredictGivesClassesAsWrittenAndMatchesColumnsByName) {
  std::string table = "Id;Size;Colour;Note;Verdict\n";
  for (int row = 0; row < 120; ++row) {
    const bool red = row % 3 == 0;
    table += std::to_string(row) + ";" + std::to_string(row % 10) + ",5;" + (red ? "red" : "blue") +
             ";x;" +
             (red            ? "=HYPERLINK(1)"
              : row % 10 < 5 ? "Très, petit"
                             : "007") +
             "\n";
  }
  const Outcome trained = train({"--data", file("t.csv", table), "--target", "verdict", "--ignore",
                                 "id", "--ignore", "note", "--nproc", "2", "--json"});
  ASSERT_EQ(trained.code, 0) << trained;
  EXPECT_TRUE(contains(trained.err, {"96 rows to train on, 24 held out", "3 classes"}));
  EXPECT_EQ(trained.err.find("held out"), trained.err.rfind("held out")) << "one rank tells";

  const std::string rows = file("new.csv", "who,COLOUR,size\n@a,blue,1.5\nb,Red,3\nc,blue,8\n");
  EXPECT_EQ(lines_in(predict({"--data", rows}).out),
            (Lines{"Verdict", "\"Très, petit\"", "'=HYPERLINK(1)", "007"}));
  const Lines more = lines_in(predict({"--data", rows, "--keep", "who", "--probabilities"}).out);
  ASSERT_EQ(more.size(), 4u);
  EXPECT_EQ(more[0], "who,Verdict,p(007),p(=HYPERLINK(1)),\"p(Très, petit)\"");
  EXPECT_TRUE(more[1].starts_with("'@a,"));
  EXPECT_GT(std::stod(more[1].substr(more[1].rfind(',') + 1)), 0.9);

  expect_refusal({"--data", file("bad.csv", "size\n1\n")}, {"no column \"Colour\""});
  expect_refusal({"--data", file("bad.csv", "size,colour\n1,red\nbig,red\n")},
                 {"line 3", "\"big\""});
  expect_refusal({"--prompt", "hello"}, {"no gpt"});
  expect_refusal({}, {"--data FILE", "--prompt TEXT"});
}

TEST_F(DataCommands, PredictGivesNumbersInTheTargetsOwnScale) {
  std::string table = "area,price\n";
  for (int area = 30; area < 130; ++area)
    table += std::to_string(area) + "," + std::to_string(3000 * area + 50000) + "\n";
  const std::string data = file("t.csv", table);
  const Outcome trained =
      train({"--data", data, "--test-data", data, "--target", "price", "--steps", "2000"});
  ASSERT_EQ(trained.code, 0) << trained;
  EXPECT_TRUE(contains(trained.err, {"100 rows to train on"}));
  const Lines lines = lines_in(predict({"--data", file("new.csv", "area\n50\n100\n")}).out);
  ASSERT_EQ(lines.size(), 3u);
  EXPECT_EQ(lines[0], "price");
  EXPECT_NEAR(std::stod(lines[1]), 200000, 5000);
  EXPECT_NEAR(std::stod(lines[2]), 350000, 5000);
  expect_refusal({"--data", data, "--probabilities"}, {"predicts numbers"});
}

TEST_F(DataCommands, PredictTakesImagesInAnyFormat) {
  std::string pixels, labels;
  Lines expected = {"prediction"};
  for (int row = 0; row < 300; ++row) {
    for (int pixel = 0; pixel < 4; ++pixel) pixels += pixel == row % 3 ? '\xFF' : '\0';
    labels += static_cast<char>(row % 3);
    expected.push_back(std::to_string(row % 3));
  }
  const std::string images =
      file("train-images-idx3-ubyte.gz", gzipped(idx_bytes(8, {300, 2, 2}, pixels)));
  file("train-labels-idx1-ubyte", idx_bytes(8, {300}, labels));
  const Outcome trained = train({"--data", path("")});
  ASSERT_EQ(trained.code, 0) << trained;

  const Tensor flat = from_blob(pixels.data(), {300, 4}, DType::u8).to(DType::f32) / 255;
  save_npy(path("flat.npy"), flat);
  for (const std::string& data : {path(""), images, path("flat.npy"), arrays("a", flat, flat)})
    EXPECT_EQ(lines_in(predict({"--data", data}).out), expected) << data;
  expect_refusal({"--data", arrays("b", zeros({2, 5}), flat)}, {"[1, 2, 2]", "[5]"});
  expect_refusal({"--data", file("t.csv", "a\n1\n")}, {"not an IDX, npy or safetensors file"});
}

TEST_F(DataCommands, ARefusalComesWithWhatLedToIt) {
  const Outcome outcome =
      train({"--data", file("t.csv", "a,y\n1,07\n2,7\n3,07\n4,7\n"), "--target", "y"});
  EXPECT_TRUE(contains(outcome.err, {"--verbatim keeps spellings apart", "nothing to learn"}));
}

TEST_F(DataCommands, FineTuningKeepsTheSchemaOfItsStartingWeights) {
  const std::string start = fixture("runs_v1/mlp");
  const std::string rows = file("t.csv", "area,city,listed,kind\n900 ft,Oslo,2030-01-01,house\n");
  const Outcome trained = train({"--data", rows, "--init", start, "--width", "8"});
  ASSERT_EQ(trained.code, 0) << trained;
  EXPECT_EQ(read_file(path("run/schema.json")), read_file(start + "/schema.json"));
  const Outcome other = train({"--data", rows, "--init", start, "--target", "city", "--overwrite"});
  EXPECT_TRUE(contains(other.err, {"predicts \"kind\""}));

  expect_refusal({"--data", rows, "--tokens", "5"}, {"go with --prompt"});
  expect_refusal({"--prompt", "a", "--probabilities"}, {"go with --data"});
  std::filesystem::remove(path("run/schema.json"));
  expect_refusal({"--data", rows}, {"put its schema.json back"});
}

TEST_F(DataCommands, ARunLeavesSomeoneElsesSchemaAlone) {
  std::filesystem::create_directory(path("run"));
  const std::string theirs = file("run/schema.json", "{}");
  EXPECT_TRUE(contains(train({"--data", "synthetic"}).err, {"has a schema.json", "another --out"}));
  EXPECT_EQ(read_file(theirs), "{}");
}

TEST_F(DataCommands, ChannelsMayComeLast) {
  const Tensor images = randn({4, 3, 7, 9});
  const auto weights = [&](const std::string& name, const Tensor& x) {
    const Outcome trained = run({program("lockstep"), "train", "cnn", "--data",
                                 arrays(name + ".safetensors", x, arange(4)), "--out", path(name),
                                 "--channels", "2", "--width", "4", "--device", "cpu"});
    EXPECT_EQ(trained.code, 0) << trained;
    return load_safetensors(path(name + "/model.safetensors")).tensors;
  };
  const NamedTensors last = weights("last", images.permute({0, 2, 3, 1}));
  for (const auto& [name, value] : weights("first", images))
    EXPECT_TRUE(close(last[name], value)) << name;
}

TEST_F(DataCommands, SaysThatBytesAreNotScaled) {
  const Outcome trained = train({"--data", arrays("a", zeros({2, 4}, DType::u8), arange(2))});
  EXPECT_TRUE(contains(trained.err, {"x holds bytes", "/ 255"}));
}

// The first release wrote these folders and printed these answers. Never make them again.
TEST_F(DataCommands, RunsOfFormatVersionOneStillPredict) {
  const std::string runs = fixture("runs_v1");
  for (const auto& [model, rows] : {std::pair{"/mlp", "/rows.csv"}, {"/cnn", "/x.npy"}}) {
    const Outcome outcome = run({program("lockstep"), "predict", runs + model, "--data",
                                 runs + model + rows, "--probabilities"});
    const Lines lines = lines_in(outcome.out);
    const Lines expected = lines_in(read_file(runs + model + "/expected.csv"));
    ASSERT_EQ(lines.size(), expected.size()) << outcome;
    EXPECT_EQ(lines[0], expected[0]);
    const auto label = [](const std::string& line) { return line.substr(0, line.find(',')); };
    const auto last = [](const std::string& line) {
      return std::stod(line.substr(line.rfind(',') + 1));
    };
    for (size_t row = 1; row < lines.size(); ++row) {
      EXPECT_EQ(label(lines[row]), label(expected[row]));
      EXPECT_NEAR(last(lines[row]), last(expected[row]), 1e-4);
    }
  }
  const Outcome text = run({program("lockstep"), "predict", runs + "/gpt", "--prompt", "The ",
                            "--temperature", "0", "--tokens", "12"});
  EXPECT_EQ(text.out, read_file(runs + "/gpt/expected.txt")) << text;
}

TEST_F(DataCommands, AModelOfALaterFormatIsRefused) {
  Safetensors model = load_safetensors(fixture("runs_v1/cnn/model.safetensors"));
  model.metadata["model_version"] = "2";
  std::filesystem::create_directory(path("run"));
  save_safetensors(path("run/model.safetensors"), model.tensors, model.metadata);
  expect_refusal({"--data", fixture("runs_v1/cnn/x.npy")}, {"format version 2", "newer"});
}

}  // namespace
}  // namespace lockstep::test
