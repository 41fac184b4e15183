// The cost model: its sums on a trace with known times, its costs against the real plans, and the
// page's panel against the command.
#include <fmt/format.h>

#include "lockstep/dist/collectives/algorithms.h"
#include "tests/explain/commands.h"
#include "tests/explain/devtools.h"

namespace lockstep::test {
namespace {

using Json = nlohmann::json;

Json what_if(const TempDir& folder, const std::string& question) {
  return Json::parse(succeed({"lockstep", "explain", folder.path(), "--what-if", question}).out);
}

void train_traced(const TempDir& folder, const Args& flags) {
  Args command = {"lockstep", "train", "mlp",   "--data",      "synthetic", "--device",   "cpu",
                  "--steps",  "5",     "--out", folder.path(), "--trace",   folder.path()};
  command.insert(command.end(), flags.begin(), flags.end());
  succeed(command);
}

// Two machines 50 us apart, with 8 Gbit/s between them. Times are in milliseconds. A step loads
// for 1, runs forward for 3 and backward for 6, clips and updates for 1.5, and has 0.5 of other
// code. A bucket of 1 MB is ready half way through backward, and one of 0.5 MB at its end.
class KnownTrace : public testing::Test {
 protected:
  KnownTrace() {
    trace_toy(folder_.path(), 2, 1);
    trace_ = Json::parse(read_file(folder_ / "trace.json"));
    trace_["traceEvents"] = Json::array();
    trace_["lockstep"]["ranks"][1]["clock_error_ns"] = 50'000;
    add("phase", "loading", 0, 1);
    add("phase", "forward", 1, 4);
    add("phase", "backward", 4, 10.6);
    add("bucket", "bucket 0", 7, 9.9, 1'000'000);
    add("collective", "all_reduce", 7, 9.9, 1'000'000);  // Slow, since it is polled.
    add("bucket", "bucket 1", 10, 10.6, 500'000);
    add("collective", "all_reduce", 10, 10.6, 500'000);
    add("phase", "waiting", 10, 10.6);
    add("phase", "backward", 10.6, 11.1);
    add("phase", "optimizer", 11.1, 12.1);
    add("phase", "evaluating", 12.1, 50.1);
    add("phase", "forward", 13, 40);
    add("collective", "all_reduce", 41, 42, 64);
    add("step", "step", 0, 50.6);
  }

  // To each of three steps on both ranks.
  void add(const char* category, const char* name, double from, double to, int bytes = 0) {
    for (int i = 0; i < 6; ++i) {
      const int step = 1 + i / 2;
      trace_["traceEvents"].push_back(
          {{"name", name},
           {"cat", category},
           {"ph", "X"},
           {"pid", i % 2},
           {"ts", std::round(1e3 * (100 * step + from))},
           {"dur", std::round(1e3 * (to - from))},
           {"args", {{"step", step}, {"bytes", bytes}, {"method", "ring"}}}});
    }
    write_file(folder_ / "trace.json", trace_.dump());
  }

  double step_ms(const std::string& question) const {
    return what_if(folder_, question)["step_ms"];
  }

  void expect_refusal(const std::string& question, Phrases phrases) const {
    const Outcome outcome =
        run({program("lockstep"), "explain", folder_.path(), "--what-if", question});
    EXPECT_EQ(outcome.code, 2) << outcome;
    EXPECT_TRUE(contains(outcome.err, phrases));
  }

  const TempDir folder_;
  Json trace_;
};

TEST_F(KnownTrace, IsMeasuredAndPredictsItself) {
  const Json answer = what_if(folder_, "");
  EXPECT_EQ(answer["measured"],
            Json::parse(R"({"step_ms": 12.6, "ranks": 2, "gbit": 8, "latency_us": 50,
                                               "rows_ms": 10, "fixed_ms": 2})"));
  EXPECT_EQ(answer["step_ms"], 12.6);
  EXPECT_EQ(answer["calls"][0]["ready_ms"], 7);
  EXPECT_EQ(answer["calls"][1]["ready_ms"], 10);
  EXPECT_TRUE(contains(answer["assumptions"].dump(), {"This is a prediction", "No checkpoint"}));
  EXPECT_FALSE(std::filesystem::exists(folder_ / "report.html"));
}

TEST_F(KnownTrace, AnswersEachKey) {
  EXPECT_EQ(step_ms("ranks=1"), 22);
  // From 7 ms on the link is busy, for 4 hops and 1.5 MB.
  EXPECT_EQ(step_ms("gbit=1"), 7 + 0.2 + 12 + 2);
  EXPECT_EQ(step_ms("gbit = 1, latency-us=1000"), 7 + 4 + 12 + 2);
  // Half the work, and 1.5 times the bytes.
  EXPECT_EQ(step_ms("ranks=4,gbit=1,latency-us=1000"), 3.5 + 12 + 18 + 2);
  EXPECT_EQ(step_ms("ranks=4,gbit=1,latency-us=1000,algorithm=bcube"), 3.5 + 8 + 18 + 2);
  EXPECT_EQ(step_ms("ranks=4,gbit=1,latency-us=1000,batch=grows"), 7 + 12 + 18 + 2);
  // One bucket hides nothing. The first 125 kB are ready after an eighth of the first one's 3 ms.
  EXPECT_EQ(step_ms("gbit=1,latency-us=0,bucket-mb=25"), 10 + 12 + 2);
  EXPECT_EQ(step_ms(fmt::format("gbit=1,latency-us=0,bucket-mb={}", 125e3 / (1 << 20))),
            4.375 + 12 + 2);
}

TEST_F(KnownTrace, FindsWhereMoreRanksStopPaying) {
  // On a perfect link a step takes 20 / W + 2, which is within a tenth of its least from 82 on.
  const Json answer = what_if(folder_, "ranks=10,gbit=1e6,latency-us=0");
  EXPECT_NEAR(answer["speed_up"], 5.5, 1e-4);
  EXPECT_EQ(answer["enough_ranks"], 82);
  EXPECT_EQ(what_if(folder_, "gbit=0.1")["enough_ranks"], 1);
}

TEST_F(KnownTrace, CountsTheProgramsOwnCopyingByTheByte) {
  add("call", "moving data", 8, 8.5);
  add("send", "to rank", 7, 8.4, 1'000'000);
  add("receive", "from rank", 7, 8.4, 1'000'000);
  EXPECT_EQ(step_ms("ranks=1"), 2 * 9.5 + 2);
  EXPECT_EQ(step_ms("gbit=1000,latency-us=0"), 9.5 + 0.75 + 2);
}

TEST_F(KnownTrace, MakesOneHopForEachPollUnlessAThreadMovesTheData) {
  add("call", "moving data", 9, 9.5);
  add("send", "to rank", 7, 9.4, 1'000'000);
  add("receive", "from rank", 7, 9.4, 1'000'000);
  // Two hops need 4 ms of work, and 2.5 are left: 5/8 of the bucket are copied, and 3/8 awaited.
  EXPECT_EQ(step_ms("gbit=8,latency-us=0"), 9.5 + 0.5 * 5 / 8 + 3.0 / 8 + 0.5 + 2);
  add("send", "to rank", 7, 8, 1'000'000);
  add("receive", "from rank", 7, 8, 1'000'000);
  EXPECT_EQ(step_ms("gbit=8,latency-us=0"), 9.5 + 0.25 + 0.5 + 2);
}

TEST_F(KnownTrace, StandsStillForACallThatTheProgramWaitsIn) {
  add("call", "waiting", 2, 2.3);
  add("collective", "all_gather", 2, 2.3, 500'000);
  EXPECT_DOUBLE_EQ(step_ms("gbit=1,latency-us=0"), 6.7 + 2 + 12 + 2);
}

TEST_F(KnownTrace, WorksOnBesideACallThatOutlastsTheWait) {
  add("call", "waiting", 2, 2.3);
  add("collective", "all_gather", 2.2, 3, 500'000);
  EXPECT_DOUBLE_EQ(step_ms("gbit=1,latency-us=0"), 6.7 + 12 + 2);
}

TEST_F(KnownTrace, KnowsThatAutoExchangesDirectlyBetweenTwoMachines) {
  for (Json& event : trace_["traceEvents"]) event["args"]["method"] = "direct";
  write_file(folder_ / "trace.json", trace_.dump());
  EXPECT_EQ(step_ms("ranks=16"), step_ms("ranks=16,algorithm=direct"));
  trace_["lockstep"]["ranks"][1]["host"] = "another";
  write_file(folder_ / "trace.json", trace_.dump());
  EXPECT_EQ(step_ms("ranks=16"), step_ms("ranks=16,algorithm=auto"));
}

TEST_F(KnownTrace, TakesTheBandwidthFromAShortCallIfTheLongOnesWerePolled) {
  add("collective", "all_gather", 2, 2.07, 200'000);  // 100 kB in 20 us, after the latency.
  EXPECT_EQ(what_if(folder_, "")["gbit"], 40);
}

TEST_F(KnownTrace, RefusesBadQuestionsAndTracesThatCannotAnswer) {
  expect_refusal("ranks=1025", {"ranks must be from 1 to 1024, but got 1025"});
  expect_refusal("ranks=2,ranks=3", {"ranks is given twice"});
  expect_refusal("gbit=0", {"gbit must be from 1e-06"});
  expect_refusal("gbit=2,5", {"pairs such as", "\"5\""});
  expect_refusal("latency-us=nan", {"latency-us needs a finite number"});
  expect_refusal("bucket-mb=0.0001", {"1.43 MiB", "at most 1024 buckets"});
  expect_refusal("algorithm=tree", {"halving-doubling", "\"tree\""});
  expect_refusal("batch=64", {"same or grows"});
  expect_refusal("gpus=8", {"gpus is not a key", "latency-us"});

  trace_["lockstep"]["ranks"][0]["device"] = "cuda:0";
  write_file(folder_ / "trace.json", trace_.dump());
  expect_refusal("ranks=8", {"only the time to queue"});
  succeed({"lockstep", "bench", "allreduce", "--device", "cpu", "--bytes", "64", "--seconds",
           "0.01", "--trace", folder_.path()});
  expect_refusal("ranks=8", {"needs a training step"});
  trace_toy(folder_.path(), 1, 3);
  expect_refusal("ranks=8", {"--nproc 2"});
  std::filesystem::remove(folder_ / "trace.json");
  write_file(folder_ / "metrics.jsonl", "{\"step\": 1, \"loss\": 2}\n");
  expect_refusal("ranks=8", {"needs a trace", "--trace"});
}

// The model cannot call the library's plans, so it is held against them here.
TEST_F(KnownTrace, CostsWhatTheRealPlansDo) {
  using namespace dist::detail;
  using enum dist::Algorithm;
  for (const dist::Algorithm algorithm : {automatic, ring, halving_doubling, direct, bcube}) {
    for (const int ranks : {2, 3, 7, 8, 12, 45}) {
      for (const char* bucket_mb : {"0.00390625", "0.125", "1.25"}) {
        const std::string question = fmt::format("ranks={},algorithm={},bucket-mb={}", ranks,
                                                 to_string(algorithm), bucket_mb);
        const Json call = what_if(folder_, question)["calls"][0];
        const Tensor data = empty({call["bytes"].get<int64_t>() / 4});
        Plan plan(0, ranks);
        plan_call(plan, {{1, data.numel(), 0, Op::all_reduce}, {}, data, data}, algorithm);

        int hops = 0, round = -1;
        double sent = 0;
        for (const Step& step : plan.steps) {
          hops += std::exchange(round, step.round) != step.round && step.peer >= 0;
          // What is handed to rank 0 before it can begin also takes its link's time.
          const bool is_handed_over = &step == &plan.steps[0];
          if (step.kind == Step::Kind::send || is_handed_over)
            sent += static_cast<double>(step.slice.bytes());
        }
        EXPECT_EQ(call["algorithm"], plan.method) << question;
        EXPECT_EQ(call["hops"], hops) << question;
        EXPECT_NEAR(call["link_bytes"], sent, 0.005 * sent) << question;
      }
    }
  }
}

TEST(WhatIf, TakesBucketsAlgorithmAndRowsFromARealRun) {
  const TempDir folder;
  train_traced(folder,
               {"--nproc", "3", "--batch", "30", "--algorithm", "bcube", "--bucket-mb", "0.01"});
  const Json answer = what_if(folder, "ranks=30");
  EXPECT_EQ(answer["algorithm"], "bcube");
  EXPECT_EQ(answer["measured"]["rows"], 30);
  EXPECT_GT(answer["measured"]["latency_us"], 0);
  ASSERT_GE(answer["calls"].size(), 3);
  double bytes = 0;
  for (const Json& call : answer["calls"]) bytes += call["bytes"].get<double>();
  EXPECT_NEAR(bytes, 4 * 669'706, 4096);
  EXPECT_LT(answer["calls"].front()["ready_ms"], answer["calls"].back()["ready_ms"]);
  // A rank cannot have less than a row.
  EXPECT_GT(what_if(folder, "ranks=29")["computing_ms"], answer["computing_ms"]);
  EXPECT_EQ(what_if(folder, "ranks=500")["computing_ms"], answer["computing_ms"]);

  write_file(folder / "checkpoint.safetensors", "damaged");
  EXPECT_FALSE(what_if(folder, "")["measured"].contains("rows"));
}

TEST(WhatIf, SharesOutExactModesMicroBatchesWhole) {
  const TempDir folder;
  train_traced(folder, {"--nproc", "2", "--batch", "32", "--micro-batch", "8", "--exact"});
  const Json answer = what_if(folder, "ranks=4");
  double sent = 0;
  for (const Json& call : answer["calls"]) sent += call["link_bytes"].get<double>();
  EXPECT_NEAR(sent, 2 * 0.75 * 4 * 669'706, 40'000);
  EXPECT_EQ(what_if(folder, "ranks=3")["computing_ms"], what_if(folder, "ranks=2")["computing_ms"]);
  EXPECT_EQ(what_if(folder, "ranks=32")["computing_ms"], answer["computing_ms"]);
}

class Panel : public testing::Test {
 protected:
  void SetUp() override {
    if (!chromium_) GTEST_SKIP() << "chromium is not installed";
  }
  void TearDown() override {
    if (!tab_) return;
    EXPECT_EQ(tab_->value_of("navigator.onLine"), false);
    EXPECT_EQ(tab_->count("Network.requestWillBeSent"), 1);  // The file itself.
    EXPECT_EQ(tab_->count("Runtime.exceptionThrown"), 0);
  }

  void open_report(const Args& flags) {
    train_traced(folder_, flags);
    succeed({"lockstep", "explain", folder_.path()});
    tab_.emplace(*chromium_, folder_ / "report.html");
  }

  void tab_to(const std::string& id) {
    for (int presses = 0; tab_->value_of("document.activeElement.id") != id; ++presses) {
      ASSERT_LT(presses, 30) << id << " cannot be reached";
      tab_->press("Tab");
    }
  }

  // Asks the command what the panel shows, expects the same numbers, and returns the question.
  std::string compare_with_command() {
    const std::string line = tab_->value_of("byId('question').textContent");
    const std::string question = line.substr(line.rfind(' ') + 1);
    const Json answer = what_if(folder_, question);
    const auto shown = [&](const char* key) {
      return tab_->value_of(fmt::format("Number(byId('predicted').dataset.{})", key));
    };
    EXPECT_NEAR(shown("stepMs"), answer["step_ms"], 1e-6) << question;
    EXPECT_NEAR(shown("speedUp"), answer["speed_up"], 1e-6) << question;
    EXPECT_EQ(shown("enoughRanks"), answer["enough_ranks"]) << question;
    const std::string in_words =
        tab_->value_of(fmt::format("timeText({} * 1e3)", shown("stepMs").dump()));
    EXPECT_TRUE(contains(tab_->value_of("byId('predicted').innerText").get<std::string>(),
                         {"Predicted: " + in_words}));
    EXPECT_EQ(tab_->value_of(
                  "document.querySelectorAll('#predicted-step .row:nth-child(2) .bar').length"),
              answer["calls"].size());
    EXPECT_EQ(tab_->value_of("document.querySelector('#speed-up polyline').points.length"), 1024);
    return question;
  }

  // Each key must change the question.
  std::string press_on(const std::string& id, const Args& keys) {
    tab_to(id);
    std::string question = compare_with_command();
    for (const std::string& key : keys) {
      tab_->press(key);
      const std::string before = std::exchange(question, compare_with_command());
      EXPECT_NE(question, before) << key << " on " << id;
    }
    return question;
  }

  const std::optional<std::string> chromium_ = find_tool("chromium");
  const TempDir folder_;
  std::optional<Tab> tab_;
};

TEST_F(Panel, WorksByKeyboardAndAgreesWithTheCommand) {
  open_report({"--nproc", "2"});
  const std::string traced = compare_with_command();
  EXPECT_EQ(what_if(folder_, traced), what_if(folder_, ""));
  EXPECT_TRUE(
      contains(press_on("if-ranks", {"Home", "ArrowRight", "ArrowRight", "End"}), {"ranks=1024"}));
  EXPECT_TRUE(contains(press_on("if-ranks", {"ArrowLeft"}), {"ranks=768"}));
  EXPECT_TRUE(contains(press_on("if-gbit", {"End", "ArrowLeft"}), {"gbit=400"}));
  EXPECT_TRUE(contains(press_on("if-latency_us", {"Home", "ArrowRight"}), {"latency-us="}));
  EXPECT_TRUE(contains(press_on("if-bucket_mb", {"ArrowRight", "End", "ArrowLeft", "ArrowLeft"}),
                       {"bucket-mb=1,"}));
  EXPECT_TRUE(contains(press_on("if-algorithm", Args(4, "ArrowDown")), {"algorithm=bcube"}));
  EXPECT_TRUE(contains(press_on("if-batch", {"ArrowDown"}), {"batch=grows"}));
  EXPECT_EQ(tab_->value_of("byId('if-gbit').ariaValueText"), "400 Gbit/s");
  EXPECT_EQ(press_on("if-reset", {"Enter"}), traced);
}

TEST_F(Panel, AgreesInExactMode) {
  open_report({"--nproc", "3", "--exact"});
  press_on("if-ranks", {"ArrowRight", "ArrowRight", "End"});
  press_on("if-gbit", {"End"});
}

}  // namespace
}  // namespace lockstep::test
