// A program outside the checkout builds against Lockstep in each of the ways that docs promise.

#include <sstream>

#include "tests/support/expect.h"
#include "tests/support/markdown.h"
#include "tests/support/process.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

constexpr double kBuildDeadline = 900;

// A random model's bytes are not UTF-8, which `predict` mends.
std::string printable_ascii(std::string text) {
  std::erase_if(text, [](char byte) { return byte < ' ' || byte > '~'; });
  return text;
}

class Package : public testing::Test {
 protected:
  Package() { fs::copy(fs::path(LOCKSTEP_SOURCE_DIR) / "tests/package/consumer", project_); }

  static testing::AssertionResult succeeds(const Args& command, const Env& env = {}) {
    const Outcome outcome = run(command, env, kBuildDeadline);
    if (outcome.code == 0 && (outcome.out + outcome.err).find("warning:") == std::string::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << command[0] << ": " << outcome;
  }

  // Installs to one place and moves the tree to another, so that a recorded path would show.
  void install() {
    ASSERT_TRUE(
        succeeds({CMAKE_COMMAND, "--install", LOCKSTEP_BINARY_DIR, "--prefix", folder_ / "first"}));
    fs::rename(folder_ / "first", prefix_);
  }

  fs::path pack(const std::string& generator, std::string_view ending) {
    EXPECT_TRUE(succeeds({CPACK_COMMAND, "--config", LOCKSTEP_BINARY_DIR "/CPackConfig.cmake", "-G",
                          generator, "-B", folder_ / "packed"}));
    for (const auto& entry : fs::directory_iterator(folder_ / "packed")) {
      if (entry.path().string().ends_with(ending)) return entry.path();
    }
    return {};
  }

  void build_and_train(const std::string& compiler, Args settings) {
    const std::string build = folder_ / "build";
    settings.insert(settings.begin(), {CMAKE_COMMAND, "-S", project_, "-B", build});
    const Env env{{"CXX", compiler},
                  {"CMAKE_CXX_COMPILER_LAUNCHER", find_tool("ccache").value_or("")},
                  {"CCACHE_BASEDIR", folder_.path()}};
    ASSERT_TRUE(succeeds(settings, env));
    ASSERT_TRUE(succeeds({CMAKE_COMMAND, "--build", build, "--parallel", "2"}, env));
    fs::rename(build + "/my_trainer", folder_ / "my_trainer");
    fs::remove_all(build);
    expect_training();
  }

  void expect_training() {
    const Outcome outcome = run({folder_ / "my_trainer"});
    EXPECT_EQ(outcome.code, 0) << outcome;
    // Guessing zero gives a loss of 0.11.
    EXPECT_TRUE(contains(outcome.out, {"rank 0 of 2: loss 0.00", "rank 1 of 2: loss 0.00"}));
  }

  TempDir folder_;
  fs::path project_ = folder_ / "project";
  std::string prefix_ = folder_ / "prefix";
};

TEST_F(Package, FindPackageUsesAnInstalledPrefixThatHasMoved) {
  ASSERT_NO_FATAL_FAILURE(install());
  for (const auto& entry : fs::recursive_directory_iterator(prefix_ + "/include")) {
    EXPECT_NE(entry.path().filename(), "detail");
  }
  for (const auto& entry : fs::recursive_directory_iterator(prefix_)) {
    if (entry.path().extension() != ".cmake" && entry.path().extension() != ".pc") continue;
    EXPECT_FALSE(contains(read_file(entry.path()), {LOCKSTEP_SOURCE_DIR})) << entry.path();
  }
  build_and_train(CXX_COMPILER, {"-DCMAKE_PREFIX_PATH=" + prefix_});
}

TEST_F(Package, AProgramLoadsEveryKindOfRunThroughTheAppsTarget) {
  ASSERT_NO_FATAL_FAILURE(install());
  const std::string build = folder_ / "build", predictor = build + "/my_predictor";
  fs::copy(fs::path(LOCKSTEP_SOURCE_DIR) / "tests/package/predictor", folder_ / "predictor");
  ASSERT_TRUE(succeeds(
      {CMAKE_COMMAND, "-S", folder_ / "predictor", "-B", build, "-DCMAKE_PREFIX_PATH=" + prefix_},
      {{"CXX", CXX_COMPILER}}));
  ASSERT_TRUE(succeeds({CMAKE_COMMAND, "--build", build}));

  const auto expect_labels = [&](const std::string& folder, const std::string& data) {
    const Outcome own = run({predictor, folder, data});
    const std::string printed = run({program("lockstep"), "predict", folder, "--data", data}).out;
    std::istringstream lines(printed.substr(printed.find('\n') + 1));
    std::string labels;
    for (std::string line; std::getline(lines, line);)
      labels += line.substr(line.rfind(',') + 1) + '\n';
    EXPECT_NE(labels, "");
    EXPECT_EQ(own.out, labels) << own;
  };
  const std::string runs = fixture("runs_v1");
  expect_labels(runs + "/mlp", runs + "/mlp/rows.csv");
  expect_labels(runs + "/cnn", runs + "/cnn/x.npy");
  EXPECT_EQ(run({predictor, runs + "/gpt", "The "}).out, read_file(runs + "/gpt/expected.txt"));

  const std::string llama = fixture("llama/qwen2");
  const Outcome text = run({predictor, llama, "The "});
  EXPECT_EQ(text.code, 0) << text;
  EXPECT_EQ(printable_ascii(text.out),
            printable_ascii(run({program("lockstep"), "predict", llama, "--prompt", "The ",
                                 "--tokens", "12", "--temperature", "0"})
                                .out));

  for (const auto& [label, picture] : {std::pair{"cats", "grey.png"}, {"dogs", "alpha.png"}}) {
    fs::create_directories(folder_ / "pictures" / label);
    fs::copy(fixture("pictures") / picture, folder_ / "pictures" / label);
  }
  const Outcome trained =
      run({program("lockstep"), "train", "cnn", "--data", folder_ / "pictures", "--image-size", "8",
           "--channels", "2", "--width", "4", "--out", folder_ / "run"});
  if (!contains(trained.err, {"Install libpng"}))
    expect_labels(folder_ / "run", folder_ / "pictures");

  if (!find_tool("pkg-config")) return;
  const char* script = R"sh(cd "$1" && PKG_CONFIG_PATH=$(dirname $(find . -name lockstep.pc)) &&
      export PKG_CONFIG_PATH && "$2" $(find build -name main.cpp.o) $(pkg-config --libs lockstep-apps))sh";
  EXPECT_TRUE(succeeds({"sh", "-c", script, "sh", folder_.path(), CXX_COMPILER}));
}

