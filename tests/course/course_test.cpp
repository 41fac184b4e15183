// The course, taken as a student would take it, outside the checkout.

#include <cstdlib>

#include "tests/course/wrong_answers.h"
#include "tests/support/expect.h"
#include "tests/support/markdown.h"
#include "tests/support/process.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

const fs::path kSolutions = LOCKSTEP_SOURCE_DIR "/apps/course/solutions";

std::vector<std::string> exercise_names() {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(kSolutions)) names.push_back(entry.path().stem());
  return names;
}

class Course : public testing::Test {
 protected:
  Course() { fs::create_directory(folder_ / "tmp"); }

  Outcome course(Args words = {}) const {
    words.insert(words.begin(), project_ / "course");
    const char* path = std::getenv("PATH");
    return run(words,
               {{"CXX", CXX_COMPILER},
                {"PATH", fs::path(CMAKE_COMMAND).parent_path().string() + ":" + (path ? path : "")},
                {"TMPDIR", folder_ / "tmp"}},
               /*deadline=*/600);
  }

  fs::path source_of(const std::string& exercise) const {
    return project_ / "exercises" / (exercise + ".cpp");
  }

  // An answer that is already there is not written again, and so not compiled again.
  void answer(const std::string& exercise, const WrongAnswer& wrong = {}) const {
    std::string code = read_file(kSolutions / (exercise + ".cpp"));
    for (const auto& [right, mistaken] : wrong.edits) {
      const size_t at = code.find(right);
      ASSERT_NE(at, std::string::npos) << exercise << " no longer has: " << right;
      code.replace(at, right.size(), mistaken);
    }
    if (code != read_file(source_of(exercise))) write_file(source_of(exercise), code);
  }

  void expect_live_links() const {
    std::vector<fs::path> pages = {project_ / "README.md"};
    for (const std::string& name : exercise_names()) {
      pages.push_back(source_of(name).replace_extension(".md"));
    }
    for (const fs::path& page : pages) {
      const auto links = relative_links_in(read_page(page).prose);
      EXPECT_FALSE(links.empty()) << page;
      for (const std::string& link : links) {
        EXPECT_TRUE(exists(page.parent_path() / link.substr(0, link.find('#')))) << page << link;
      }
    }
  }

  // What a browser shows after stepping through the drawing to its end.
  void expect_drawing(const std::string& exercise, const std::string& ranks, Phrases phrases) {
    const fs::path page = fs::path("drawings") / (exercise + "-" + ranks) / "report.html";
    const Outcome outcome = course({"draw", exercise, ranks});
    ASSERT_TRUE(contains(outcome.out,
                         {"Wrote " + page.string(), "scroll down", "rounds are the course's hops"}))
        << outcome;
    const auto chromium = find_tool("chromium");
    if (!chromium) return;
    write_file(folder_ / "visited.html", read_file(project_ / page) + R"(<script>
        const button = document.getElementById("next-round");
        let rounds = 0;
        for (; !button.disabled; ++rounds) button.click();
        document.documentElement.textContent = `Stepped ${rounds} rounds. ${document.body.innerText}`;
        </script>)");
    const Outcome seen =
        run({*chromium, "--headless", "--no-sandbox", "--disable-gpu",
             "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND",
             "--user-data-dir=" + (folder_ / "profile").string(), "--dump-dom",
             "file://" + (folder_ / "visited.html").string()});
    EXPECT_TRUE(contains(seen.out, phrases)) << seen.err;
  }

  const TempDir folder_;
  fs::path project_ = folder_ / "my course";
};

