#include <csignal>
#include <nlohmann/json.hpp>
#include <set>

#include "lockstep/dist/profiler.h"
#include "lockstep/dist/trace/step_timer.h"
#include "tests/explain/commands.h"

namespace lockstep::test {
namespace {

using nlohmann::json;

struct TraceFile {
  explicit TraceFile(const TempDir& folder)
      : whole(json::parse(read_file(folder / "trace.json"))) {}

  std::vector<json> slices(std::string_view category = "") const {
    std::vector<json> found;
    for (const json& event : whole["traceEvents"]) {
      if (event["ph"] == "X" && (category.empty() || event["cat"] == category))
        found.push_back(event);
    }
    return found;
  }
  const json& job() const { return whole["lockstep"]; }

  const json whole;
};

int64_t begin_ns_of(const json& slice) { return std::llround(1e3 * slice["ts"].get<double>()); }
int64_t end_ns_of(const json& slice) {
  return begin_ns_of(slice) + std::llround(1e3 * slice["dur"].get<double>());
}

void expect_nesting(const TraceFile& trace) {
  std::map<std::pair<int, int>, std::vector<int64_t>> open_ends;
  for (const json& slice : trace.slices()) {
    auto& ends = open_ends[{slice["pid"], slice["tid"]}];
    while (!ends.empty() && ends.back() <= begin_ns_of(slice)) ends.pop_back();
    ASSERT_TRUE(ends.empty() || end_ns_of(slice) <= ends.back()) << slice;
    ends.push_back(end_ns_of(slice));
  }
}

// No rank can finish an all-reduce before every other has begun it.
void expect_one_clock(const TraceFile& trace) {
  int64_t allowed = 0;
  for (const json& rank : trace.job()["ranks"]) allowed += rank["clock_error_ns"].get<int64_t>();
  std::map<int64_t, std::vector<json>> by_sequence;
  for (const json& slice : trace.slices("collective")) {
    if (slice["name"] == "all_reduce") by_sequence[slice["args"]["sequence"]].push_back(slice);
  }
  ASSERT_FALSE(by_sequence.empty());
  for (const auto& [sequence, slices] : by_sequence) {
    for (const json& a : slices) {
      for (const json& b : slices) EXPECT_LE(begin_ns_of(a), end_ns_of(b) + allowed) << a << b;
    }
  }
}

TEST(Trace, HoldsEveryPartOfAStepOnEveryRank) {
  for (const char* progress : {"caller", "thread"}) {
    const TempDir folder;
    const Outcome outcome =
        succeed({"lockstep", "train", "mlp", "--data", "synthetic", "--steps", "3", "--nproc", "3",
                 "--device", "cpu", "--out", folder.path(), "--trace", folder.path()},
                {{"LOCKSTEP_PROGRESS", progress}});
    EXPECT_TRUE(contains(outcome.err,
                         {"per step, over 3 steps", "transferring", "slowest is rank", "hidden"}));
    const TraceFile trace(folder);
    std::set<std::pair<int, std::string>> seen;
    for (const json& slice : trace.slices()) {
      if (slice["args"]["step"] == 2) seen.emplace(slice["pid"], slice["name"]);
    }
    for (int rank = 0; rank < 3; ++rank) {
      const std::string send = "to rank " + std::to_string((rank + 1) % 3);
      for (const char* name : {"step 2", "loading", "forward", "backward", "optimizer", "bucket 0",
                               "bucket 1", "all_reduce", send.c_str()}) {
        EXPECT_TRUE(seen.contains({rank, name})) << name << " on rank " << rank;
      }
      // A ring sends 2 (W - 1) / W of the gradients, and adds half as many.
      const json& totals = trace.job()["ranks"][rank];
      EXPECT_NEAR(totals["bytes_sent"], 669706 * 4 * 4 / 3.0, 2000);
      EXPECT_NEAR(totals["additions"], 669706 * 2 / 3.0, 250);
    }
    expect_nesting(trace);
    expect_one_clock(trace);
  }
}

TEST(Trace, KeepsTheStartAndTheEndOfALongRun) {
  const TempDir folder;
  trace_toy(folder.path(), 1, 30000);
  const TraceFile trace(folder);
  const std::vector<json> steps = trace.slices("step");
  EXPECT_LT(std::filesystem::file_size(folder / "trace.json"), 4u << 20);
  EXPECT_EQ(steps.front()["name"], "step 1");
  EXPECT_EQ(steps.back()["name"], "step 30000");
  EXPECT_EQ(trace.job()["steps"], 30000);
  EXPECT_GT(trace.job()["ranks"][0]["dropped"], 0);
}

TEST(Trace, DoesNotChargeItsOwnWritingToTheProgram) {
  const TempDir folder;
  succeed({"lesson3_ring", "--device", "cpu", "--trace", folder.path()});
  const TraceFile trace(folder);
  std::map<int, int64_t> last_end_ns;
  for (const json& slice : trace.slices()) {
    last_end_ns[slice["pid"]] = std::max(last_end_ns[slice["pid"]], end_ns_of(slice));
  }
  ASSERT_EQ(last_end_ns.size(), 4u);
  for (const auto& [rank, end_ns] : last_end_ns) {
    double seconds = 0;
    for (const char* part : {"loading", "computing", "transferring", "waiting", "other"}) {
      seconds += trace.job()["ranks"][rank][part].get<double>();
    }
    EXPECT_LE(seconds * 1e9, end_ns) << "rank " << rank;
  }
}

// Otherwise a rank with more micro-batches than the rest is blamed for the program's own code.
TEST(Trace, CountsExactModesSumsAsPartOfBackward) {
  const TempDir folder;
  succeed({"lockstep", "train", "toy", "--data", "synthetic", "--steps", "1", "--exact", "--device",
           "cpu", "--out", folder.path(), "--trace", folder.path()});
  std::map<std::string, int> counts;
  for (const json& slice : TraceFile(folder).slices("phase")) ++counts[slice["name"]];
  EXPECT_EQ(counts["forward"], 8);
  EXPECT_EQ(counts["backward"], 2 * 8 + 1);  // Each pass, a span around it and its sum; the norm.
}

TEST(Trace, AlignsARankWithAnotherClockAndNoSharedFolder) {
  const Args shifted = {"unshare", "-Ur", "--time", "--monotonic", "5000", "--fork"};
  const auto in_other_time = [&](const std::string& name) {
    Args command = shifted;
    command.push_back(name);
    return command;
  };
  if (!find_tool("unshare") || run(in_other_time("true")).code != 0) {
    GTEST_SKIP() << "this system gives no time namespace";
  }
  const TempDir folder, elsewhere;
  const FreePort port;
  Process first({program("toy_ddp")}, rank_env(0, 2, port, {{"LOCKSTEP_TRACE", folder.path()}}));
  Process second(in_other_time(program("toy_ddp")),
                 rank_env(1, 2, port, {{"LOCKSTEP_TRACE", elsewhere / "unused"}}));
  ASSERT_EQ(first.wait().code, 0) << first.err();
  ASSERT_EQ(second.wait().code, 0) << second.err();
  const TraceFile trace(folder);
  const json& rank = trace.job()["ranks"][1];
  EXPECT_NEAR(rank["clock_offset_ns"], -5000e9, rank["clock_error_ns"]);
  EXPECT_TRUE(std::filesystem::is_empty(elsewhere.path()));
  expect_one_clock(trace);
}

TEST(Trace, ChangesNothingIfOnlySomeRanksWantIt) {
  for (const int traced : {0, 1}) {
    const TempDir folder;
    const FreePort port;
    const Env wanted = {{"LOCKSTEP_TRACE", folder.path()}};
    Process with({program("toy_ddp")}, rank_env(traced, 2, port, wanted));
    Process without({program("toy_ddp")}, rank_env(1 - traced, 2, port));
    EXPECT_EQ(without.wait().code, 0) << without.err();
    EXPECT_EQ(with.wait().code, 0) << with.err();
    EXPECT_TRUE(contains(with.err(), {traced == 0 ? "without rank 1" : "rank 1 is not traced"}));
  }
}

TEST(Trace, SurvivesADeadOrFrozenRankAndLeavesItsErrorAlone) {
  for (const int signal : {SIGKILL, SIGSTOP}) {
    const TempDir folder;
    Ranks ranks(
        2, {program("lockstep"), "train", "toy", "--data", "synthetic", "--steps", "1000000000",
            "--out", folder.path(), "--trace", folder.path(), "--timeout", "3"});
    ASSERT_TRUE(ranks[0].wait_for_output("steps of"));
    ranks[1].signal(signal);
    const Outcome outcome = ranks[0].wait();
    EXPECT_EQ(outcome.code, 1) << outcome;
    const char* cause = signal == SIGKILL ? "died" : "no sign of life";
    EXPECT_TRUE(contains(outcome.err, {cause, "trace.json, without rank 1"}));
    EXPECT_TRUE(contains(TraceFile(folder).job()["failure"].get<std::string>(), {"rank 1", cause}));
    succeed({"lockstep", "explain", folder.path()});
  }
}

TEST(Trace, OutlastsACommandThatIsRefused) {
  const TempDir folder;
  Args train = {program("lockstep"), "train",   "toy",         "--data",  "synthetic",
                "--steps",           "2",       "--nproc",     "2",       "--out",
                folder.path(),       "--trace", folder.path(), "--resume"};
  ASSERT_EQ(run(train).code, 0);
  const std::string before = read_file(folder / "trace.json");
  train.insert(train.end(), {"--batch", "7"});
  const Outcome outcome = run(train);
  EXPECT_EQ(outcome.code, 2) << outcome;
  EXPECT_TRUE(contains(outcome.err, {"batch size", "left as it was"}));
  EXPECT_EQ(read_file(folder / "trace.json"), before);
}

TEST(Trace, RefusesAFolderThatCannotBeMade) {
  const TempDir folder;
  write_file(folder / "file", "");
  const Outcome outcome = run({program("toy_ddp"), "--trace", folder / "file/below"});
  EXPECT_EQ(outcome.code, 2) << outcome;
  EXPECT_TRUE(contains(outcome.err, {"cannot write a trace in", "file/below"}));
}

// Two steps in which the ranks take turns to be 4 ms late for a transfer of 1 ms out of 4.
TEST(Profile, TellsWaitingFromTransferringStepByStep) {
  constexpr int64_t kMs = 1'000'000;
  const dist::detail::Times total{.elapsed = 30 * kMs, .computing = 24 * kMs, .exposed = 6 * kMs};
  const dist::detail::RankTimes::Sample late{kMs, 4 * kMs}, early{5 * kMs, 8 * kMs};
  dist::GroupInfo info;
  info.settings.world_size = 2;
  info.progress = dist::Progress::thread;
  const dist::Profile profile = dist::detail::diagnose(
      {{0, {2, total, {late, early}}}, {1, {2, total, {early, late}}}}, info);
  for (const dist::Profile::Rank& rank : profile.ranks) {
    EXPECT_NEAR(rank.transferring, 0.001, 1e-9);
    EXPECT_NEAR(rank.waiting, 0.002, 1e-9);
    EXPECT_NEAR(rank.computing, 0.012, 1e-9);
  }
  EXPECT_NEAR(profile.hidden.value_or(0), 0.75, 1e-9);
  EXPECT_TRUE(contains(to_string(profile), {"keep pace", "75% of it is hidden"}));
}

}  // namespace
}  // namespace lockstep::test
