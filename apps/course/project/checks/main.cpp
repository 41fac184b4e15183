// The program behind ./course.

#include <lockstep/dist/launch.h>
#include <lockstep/tensor/file.h>

#include <charconv>
#include <iomanip>

#include "checks/draw.h"
#include "checks/job.h"

namespace course {
namespace {

constexpr const char* kUsage = R"(./course                   Shows which exercises are solved
./course check EXERCISE    Checks one, by its name or number, and says what is wrong
./course debug EXERCISE    Finds the line of a crash, with gdb
./course draw EXERCISE [N] Draws your ring or halving_doubling on N ranks, 4 by default
)";

const std::vector<Check>& all_checks() {
  static const std::vector<Check> checks = {
      backward_check(),         tape_check(), shares_check(),  broadcast_check(), ring_check(),
      halving_doubling_check(), ddp_check(),  buckets_check(), exact_sum_check(), resume_check()};
  return checks;
}

int number_of(const Check& check) { return static_cast<int>(&check - all_checks().data()) + 1; }

// Such as "05_ring".
std::string stem_of(const Check& check) {
  return text(std::setfill('0'), std::setw(2), number_of(check), '_', check.name);
}

const Check& find_check(const std::string& word) {
  // Of exercises/05_ring.cpp too.
  const std::string given = std::filesystem::path(word).stem().string();
  std::string names;
  for (const Check& check : all_checks()) {
    const std::string stem = stem_of(check);
    for (const std::string& name : {check.name, stem, stem.substr(0, 2), text(number_of(check))}) {
      if (given == name) return check;
    }
    names += ", " + check.name;
  }
  throw InputError(text("there is no exercise '", word, "'. Give a number from 1 to ",
                        all_checks().size(), ", or one of", names.substr(1)));
}

struct Verdict {
  std::string state, advice;  // No advice: solved.
};

Verdict still_blank(const std::string& place) {
  return {"to do",
          text("There is a blank at exercises/", place, ". Read exercises/",
               place.substr(0, place.find('.')), ".md, and put your code in place of blank().")};
}

// Nothing if the outcome is right.
std::string find_mistake(const Check& check, const Case& task, const Outcome& outcome) {
  try {
    if (!outcome.failure.empty()) throw Mistake(outcome.failure);
    if (check.judge) check.judge(task, outcome);
    return "";
  } catch (const Mistake& mistake) {
    return text(check.describe(task), ":\n", mistake.what());
  }
}

Verdict grade(const std::string& program, const Check& check);

// Nothing, unless the exercise calls a share_of that is not right yet.
std::string missing_shares(const std::string& program, const Check& check) {
  if (check.name == "shares") return "";
  std::ostringstream code;
  code << std::ifstream(text(COURSE_FOLDER "/exercises/", stem_of(check), ".cpp")).rdbuf();
  if (code.str().find("share_of") == std::string::npos) return "";
  if (grade(program, find_check("shares")).advice.empty()) return "";
  return "Your code calls share_of, so solve exercise 3 first: ./course check shares";
}

// Stops at the first case that fails. The simplest cases come first.
Verdict grade(const std::string& program, const Check& check) {
  const Scratch scratch;
  for (Case task : check.cases) {
    task.folder = scratch.path();
    const Outcome outcome = run_case(program, check, task);
    if (outcome.blank.starts_with(stem_of(check))) return still_blank(outcome.blank);
    const std::string mistake = find_mistake(check, task, outcome);
    if (mistake.empty()) continue;
    if (auto advice = missing_shares(program, check); !advice.empty()) return {"not yet", advice};
    return outcome.blank.empty() ? Verdict{"not yet", mistake} : still_blank(outcome.blank);
  }
  return {"solved", ""};
}

int check_one(const std::string& program, const Check& check) {
  const auto [state, advice] = grade(program, check);
  std::cout << number_of(check) << ". " << check.title << ": " << state;
  if (advice.empty()) std::cout << ", in all " << check.cases.size() << " cases";
  std::cout << (advice.empty() ? "" : "\n\n") << advice << '\n';
  return advice.empty() ? 0 : 1;
}

int debug(const std::string& program, const Check& check) {
  const Scratch scratch;
  for (Case task : check.cases) {
    task.folder = scratch.path();
    if (!run_case(program, check, task).crashed) continue;
    debug_case(program, check, task);
    std::cout
        << "\nIn gdb's list of calls, the first that names a file in exercises/ is your line.\n";
    return 1;
  }
  std::cout << "No case crashes. Run ./course check " << check.name << '\n';
  return 0;
}

int show_progress(const std::string& program) {
  size_t solved = 0;
  std::string next;
  for (const Check& check : all_checks()) {
    const auto [state, advice] = grade(program, check);
    std::cout << std::right << std::setw(2) << number_of(check) << "  " << std::left
              << std::setw(18) << check.name << std::setw(9) << state << check.title << '\n';
    solved += advice.empty();
    if (next.empty() && !advice.empty()) next = text(" Next is ", check.name, ".\n\n", advice);
  }
  std::cout << '\n' << solved << " of " << all_checks().size() << " solved." << next << '\n';
  return 0;
}

int draw(const std::string& program, const Check& check, const std::string& count) {
  if (check.name != "ring" && check.name != "halving_doubling") {
    throw InputError(text(check.name, " is no all-reduce. Draw ring or halving_doubling"));
  }
  int ranks = 0;
  const char* end = count.data() + count.size();
  if (std::from_chars(count.data(), end, ranks).ptr != end || ranks < 2 ||
      ranks > kMostDrawnRanks) {
    throw InputError(text("draw takes 2 to ", kMostDrawnRanks, " ranks, not '", count, "'"));
  }
  if (auto advice = missing_shares(program, check); !advice.empty()) throw Error(advice);
  const Scratch scratch;
  // Once with the numbers that show mistakes best, and once with those that can be followed.
  Case task{.ranks = ranks, .size = 8 * int64_t{ranks}, .folder = scratch.path()};
  const Outcome judged = run_case(program, check, task);
  if (!judged.blank.empty()) throw Error(still_blank(judged.blank).advice);
  const std::string mistake = find_mistake(check, task, judged);
  if (!mistake.empty()) std::cout << mistake << "\n\n";
  task.option = kTraceable;
  Outcome outcome = run_case(program, check, task);
  outcome.failure = mistake;

  const auto folder = std::filesystem::path("drawings") / text(check.name, '-', ranks);
  std::filesystem::create_directories(folder);
  write_file_atomically(folder / "trace.json", trace_of(outcome, "your " + check.name));
  std::cout << "On the page, scroll down to \"The all-reduce, chunk by chunk\", and press \"Next "
               "round\".\nIts rounds are the course's hops."
            << std::endl;
  return dist::run_job(
      {.command = {LOCKSTEP_COMMAND, "explain", folder.string()}, .tag_output = false});
}

int dispatch(const std::string& program, const std::vector<std::string>& words) {
  const size_t count = words.size();
  if (count == 0) return show_progress(program);
  if (words[0] == "check" && count == 2) return check_one(program, find_check(words[1]));
  if (words[0] == "debug" && count == 2) return debug(program, find_check(words[1]));
  if (words[0] == "draw" && (count == 2 || count == 3)) {
    return draw(program, find_check(words[1]), count == 3 ? words[2] : "4");
  }
  if (words[0] == "--rank" && count == 5) {
    be_a_rank(find_check(words[1]), {0, std::stoll(words[2]), std::stoll(words[3]), words[4]});
  }
  const bool asked = words[0] == "--help" || words[0] == "-h" || words[0] == "help";
  (asked ? std::cout : std::cerr) << kUsage;
  return asked ? 0 : 2;
}

}  // namespace
}  // namespace course

int main(int argc, char** argv) {
  try {
    return course::dispatch(argv[0], {argv + 1, argv + argc});
  } catch (const course::Interrupted& stop) {
    return stop.exit_code;
  } catch (const std::exception& error) {
    return lockstep::dist::report_error(error);
  }
}
