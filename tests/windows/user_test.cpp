// The zip's programs under Wine, as a user would run them, and beside Linux's. check.sh makes
// program() name the former.
#include <algorithm>
#include <csignal>
#include <cstdlib>

#include "tests/elastic/jobs.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

const std::string kOnLinux = LOCKSTEP_BINARY_DIR "/bin/lockstep";
const std::string kFashion = "/usr/share/datasets/fashion-mnist";

// As Windows writes it.
std::string with_drive(const fs::path& path) {
  std::string text = "Z:" + path.string();
  std::replace(text.begin(), text.end(), '/', '\\');
  return text;
}

class Windows : public testing::Test {
 protected:
  // Long enough to be interrupted, and with weights large enough to be mapped.
  static Args train(const std::string& lockstep, const std::string& out, const Args& more = {}) {
    return Args{lockstep,  "train", "mlp",     "--data", "synthetic", "--exact", "--dropout", "0.1",
                "--steps", "500",   "--batch", "32",     "--out",     out,       "--threads", "1"} +
           more;
  }

  static const fs::path& one_linux_process() {
    static const TempDir folder;
    static const Outcome outcome = run(train(kOnLinux, folder.path()));
    EXPECT_TRUE(succeeded(outcome));
    return folder.path();
  }

  // Gives the order to console.cpp once the run is under way.
  Outcome interrupt(const Args& flags, const std::string& order) const {
    const std::string executable = fs::path(windows_).replace_extension(".exe");
    Process console(Args{program("console"), folder_ / "order"} + train(executable, out_, flags));
    await_a_step();
    write_file(folder_ / "draft", order);
    fs::rename(folder_ / "draft", folder_ / "order");
    return console.wait();
  }

  void await_a_step() const {
    const fs::path metrics = out_ / "metrics.jsonl";
    EXPECT_TRUE(eventually([&] { return exists(metrics) && file_size(metrics) > 0; }));
  }

  void expect_resume_on(const std::string& lockstep) const {
    const Outcome resumed = run({lockstep, "train", "--resume", "--out", out_, "--nproc", "2"});
    EXPECT_TRUE(succeeded(resumed));
    EXPECT_TRUE(contains(resumed.err, {"Resuming"}));
    EXPECT_TRUE(same_run(out_, one_linux_process()));
  }

  const std::string windows_ = program("lockstep");
  const TempDir folder_;
  const fs::path out_ = folder_ / "実行 1";
};

// Ranks on two systems listen on every interface.
class WindowsInANamespace : public Windows {
 protected:
  void SetUp() override {
    if (std::getenv("WINDOWS_TEST_HAS_NETWORK") == nullptr)
      GTEST_SKIP() << "network namespaces cannot be made here";
  }
};

TEST_F(Windows, ToyDdpPrintsWhatLinuxDoes) {
  const Outcome outcome = run({program("toy_ddp"), "--nproc", "2"});
  EXPECT_TRUE(succeeded(outcome, {"through shared memory", "The replicas are identical.\n"}));
  const std::string on_linux = run({LOCKSTEP_BINARY_DIR "/bin/toy_ddp", "--nproc", "2"}).out;
  const size_t loss = on_linux.find("rank 1 on cpu");
  EXPECT_TRUE(contains(outcome.out, {on_linux.substr(loss, on_linux.find('\n', loss) + 1 - loss)}));
}

TEST_F(Windows, TrainsPredictsAndExplainsFashionMnist) {
  if (!fs::exists(kFashion)) GTEST_SKIP() << "Fashion-MNIST is not installed";
  ASSERT_TRUE(succeeded(run({windows_, "train", "mlp", "--data", with_drive(kFashion), "--nproc",
                             "2", "--steps", "300", "--trace", out_, "--out", with_drive(out_)}),
                        {"accuracy 8"}));
  const Args rows{out_, "--data", kFashion + "/t10k-images-idx3-ubyte.gz"};
  const Outcome predicted = run(Args{windows_, "predict"} + rows);
  EXPECT_EQ(occurrences(predicted.out, "\n"), 10001u) << predicted.err;
  EXPECT_TRUE(predicted.out == run(Args{kOnLinux, "predict"} + rows).out);
  EXPECT_TRUE(succeeded(run({windows_, "explain", with_drive(out_)}), {"report.html"}));
  EXPECT_TRUE(contains(read_file(out_ / "report.html"), {"</html>"}));
}

