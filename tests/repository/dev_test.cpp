// ./dev's set-up, on a PATH that holds only stand-ins for the package managers and for CMake.

#include "tests/support/expect.h"
#include "tests/support/process.h"

namespace lockstep::test {
namespace {

class Dev : public testing::Test {
 protected:
  Dev() {
    for (const char* tool : {"bash", "cat", "cp", "dirname", "env"}) {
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
