#include "tests/explain/commands.h"

namespace lockstep::test {
namespace {

std::string with_replacement(std::string text, std::string_view old, std::string_view fresh) {
  const size_t at = text.find(old);
  EXPECT_NE(at, std::string::npos) << old;
  return at == std::string::npos ? text : text.replace(at, old.size(), fresh);
}

class Browser : public testing::Test {
 protected:
  void SetUp() override {
    if (!chromium_) GTEST_SKIP() << "chromium is not installed";
  }

  // What visitor.js saw on the folder's page.
  std::string visit(int width = 1280, bool plays = true) const {
    succeed({"lockstep", "explain", folder_.path()});
    const std::string page = with_replacement(
        read_file(folder_ / "report.html"), "<body>",
        "<body><script>const pageErrors = []; onerror = (text) => pageErrors.push(text)</script>");
    const std::string visitor = read_file(LOCKSTEP_SOURCE_DIR "/tests/explain/visitor.js");
    write_file(folder_ / "visited.html", page + "<script>const plays = " +
                                             (plays ? "true;" : "false;") + visitor + "</script>");
    const Outcome outcome =
        run({*chromium_, "--headless", "--no-sandbox", "--disable-gpu", "--no-first-run",
             "--disable-background-networking", "--disable-component-update",
             "--host-resolver-rules=MAP * ~NOTFOUND",
             "--user-data-dir=" + (folder_ / "profile").string(),
             "--window-size=" + std::to_string(width) + ",900", "--dump-dom",
             "file://" + (folder_ / "visited.html").string()});
    EXPECT_TRUE(
        contains(outcome.out, {"errors: 0", "overflows: false", "injected: 0", "cut labels: 0"}))
        << outcome.out << outcome.err;
    return outcome.out;
  }

  void edit_trace(std::string_view old, std::string_view fresh) const {
    write_file(folder_ / "trace.json",
               with_replacement(read_file(folder_ / "trace.json"), old, fresh));
  }