TEST_F(Package, TheInstalledManualHasNoDeadLinks) {
  ASSERT_NO_FATAL_FAILURE(install());
  int checked = 0;
  for (const auto& entry : fs::recursive_directory_iterator(prefix_)) {
    const fs::path& page = entry.path();
    if (page.extension() != ".md") continue;
    for (const std::string& link : relative_links_in(read_page(page).prose)) {
      const fs::path target = page.parent_path() / link.substr(0, link.find('#'));
      EXPECT_TRUE(exists(target)) << page << " links to " << link;
      ++checked;
    }
  }
  EXPECT_GT(checked, 100);
}

TEST_F(Package, ClangUsesTheTarball) {
  if (!find_tool("clang++")) GTEST_SKIP() << "clang++ is not installed";
  fs::create_directory(prefix_);
  ASSERT_TRUE(
      succeeds({"tar", "-xzf", pack("TGZ", ".tar.gz"), "-C", prefix_, "--strip-components=1"}));
  build_and_train("clang++", {"-DCMAKE_PREFIX_PATH=" + prefix_});
}

TEST_F(Package, PkgConfigUsesTheDebianPackage) {
  for (const char* tool : {"dpkg-shlibdeps", "file", "pkg-config"}) {
    if (!find_tool(tool)) GTEST_SKIP() << tool << " is not installed";
  }
  const fs::path deb = pack("DEB", ".deb");
  EXPECT_TRUE(contains(run({"dpkg-deb", "--field", deb}).out,
                       {"Package: lockstep", "Version: " LOCKSTEP_VERSION, "libstdc++6"}));
  ASSERT_TRUE(succeeds({"dpkg-deb", "--extract", deb, prefix_}));
  const char* script =
      R"sh(cd "$1" && flags=$(pkg-config --cflags --libs $(find . -name lockstep.pc)) &&
                            "$2" -std=c++20 -Wall -Wextra project/main.cpp $flags -o my_trainer)sh";
  ASSERT_TRUE(succeeds({"sh", "-c", script, "sh", folder_.path(), CXX_COMPILER}));
  expect_training();
}

TEST_F(Package, InstalledProgramsNeedNeitherCheckoutNorBuild) {
  if (!find_tool("unshare") || run({"unshare", "-m", "true"}).code != 0) {
    GTEST_SKIP() << "the checkout cannot be hidden: mount namespaces cannot be made here";
  }
  ASSERT_NO_FATAL_FAILURE(install());
  const char* script = R"(set -e; cd "$1"
      mount -t tmpfs gone "$2"; mount -t tmpfs gone "$3"
      prefix/bin/lockstep run --nproc 2 prefix/bin/toy_ddp
      prefix/bin/lockstep train mlp --data synthetic --steps 2 --nproc 2 --out run)";
  const Outcome outcome = run({"unshare", "-m", "sh", "-c", script, "sh", folder_.path(),
                               LOCKSTEP_BINARY_DIR, LOCKSTEP_SOURCE_DIR});
  EXPECT_EQ(outcome.code, 0) << outcome;
  EXPECT_TRUE(contains(outcome.out, {"Training ToyModel on rank 1 of 2"}));
  EXPECT_TRUE(exists(folder_ / "run/model.safetensors"));
}

// With clang++ if there is one, so that all of the library meets a second compiler. Unoptimized and
// as one unit, as it is the slowest build among the tests.
TEST_F(Package, FetchContentBuildsItFromAGitUrl) {
  if (!find_tool("git")) GTEST_SKIP() << "git is not installed";
  if (exists(fs::path(LOCKSTEP_BINARY_DIR) / "_deps")) {
    GTEST_SKIP() << "this build downloaded libraries, and tests use no network";
  }
  const fs::path repository = folder_ / "lockstep";
  fs::create_directory(repository);
  for (const char* name :
       {"CMakeLists.txt", "cmake", "kernels", "tensor", "autograd", "nn", "dist"}) {
    fs::copy(fs::path(LOCKSTEP_SOURCE_DIR) / name, repository / name, fs::copy_options::recursive);
  }
  const char* script = R"(cd "$1" && git init -q -b main && git add . &&
                          git -c user.name=test -c user.email=test@localhost commit -q -m all)";
  ASSERT_TRUE(
      succeeds({"sh", "-c", script, "sh", repository}, {{"GIT_CONFIG_GLOBAL", "/dev/null"}}));
  build_and_train(find_tool("clang++").value_or(CXX_COMPILER),
                  {"-DLOCKSTEP_URL=file://" + repository.string(), "-DCMAKE_BUILD_TYPE=None",
                   "-DCMAKE_UNITY_BUILD=ON", "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0",
                   "-DLOCKSTEP_CUDA=OFF", "-DLOCKSTEP_WERROR=ON"});
}

}  // namespace
}  // namespace lockstep::test