TEST_F(Course, FromAnInstalledPackageEveryStarterFailsAndEverySolutionPasses) {
  ASSERT_EQ(
      run({CMAKE_COMMAND, "--install", LOCKSTEP_BINARY_DIR, "--prefix", folder_ / "first"}).code,
      0);
  fs::rename(folder_ / "first", folder_ / "prefix");
  for (const auto& entry : fs::recursive_directory_iterator(folder_ / "prefix")) {
    EXPECT_NE(entry.path().filename(), "solutions");
  }
  ASSERT_EQ(run({folder_ / "prefix/bin/lockstep", "course", "new", project_}).code, 0);
  EXPECT_FALSE(contains(read_file(project_ / "CMakeLists.txt"), {LOCKSTEP_BINARY_DIR}));
  expect_live_links();

  const Outcome fresh = course();
  ASSERT_TRUE(contains(fresh.out, {"0 of 10 solved. Next is backward"})) << fresh;
  EXPECT_FALSE(contains(fresh.err, {"warning"})) << fresh;
  const Args ctest = {CTEST_COMMAND, "--test-dir", project_ / "build", "--output-on-failure"};
  const Outcome starters = run(ctest);
  EXPECT_TRUE(contains(starters.out, {"10 tests failed out of 10"}));
  for (const std::string& name : exercise_names()) {
    EXPECT_TRUE(contains(starters.out, {"There is a blank at exercises/" + name + ".cpp:",
                                        "Read exercises/" + name + ".md"}));
    answer(name);
  }

  const Outcome solved = course();
  EXPECT_TRUE(contains(solved.out, {"10 of 10 solved."})) << solved;
  EXPECT_EQ(solved.err, "");
  EXPECT_TRUE(contains(run(ctest).out, {"100% tests passed", "out of 10"}));

  expect_drawing("ring", "5", {"Stepped 8 rounds", "every rank holds the whole sum"});
  expect_drawing("halving_doubling", "6",
                 {"Stepped 6 rounds", "every rank holds the whole sum", "took 6 hops"});
  for (const auto& [words, phrase] :
       {std::pair<Args, std::string>{{"check", "11"}, "one of backward"},
        {{"draw", "tape"}, "Draw ring or halving_doubling"},
        {{"draw", "ring", "5x"}, "2 to 12 ranks"},
        {{"grade"}, "./course check EXERCISE"}}) {
    const Outcome refused = course(words);
    EXPECT_EQ(refused.code, 2);
    EXPECT_TRUE(contains(refused.err, {phrase}));
  }
  EXPECT_EQ(course({"check", "exercises/05_ring.cpp"}).code, 0);

  // A copy is graded by its own files, and a renamed folder still builds.
  ASSERT_EQ(run({"cp", "-a", project_, folder_ / "copy"}).code, 0);
  project_ = folder_ / "copy";
  answer("02_tape", {.edits = {{"gradients(tape.size())", "gradients"}}});
  EXPECT_TRUE(contains(course({"check", "tape"}).out, {"Your code crashed"}));
  fs::rename(project_, folder_ / "renamed");
  project_ = folder_ / "renamed";
  answer("04_broadcast",
         {.edits = {{"// BEGIN SOLUTION", "if (ranks.rank() == 1) std::abort();"}}});
  EXPECT_TRUE(contains(course({"check", "broadcast"}).out, {"A rank crashed"}));
  for (const std::string name : {"02_tape", "04_broadcast"}) {
    if (!find_tool("gdb")) break;
    const Outcome debugged = course({"debug", name});
    EXPECT_TRUE(contains(debugged.out, {"exercises/" + name + ".cpp:"})) << debugged;
  }

  write_file(source_of("02_tape"), "no C++");
  const Outcome broken = course({"check", "ring"});
  EXPECT_EQ(broken.code, 1);
  EXPECT_TRUE(
      contains(broken.err, {"02_tape.cpp:1", "No check can run until every file compiles"}));
  EXPECT_TRUE(fs::is_empty(folder_ / "tmp"));
}

// Each build takes one wrong answer for every exercise that has one left.
TEST_F(Course, FromABuildFolderEachWrongAnswerIsToldItsMistake) {
  ASSERT_EQ(run({program("lockstep"), "course", "new", project_}).code, 0);
  expect_live_links();
  std::map<std::string, std::vector<WrongAnswer>> left;
  for (const WrongAnswer& wrong : wrong_answers()) left[wrong.exercise].push_back(wrong);
  for (const std::string& name : exercise_names()) EXPECT_GE(left[name].size(), 2u) << name;

  const auto check_one_of_each = [&](const std::vector<std::string>& names) {
    for (const std::string& name : names) answer(name, left[name].back());
    for (const std::string& name : names) {
      const Outcome outcome = course({"check", name});
      SCOPED_TRACE(name + ", " + left[name].back().mistake);
      ASSERT_LT(outcome.out.size() + outcome.err.size(), 50'000u);
      EXPECT_EQ(outcome.code, 1) << outcome;
      for (const std::string& phrase : left[name].back().phrases) {
        EXPECT_TRUE(contains(outcome.out, {"not yet", phrase})) << outcome.err;
      }
      left[name].pop_back();
    }
  };
  // Other exercises call share_of, so it must be right for them.
  const auto expect_shares_first = [&] {
    for (const char* name : {"ring", "resume"}) {
      EXPECT_TRUE(contains(course({"check", name}).out, {"solve exercise 3 first"})) << name;
    }
  };
  answer("05_ring");
  answer("10_resume");
  expect_shares_first();
  while (!left["03_shares"].empty()) check_one_of_each({"03_shares"});
  expect_shares_first();
  answer("03_shares");
  while (true) {
    std::vector<std::string> names;
    for (const auto& [name, answers] : left) {
      if (!answers.empty()) names.push_back(name);
    }
    if (names.empty()) break;
    check_one_of_each(names);
  }
  // The ring that is left is the one in which all send first.
  expect_drawing("ring", "3", {"Stepped 0 rounds", "Deadlock: no rank can go on"});
  EXPECT_TRUE(fs::is_empty(folder_ / "tmp"));
}

TEST_F(Course, TheCommandPointsToTheScriptForChecks) {
  const Outcome outcome = run({program("lockstep"), "course", "check", "ring"});
  EXPECT_EQ(outcome.code, 2);
  EXPECT_TRUE(contains(outcome.err, {"./course check ring"}));
}

TEST_F(Course, NewLeavesAStudentsWorkAlone) {
  fs::create_directory(project_);
  ASSERT_EQ(run({program("lockstep"), "course", "new", project_}).code, 0);
  write_file(source_of("05_ring"), "my work");
  for (const fs::path& taken : {project_, source_of("05_ring")}) {
    const Outcome outcome = run({program("lockstep"), "course", "new", taken});
    EXPECT_EQ(outcome.code, 2);
    EXPECT_TRUE(contains(outcome.err, {taken.string(), "Name a new folder"}));
  }
  const Outcome outcome = run({program("lockstep"), "course", "new", source_of("05_ring") / "in"});
  EXPECT_EQ(outcome.code, 2);
  EXPECT_TRUE(contains(outcome.err, {"cannot write the course"}));
  EXPECT_EQ(read_file(source_of("05_ring")), "my work");
}

}  // namespace
}  // namespace lockstep::test