TEST_F(Windows, ReadsWhatExcelSavesInAFolderNamedInJapanese) {
  const fs::path folder = folder_ / "売上 データ";
  fs::create_directory(folder);
  std::string table = "幅,産地,等級\r\n";
  for (int row = 0; row < 200; ++row) {
    table += std::to_string(row % 20) + (row % 3 == 0 ? ",\"東京, 港\"" : ",大阪") +
             (row % 20 < 10 ? ",小\r\n" : ",大\r\n");
  }
  write_file(folder / "plain.csv", table);
  write_file(folder / "表.csv", "\xEF\xBB\xBF" + table);
  for (const char* encoding : {"CP932", "UTF-16"})
    write_file(folder / (encoding + std::string(".csv")),
               run({"iconv", "-f", "UTF-8", "-t", encoding, folder / "plain.csv"}).out);

  const auto predictions = [&](const std::string& lockstep, const Args& data) {
    EXPECT_TRUE(
        succeeded(run(Args{lockstep, "train", "mlp", "--target", "等級", "--exact", "--nproc", "2",
                           "--steps", "100", "--overwrite", "--out", folder / "結果"} +
                      data)));
    return run(Args{lockstep, "predict", folder / "結果"} + data).out;
  };
  const std::string expected = predictions(kOnLinux, {"--data", folder / "plain.csv"});
  EXPECT_TRUE(contains(expected, {"小", "大"}));
  EXPECT_EQ(predictions(windows_, {"--data", with_drive(folder / "表.csv")}), expected);
  EXPECT_EQ(predictions(windows_, {"--data", with_drive(folder / "UTF-16.csv")}), expected);
  EXPECT_EQ(
      predictions(windows_, {"--data", with_drive(folder / "CP932.csv"), "--encoding", "cp932"}),
      expected);
}

TEST_F(Windows, RanksMeetInAFileHoweverItsPathIsWritten) {
  fs::create_directory(out_);
  const std::string path = out_ / "meet";
  for (const std::string& url :
       {"file://Z:" + path, "file:///Z:" + path, "file://" + with_drive(path)}) {
    Ranks ranks(2, {program("toy_ddp"), "--init-method", url});
    EXPECT_TRUE(all_succeeded(ranks.wait())) << url;
    EXPECT_TRUE(fs::is_empty(out_)) << url;
  }
}

TEST_F(Windows, CtrlCSavesAndLinuxResumes) {
  EXPECT_TRUE(failed(interrupt({"--nproc", "2"}, "ctrl-c"), {"stopped by Ctrl-C"}, 130));
  expect_resume_on(kOnLinux);
}

TEST_F(Windows, AClosedConsoleSaves) {
  EXPECT_TRUE(failed(interrupt({"--nproc", "2"}, "close"), {"stopped by a closed console"}, 129));
  expect_resume_on(windows_);
}

TEST_F(Windows, ResumesWhatLinuxStopped) {
  Process first(train(kOnLinux, out_));
  await_a_step();
  first.signal(SIGINT);
  EXPECT_EQ(first.wait().code, 130);
  expect_resume_on(windows_);
}

TEST_F(Windows, AKilledRankIsNamed) {
  EXPECT_TRUE(failed(interrupt({"--nproc", "3", "--timeout", "0"}, "kill 2"),
                     {"rank 1 failed first: it was killed by another process"}, 137));
}

TEST_F(Windows, RanksWithoutALauncherNameAKilledOne) {
  for (const char* backend : {"tcp", "shm"}) {
    Ranks job(3, scenario({"loop", folder_ / "never"}),
              {{"LOCKSTEP_BACKEND", backend}, {"LOCKSTEP_TIMEOUT", "0"}});
    for (const int rank : {0, 1, 2}) ASSERT_TRUE(job[rank].wait_for_output("ready"));
    job[1].signal(SIGKILL);
    for (const int rank : {0, 2})
      EXPECT_TRUE(failed(job[rank].wait(), {"error: rank 1 (pid", "died"}));
  }
}

// The console waits for the ranks too, and these would train for hours.
TEST_F(Windows, AKilledLauncherLeavesNoRank) {
  EXPECT_EQ(interrupt({"--nproc", "2", "--steps", "10000000"}, "kill 0").code, 1);
}

TEST_F(Windows, AnElasticJobCarriesOnWithoutRankZero) {
  const Outcome outcome = interrupt({"--nproc", "3", "--elastic"}, "kill 1");
  EXPECT_TRUE(succeeded(outcome));
  EXPECT_TRUE(contains(outcome.err, {"2 ranks"}));
  EXPECT_TRUE(same_run(out_, one_linux_process()));
}

TEST_F(Windows, ASuccessorReplacesTheFilesThatAFrozenRankZeroHasOpen) {
  ElasticJob job(train(windows_, out_), {{"LOCKSTEP_TIMEOUT", "5"}});
  job.start(3);
  await_a_step();
  job[0].signal(SIGSTOP);
  EXPECT_TRUE(all_succeeded({job[1].wait(), job[2].wait()})) << job.log();
  EXPECT_TRUE(same_run(out_, one_linux_process()));
}