  const std::optional<std::string> chromium_ = find_tool("chromium");
  const TempDir folder_;
};

TEST_F(Browser, BlamesTheLoaderThatIs50MillisecondsLate) {
  const Outcome outcome = succeed({"lesson7_failures", "slow", "--trace", folder_.path()});
  EXPECT_TRUE(contains(outcome.out, {"The slowest is rank 1, because of loading"}));
  EXPECT_TRUE(
      contains(visit(), {"first finding: The slowest is rank 1, because of loading",
                         "timeline rows: 3", "by round: 2 clicks, 3 of 3 chunks finished"}));
}

TEST_F(Browser, StepsThroughTheRing) {
  trace_toy(folder_.path(), 4, 3, {{"LOCKSTEP_ALGORITHM", "ring"}});
  EXPECT_TRUE(contains(
      visit(400),
      {"by chunk: 24 clicks, 16 of 16", "back: 24 clicks, 0 of 16", "by round: 6 clicks, 16 of 16",
       "every rank holds the whole sum", "sections: timeline,reduction,times,ranks,prediction."}));
}

TEST_F(Browser, StepsThroughHalvingAndDoublingWithAnOddRank) {
  trace_toy(folder_.path(), 5, 3, {{"LOCKSTEP_ALGORITHM", "halving-doubling"}});
  EXPECT_TRUE(contains(visit(), {"by chunk: 18 clicks, 20 of 20", "by round: 6 clicks"}));
}

TEST_F(Browser, StepsThroughBcubesGroupsOfThree) {
  trace_toy(folder_.path(), 9, 3, {{"LOCKSTEP_ALGORITHM", "bcube"}});
  // In each hop every rank receives twice, and in the first two it then adds.
  EXPECT_TRUE(contains(visit(),
                       {"by chunk: 90 clicks, 81 of 81", "by round: 4 clicks", "stand in a grid"}));
}

TEST_F(Browser, CutsNoLabelAtAnyWidth) {
  succeed({"lockstep", "train", "mlp", "--data", "synthetic", "--device", "cpu", "--steps", "4",
           "--nproc", "11", "--algorithm", "ring", "--out", folder_.path(), "--trace",
           folder_.path()});
  write_file(folder_ / "metrics.jsonl",
             "{\"step\": 1, \"loss\": -2e-7}\n{\"step\": 1000000, \"loss\": -1e-7}\n");
  for (const int width : {500, 800, 1280})
    EXPECT_TRUE(contains(visit(width, /*plays=*/false), {"timeline rows: 11"}));
}

TEST_F(Browser, SaysWhyOneRankGivesNoPrediction) {
  trace_toy(folder_.path(), 1, 3);
  EXPECT_TRUE(contains(visit(), {"There is none for this run", "Run again with --nproc 2"}));
}

TEST_F(Browser, DrawsTheLossFromMetricsAlone) {
  succeed({"lockstep", "train", "toy", "--data", "synthetic", "--steps", "700", "--out",
           folder_.path()});
  EXPECT_TRUE(contains(visit(400), {"sections: loss.", "700 steps", "There is no trace"}));
}

TEST_F(Browser, ShowsOnlyBucketsUnderAnEngineAndKeepsTextAsText) {
  trace_toy(folder_.path(), 2, 1);
  edit_trace(R"("backend":"shm")", R"("backend":"nccl")");
  edit_trace(R"("contexts":[])", R"("contexts":[3])");
  edit_trace(R"("host":")", R"("host":"<!--<script><b>bold</b>)");
  edit_trace(R"("failure":")", R"("failure":"</script><img src=x>)");
  EXPECT_TRUE(contains(visit(), {"NCCL is handed these buckets, and it hides the rest", "bucket 0",
                                 "and so memory, on GPU 3", "&lt;/script&gt;&lt;img src=x&gt;",
                                 "&lt;b&gt;bold&lt;/b&gt;"}));
}

void expect_explain_refuses(const char* name, const std::string& contents, Phrases phrases) {
  const TempDir folder;
  write_file(folder / name, contents);
  const Outcome outcome = run({program("lockstep"), "explain", folder.path()});
  EXPECT_EQ(outcome.code, 2) << outcome;
  EXPECT_TRUE(contains(outcome.err, phrases));
  EXPECT_FALSE(std::filesystem::exists(folder / "report.html"));
}

TEST(Explain, RefusesABadTrace) {
  const TempDir source;
  trace_toy(source.path(), 2, 1);
  const std::string good = read_file(source / "trace.json");
  const auto edited = [&](const char* old, const char* fresh) {
    return with_replacement(good, old, fresh);
  };
  for (const size_t length : {size_t{0}, good.size() / 3, good.size() - 3}) {
    expect_explain_refuses("trace.json", good.substr(0, length), {"trace.json is cut short"});
  }
  expect_explain_refuses("trace.json", "\xff\xfe", {"is not JSON"});
  expect_explain_refuses("trace.json", std::string(100000, '['), {"nested too deeply"});
  expect_explain_refuses("trace.json", R"({"traceEvents":[]})", {"\"lockstep\" is missing"});
  expect_explain_refuses("trace.json", edited(R"("format":1)", R"("format":2)"), {"format 2"});
  expect_explain_refuses("trace.json", edited(R"("peer":1)", R"("peer":7)"), {"names rank 7"});
  expect_explain_refuses("trace.json", edited(R"("dur":)", R"("dur":-)"), {"\"dur\" cannot be"});
}

TEST(Explain, RefusesBadMetricsButNotAnUnfinishedLastLine) {
  const std::string line = "{\"step\": 1, \"loss\": 2}\n";
  expect_explain_refuses("other.txt", "", {"holds no trace.json", "metrics.jsonl"});
  expect_explain_refuses("metrics.jsonl", line + "loss 3\n", {"metrics.jsonl, line 2"});
  expect_explain_refuses("metrics.jsonl", line + line, {"step 1 follows step 1"});
  expect_explain_refuses("metrics.jsonl", "{\"step\": 1, \"loss\": \"low\"}\n", {"not a number"});

  const TempDir folder;
  write_file(folder / "metrics.jsonl", line + "{\"step\": 2, \"loss\": null}\n{\"step\": 3, \"lo");
  EXPECT_TRUE(
      contains(succeed({"lockstep", "explain", folder.path()}).err, {"cut short in line 3"}));
}

}  // namespace
}  // namespace lockstep::test
