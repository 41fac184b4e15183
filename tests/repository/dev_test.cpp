// ./dev's set-up, on a PATH that holds only stand-ins for the package managers and for CMake.

#include <filesystem>
#include <string>
#include <utility>

#include "tests/support/expect.h"
#include "tests/support/process.h"

namespace lockstep::test {
namespace {

class Dev : public testing::Test {
 protected:
  Dev() {
    for (const char* tool : {"bash", "cat", "cp", "dirname", "env", "true"}) {
      std::filesystem::create_symlink(find_tool(tool).value(), bin_ / tool);
    }
    stand_in("sudo", "shift; exec \"$@\"");
  }

  // It says how it was called, then runs the script.
  void stand_in(const std::string& name, const std::string& script = "") {
    write_file(bin_ / name, "#!/bin/sh\necho \"ran ${0##*/} $*\" >&2\n" + script);
    permissions(bin_ / name, std::filesystem::perms::owner_all);
  }

  Outcome dev(const std::string& command) {
    return run({LOCKSTEP_SOURCE_DIR "/dev", command},
               {{"PATH", bin_.path()}, {"CMAKE_BUILD_PARALLEL_LEVEL", "2"}});
  }

  TempDir bin_;
};

TEST_F(Dev, SaysWhatItInstallsAndThenBuilds) {
  stand_in("cmake");
  stand_in("make");
  stand_in("apt-get", R"([ "$1" = update ] || cp "$PATH/make" "$PATH/c++")");
  const Outcome outcome = dev("build");
  EXPECT_EQ(outcome.code, 0) << outcome;
  EXPECT_TRUE(outcome.err.starts_with("dev: installing g++")) << outcome;
  EXPECT_TRUE(contains(outcome.err, {"ran apt-get install", "ran cmake --preset release",
                                     "ran cmake --build build --parallel 2"}));
  EXPECT_FALSE(contains(dev("build").err, {"g++"}));
}

TEST_F(Dev, UsesEachManagersNamesAndStopsIfAToolCannotBeHad) {
  const std::pair<std::string, std::string> managers[] = {
      {"brew", "ran brew install cmake"},
      {"pacman", "ran pacman -S --needed --noconfirm gcc cmake make"},
      {"dnf", "ran dnf install -y gcc-c++ cmake make"}};
  for (const auto& [manager, call] : managers) {
    stand_in(manager, "exit 1");
    const Outcome outcome = dev("demo");
    EXPECT_EQ(outcome.code, 1);
    EXPECT_TRUE(contains(outcome.err, {call, "cannot go on without"}));
  }
}

TEST_F(Dev, InstallsTheOtherPackagesWhenOneDoesNotExist) {
  stand_in("make");
  // As the real one does, it installs nothing if it lacks one name.
  stand_in("apt-get", R"sh(
      case " $* " in *" pkg-config "*) echo "E: Unable to locate package" >&2; exit 100 ;; esac
      for name in "$@"; do
        case $name in
          g++) cp "$PATH/make" "$PATH/c++" ;;
          cmake) cp "$PATH/make" "$PATH/cmake"; cp "$PATH/make" "$PATH/ctest" ;;
          graphviz) cp "$PATH/make" "$PATH/dot" ;;
        esac
      done)sh");
  const Outcome outcome = dev("test");
  EXPECT_EQ(outcome.code, 0) << outcome;
  EXPECT_TRUE(exists(bin_ / "dot"));
  EXPECT_TRUE(contains(outcome.err, {"dev: going on without git pkg-config", "ran ctest"}));
}

// A copy of ./dev, whose build folders hold stand-ins for toy_ddp.
class Demo : public Dev {
 protected:
  Demo() {
    const std::filesystem::path source = LOCKSTEP_SOURCE_DIR;
    for (const char* name : {"dev", "cmake"}) copy(source / name, checkout_ / name);
    for (const char* tool : {"c++", "make", "cmake"}) stand_in(tool);
    for (const std::string build : {"build/demo", "build"}) {
      stand_in("toy_ddp", "echo " + build);
      create_directories(checkout_ / build / "bin");
      rename(bin_ / "toy_ddp", checkout_ / build / "bin/toy_ddp");
    }
  }

  Outcome demo(Args words = {}) {
    words.insert(words.begin(), {checkout_ / "dev", "demo"});
    return run(words, {{"PATH", bin_.path()}, {"CMAKE_BUILD_PARALLEL_LEVEL", "2"}});
  }

  TempDir checkout_;
};

TEST_F(Demo, BuildsTheWholeLibraryOnlyWhenItIsNeeded) {
  const Outcome usual = demo({"--steps", "3"});
  EXPECT_EQ(usual.out, "build/demo\n") << usual;
  EXPECT_TRUE(contains(usual.err, {"--preset demo -DLOCKSTEP_CUDA=OFF", "ran toy_ddp --steps 3"}));
  EXPECT_EQ(demo({"--backend", "mpi"}).out, "build\n");
  EXPECT_EQ(demo({"--backend=mpi"}).out, "build\n");

  stand_in("cmake", R"([ "$2 $3" != "build/demo --target" ])");  // The link fails.
  EXPECT_EQ(demo().out, "build\n");
  stand_in("cmake", R"([ "$1" != --build ])");  // A source does not compile.
  const Outcome mistake = demo();
  EXPECT_EQ(mistake.code, 1);
  EXPECT_FALSE(contains(mistake.err, {"--preset release"}));
}

TEST_F(Demo, CompilesForTheOldestCardAlone) {
  for (const char* tool : {"head", "sort", "tr"}) {
    std::filesystem::create_symlink(find_tool(tool).value(), bin_ / tool);
  }
  const std::pair<std::string, std::string> answers[] = {
      {"echo 12.0; echo 8.6", "86"}, {"echo 12.0", "90"}, {"echo no driver; exit 9", "90"}};
  for (const auto& [answer, generation] : answers) {
    stand_in("nvidia-smi", answer);
    EXPECT_TRUE(contains(demo().err, {"CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=" + generation}));
  }
}

TEST_F(Dev, StopsAtAFailedBuildAndRefusesAnUnknownCommand) {
  for (const char* tool : {"c++", "make", "ctest"}) stand_in(tool);
  stand_in("cmake", "[ \"$1\" != --build ]");
  const Outcome failed = dev("test");
  EXPECT_EQ(failed.code, 1);
  EXPECT_TRUE(failed.err.ends_with("ran cmake --build build --parallel 2\n")) << failed;
  EXPECT_EQ(dev("tset").code, 2);
}

}  // namespace
}  // namespace lockstep::test
