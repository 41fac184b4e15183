// Configuring with tools that this machine lacks, played by scripts.

#include <filesystem>
#include <string>

#include "tests/support/expect.h"
#include "tests/support/process.h"

namespace lockstep::test {
namespace {

class Toolchain : public testing::Test {
 protected:
  void SetUp() override {
    if (exists(std::filesystem::path(LOCKSTEP_BINARY_DIR) / "_deps")) {
      GTEST_SKIP() << "this build downloaded libraries, and tests use no network";
    }
  }

  std::string stand_in(const std::string& name, const std::string& script) {
    write_file(folder_ / name, "#!/bin/sh\n" + script);
    permissions(folder_ / name, std::filesystem::perms::owner_all);
    return folder_ / name;
  }

  // An nvcc of that release, which does `compile` when it is given a source.
  std::string nvcc(const std::string& release, const std::string& compile) {
    return stand_in(
        "nvcc", "[ \"$1\" != --version ] || exec echo 'Cuda compilation tools, release " + release +
                    ", V" + release + ".0'\n" + compile);
  }

  Outcome configure(const std::string& setting, const Env& env = {}) {
    return run({CMAKE_COMMAND, "-S", LOCKSTEP_SOURCE_DIR, "-B", folder_ / "build",
                "-DLOCKSTEP_APPS=OFF", "-DLOCKSTEP_MPI=OFF", setting},
               env);
  }

  std::string commands() const { return read_file(folder_ / "build/compile_commands.json"); }

  void expect_cpu_build(const Outcome& outcome, const std::string& reason) {
    ASSERT_EQ(outcome.code, 0) << outcome;
    EXPECT_TRUE(contains(outcome.out, {"-- Lockstep: CPU only, as " + reason}));
    EXPECT_EQ(outcome.err, "");
    EXPECT_TRUE(contains(commands(), {"kernels/cuda/absent.cpp"}));
  }

  TempDir folder_;
};

TEST_F(Toolchain, AnNvccThatRejectsTheHostCompilerGivesACpuBuild) {
  const std::string path = nvcc("12.4", R"(
      echo 'In file included from cuda_runtime.h:82:' >&2
      echo 'host_config.h:143:2: error: #error -- unsupported GNU version! gcc 14' >&2
      exit 1)");
  expect_cpu_build(configure("-DCMAKE_CUDA_COMPILER=" + path),
                   path + " fails here (error: #error -- unsupported GNU version! gcc 14). " +
                       "CUDAHOSTCXX names another host compiler for it\n");
}

TEST_F(Toolchain, AnOldNvccGivesACpuBuild) {
  const std::string path = nvcc("11.8", "");
  expect_cpu_build(configure("-DLOCKSTEP_CUDA=ON", {{"CUDACXX", path}}),
                   path + " is of CUDA 11.8, and 12 or newer is needed\n");
}

TEST_F(Toolchain, AFlagThatApplesCompilerLacksIsLeftOut) {
  const std::string compiler = stand_in("c++", R"(
      case "$*" in *-fno-semantic-interposition*) echo 'error: argument unused' >&2; exit 1 ;; esac
      exec )" CXX_COMPILER R"( "$@")");
  const Outcome outcome = configure("-DLOCKSTEP_CUDA=OFF", {{"CXX", compiler}});
  ASSERT_EQ(outcome.code, 0) << outcome;
  EXPECT_TRUE(contains(commands(), {compiler, "-ffp-contract=off"}));
  EXPECT_FALSE(contains(commands(), {"-fno-semantic-interposition"}));
}

}  // namespace
}  // namespace lockstep::test