TEST_F(Windows, ResumesOnAServersShareFromAnotherFolder) {
  const fs::path server = fs::path(std::getenv("WINEPREFIX")) / "dosdevices/unc/server";
  fs::create_directories(server);
  fs::create_directory_symlink(folder_.path(), server / "share");
  const std::string out = R"(\\server\share\run)";
  ASSERT_TRUE(succeeded(run({windows_, "train", "toy", "--data", "synthetic", "--steps", "3",
                             "--out", out, "--trace", out})));
  EXPECT_TRUE(exists(folder_ / "run/trace.json"));
  EXPECT_TRUE(succeeded(
      run({"env", "-C", server, windows_, "train", "--resume", "--steps", "5", "--out", out})));
  EXPECT_EQ(occurrences(read_file(folder_ / "run/metrics.jsonl"), "\n"), 5u);
}

TEST_F(WindowsInANamespace, ALocalJobListensOnLoopbackOnly) {
  const Process job(train(windows_, out_, {"--nproc", "2", "--elastic", "--steps", "10000000"}));
  await_a_step();
  const Outcome listeners =
      run({"ss", "--listening", "--tcp", "--udp", "--numeric", "--no-header"});
  EXPECT_GT(occurrences(listeners.out, "\n"), 0u);
  EXPECT_EQ(occurrences(listeners.out, " 127.0.0.1:"), occurrences(listeners.out, "\n"))
      << listeners;
}

TEST_F(WindowsInANamespace, TrainsInOneJobWithLinuxToTheBytesOfOneProcess) {
  for (const int windows_rank : {0, 1}) {
    const FreePort port;
    for (const std::string& url :
         {"tcp://10.0.0.1:" + port.text(), "file://" + (folder_ / "meet").string()}) {
      std::deque<Process> ranks;
      for (const int rank : {0, 1}) {
        ranks.emplace_back(train(rank == windows_rank ? windows_ : kOnLinux, out_,
                                 {"--overwrite", "--init-method", url}),
                           Env{{"RANK", std::to_string(rank)}, {"WORLD_SIZE", "2"}});
      }
      for (Process& rank : ranks) ASSERT_TRUE(succeeded(rank.wait())) << url;
      EXPECT_TRUE(same_run(out_, one_linux_process())) << url << ", rank " << windows_rank;
    }
  }
}

TEST_F(WindowsInANamespace, JoinsAJobOfLinuxAndFinishesItAlone) {
  const FreePort port;
  const Args flags{"--elastic", "--min-ranks", "1"};
  const Env env{{"LOCKSTEP_TOKEN", "secret"}, {"MASTER_ADDR", "10.0.0.1"}};
  Process second(
      train(windows_, folder_ / "joined", flags + Args{"--join", "tcp://10.0.0.1:" + port.text()}),
      env);
  Process first(train(kOnLinux, out_, flags), rank_env(0, 1, port, env));
  ASSERT_TRUE(first.wait_for_output("2 ranks")) << first.err() << second.err();
  first.signal(SIGTERM);
  EXPECT_TRUE(succeeded(second.wait()));
  EXPECT_TRUE(same_run(folder_ / "joined", one_linux_process()));
}

TEST_F(Windows, TheCourseBuildsOnTheZipAndItsSolutionsPass) {
  const fs::path course = folder_ / "my course", prefix = std::getenv("LOCKSTEP_TEST_BUILD");
  ASSERT_TRUE(succeeded(run({windows_, "course", "new", with_drive(course)})));
  EXPECT_TRUE(exists(course / "course.cmd") && exists(course / "manual/course.md"));
  for (const auto& entry : fs::directory_iterator(LOCKSTEP_SOURCE_DIR "/apps/course/solutions")) {
    if (entry.path().stem() != "10_resume")
      write_file(course / "exercises" / entry.path().filename(), read_file(entry.path()));
  }
  ASSERT_TRUE(succeeded(
      run({"cmake", "-S", course, "-B", course / "build", "--toolchain",
           LOCKSTEP_SOURCE_DIR "/cmake/mingw.cmake", "-DCMAKE_STAGING_PREFIX=" + prefix.string(),
           "-DLOCKSTEP_COMMAND=" + windows_ + ".exe", "-DCMAKE_UNITY_BUILD=ON",
           "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0", "-DCMAKE_EXE_LINKER_FLAGS=-static"})));
  ASSERT_TRUE(succeeded(run({"cmake", "--build", course / "build", "--parallel", "2"}, {}, 600)));
  const std::string grader = course / "build/grader.exe";
  EXPECT_TRUE(succeeded(run({"wine", grader}, {}, 600), {"9 of 10 solved. Next is resume"}));
}

}  // namespace
}  // namespace lockstep::test
