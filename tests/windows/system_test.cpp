// Where Windows differs from other systems, and the system layer must hide it.
#include <cstdlib>

#include "lockstep/dist/launch.h"
#include "lockstep/dist/os/process.h"
#include "lockstep/dist/os/socket.h"
#include "lockstep/dist/rendezvous/variables.h"
#include "lockstep/kernels/os.h"
#include "lockstep/tensor/file.h"
#include "tests/support/expect.h"
#include "tests/support/files.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;
using Mode = os::File::Mode;

int64_t files_in(const TempDir& folder) {
  return std::distance(fs::directory_iterator(folder.path()), {});
}

TEST(WindowsFiles, NamesAreUtf8) {
  const TempDir folder;
  const std::string name = "表 é😀.csv";
  write_file_atomically(folder / name, "a\nb\r\n\x1A.");
  EXPECT_EQ(fs::directory_iterator(folder.path())->path().filename(), L"表 é😀.csv");
  EXPECT_EQ(fs::path(name).string(), name);
  EXPECT_EQ(map_file(folder / name).view(), "a\nb\r\n\x1A.");
}

TEST(WindowsFiles, OneThatIsMappedCanBeReplacedOrRemoved) {
  const TempDir folder;
  const std::string first(2 << 20, 'a'), second(2 << 20, 'b');
  write_file_atomically(folder / "file", first);
  {
    const Bytes old = map_file(folder / "file");
    old.data()[0] = 'x';
    EXPECT_TRUE(read_file(folder / "file") == first);
    write_file_atomically(folder / "file", second);
    const Bytes fresh = map_file(folder / "file");
    os::unlink(folder / "file");
    EXPECT_TRUE(os::File(folder / "file", Mode::create));
    EXPECT_TRUE(old.view().substr(1) == first.substr(1) && fresh.view() == second);
  }
  EXPECT_EQ(files_in(folder), 1);
}

TEST(WindowsFiles, AFolderIsNeitherReadNorReplaced) {
  const TempDir folder;
  fs::create_directory(folder / "inner");
  EXPECT_TRUE(throws([&] { map_file(folder / "inner"); }, {"Is a directory"}));
  EXPECT_TRUE(throws([&] { write_file_atomically(folder / "inner", "x"); }, {"Is a directory"}));
  EXPECT_TRUE(throws([&] { map_file(folder / "absent"); }, {"No such file"}));
  EXPECT_TRUE(is_directory(folder / "inner") && files_in(folder) == 1);
  EXPECT_FALSE(os::check_writable(folder / "inner"));
}

TEST(WindowsFiles, ALockKeepsOutLockersAndNobodyElse) {
  const TempDir folder;
  os::File second(folder / "file", Mode::append);
  {
    os::File first(folder / "file", Mode::append);
    ASSERT_TRUE(first.lock(/*wait=*/false) && first.write("one two"));
    EXPECT_FALSE(second.lock(/*wait=*/false));
    EXPECT_EQ(os::last_error(), std::errc::operation_would_block);
    EXPECT_TRUE(second.resize(4) && first.write("three") && first.sync());
    EXPECT_EQ(read_file(folder / "file"), "one three");
    EXPECT_TRUE(first.is_at(folder / "file") && first.belongs_to_this_user());
  }
  EXPECT_TRUE(second.lock(/*wait=*/false));
}

TEST(WindowsFiles, AUrlMayNameADriveOrAServer) {
  for (const auto& [url, path] : {std::pair{"file://C:/a b/job", "C:/a b/job"},
                                  {"file:///C:/job", "C:/job"},
                                  {R"(file://C:\a b\job)", R"(C:\a b\job)"},
                                  {"file://////server/share/job", "//server/share/job"},
                                  {"file:///job", "/job"}}) {
    EXPECT_EQ(dist::detail::parse_init_method(url).value().path, path);
  }
}

TEST(WindowsSockets, APortIsNotSharedAndAClosedOneRefuses) {
  using namespace dist::detail;
  Handle listener = listen_on(bound_socket(Address::loopback(0)));
  const Address address = Address::local_end_of(listener);
  EXPECT_FALSE(listen_on(bound_socket(address)));
  EXPECT_EQ(os::last_error(), std::errc::address_in_use);
  listener = Handle();
  EXPECT_FALSE(connect_to(address, for_at_most(60)));
  EXPECT_EQ(os::last_error(), std::errc::connection_refused);
}

TEST(WindowsThreads, DestroyTheirVariablesBeforeTheyFreeThem) {
  static std::string last_words;
  struct Variable {
    ~Variable() {
      const std::vector<std::string> reusers(50, std::string(sizeof words, 'x'));
      last_words.assign(words, 5);
    }
    char words[64] = "whole";
  };
  std::thread([] { [[maybe_unused]] thread_local Variable variable; }).join();
  EXPECT_EQ(last_words, "whole");
}

// Runs the current test again in a child, with `scene` as a variable. Returns the job's exit code.
int run_again(const std::string& scene, const std::vector<std::string>& words = {}) {
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  dist::Job job{.command = {dist::detail::own_executable(""),
                            std::string("--gtest_filter=WindowsChildren.") + test.name(),
                            "--gtest_brief=1", "--gtest_catch_exceptions=0"}};
  job.command.insert(job.command.end(), words.begin(), words.end());
  os::set_variable("SCENE", scene);
  const int code = dist::run_job(job);
  os::set_variable("SCENE", "");
  return code;
}

std::string own_scene() { return dist::detail::own_environment()["SCENE"]; }

TEST(WindowsChildren, GetTheirWordsAsTheyWereGiven) {
  const std::vector<std::string> words = {"",     "two words", R"(C:\a b\)", R"(say "a\" b)",
                                          "a\\b", "日本語😀",  "%PATH% & ^", "*"};
  if (own_scene().empty()) {
    EXPECT_EQ(run_again("言葉", words), 0);
    return;
  }
  const std::vector<std::string> got = testing::internal::GetArgvs();
  EXPECT_EQ(std::vector(got.end() - std::ssize(words), got.end()), words);
  EXPECT_STREQ(std::getenv("SCENE"), "言葉");
}

TEST(WindowsChildren, ACrashIsToldFromAnExit) {
  if (own_scene() == "abort") std::abort();
  if (own_scene() == "exit") std::exit(3);
  if (own_scene() == "fault") *static_cast<volatile char*>(std::getenv("NO_SUCH_VARIABLE")) = 0;
  EXPECT_EQ(run_again("abort"), 128 + 6);
  EXPECT_EQ(run_again("fault"), 128 + 11);
  EXPECT_EQ(run_again("exit"), 3);
}

TEST(WindowsChildren, AScriptOrAMissingProgramIsRefused) {
  const TempDir folder;
  write_file(folder / "job.CMD", "echo %*");
  EXPECT_TRUE(
      throws([&] { dist::run_job({.command = {(folder / "job.CMD").string()}}); }, {"cmd /c"}));
  EXPECT_TRUE(
      throws([] { dist::run_job({.command = {"no-such-program"}}); }, {"not found on PATH"}));
}

}  // namespace
}  // namespace lockstep::test
