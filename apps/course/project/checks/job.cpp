#include "checks/job.h"

#include <lockstep/dist/launch.h>
#include <lockstep/kernels/os.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <random>
#include <thread>

namespace course {
namespace {

// Of the processor's time, which a busy machine does not use up.
constexpr int kMostCpuSeconds = 3;
constexpr std::chrono::seconds kLongestCase{60};
// Of what one rank prints in one case.
constexpr int kMostLines = 100;
constexpr size_t kMostBytes = 20'000;

std::filesystem::path job_folder(const Case& task) { return task.folder / "job"; }

std::filesystem::path results_path(const Case& task, int rank) {
  return job_folder(task) / text("results", rank);
}

std::filesystem::path output_path(const Case& task, int rank) {
  return job_folder(task) / text("output", rank);
}

// A file, unlike a pipe to a thread, keeps the last words before a crash.
void print_to(const std::filesystem::path& path) {
  for (std::FILE* stream : {stdout, stderr}) {
    if (!std::freopen(path.string().c_str(), "ab", stream))
      throw Error("cannot write to " + path.string());
    std::setvbuf(stream, nullptr, _IONBF, 0);
  }
}

void show_output(const Case& task, int rank) {
  std::ifstream file(output_path(task, rank));
  std::string start(kMostBytes, '\0');
  start.resize(file.read(start.data(), kMostBytes).gcount());
  std::istringstream lines(start);
  const std::string tag = task.ranks > 1 ? text("[rank ", rank, "] ") : "";
  std::string line;
  for (int i = 0; i < kMostLines && std::getline(lines, line); ++i)
    std::cout << tag << line << '\n';
  if (lines.peek() != EOF || file.peek() != EOF)
    std::cout << tag << "(The rest of the output is left out.)\n";
}

bool has_failed(const std::vector<Entry>& journal) {
  return std::any_of(journal.begin(), journal.end(),
                     [](const Entry& entry) { return entry.kind > Entry::done; });
}

// Ends this rank once the outcome is certain. Until then even a rank that has returned stays, so
// that the others go as far as they can.
[[noreturn]] void watch_job(const Case& task, Journal& journal) {
  using Clock = std::chrono::steady_clock;
  const auto start = Clock::now();
  while (true) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5) + (Clock::now() - start) / 8);
    if (std::ftell(stdout) > long{kMostBytes} || std::ftell(stderr) > long{kMostBytes}) {
      print_to(os::null_device());
    }
    const Journals journals = read_journals(job_folder(task), task.ranks);
    const Replay played = replay(journals);
    if (played.finished || !played.fault.empty()) break;
    if (std::any_of(journals.begin(), journals.end(), has_failed)) break;
    if (os::cpu_seconds() >= kMostCpuSeconds) {
      journal.write(
          {.kind = Entry::mistake,
           .text = with_cause(text("It is still computing after ", kMostCpuSeconds, " s."),
                              "a loop that never ends, or a recursion that does the "
                              "same work again and again.")});
      break;
    }
    if (Clock::now() - start > kLongestCase) {
      journal.write({.kind = Entry::lost,
                     .text = text("It has not finished in ", kLongestCase.count(), " s.")});
      break;
    }
  }
  std::fflush(nullptr);
  std::_Exit(0);  // The program's thread may be in a call that will never return.
}

void require_all_waited_for(const std::vector<Entry>& journal) {
  for (const Entry& started : journal) {
    const auto is_its_wait = [&](const Entry& entry) {
      return entry.kind == Entry::wait && entry.number == started.number;
    };
    if (started.kind != Entry::collective) continue;
    if (std::any_of(journal.begin(), journal.end(), is_its_wait)) continue;
    fail(text("It returns while the all-reduce begun at ", started.site, " is still under way."),
         "a missing wait(). Keep every Pending, and wait for it before you use the sum.");
  }
}

// Returns the journal's last entry.
Entry work(const Check& check, const Case& task, const dist::ProcessGroup& group,
           Journal& journal) {
  try {
    Ranks ranks(group, journal);
    const NamedTensors results = check.on_rank(ranks, task);
    require_all_waited_for(read_journals(job_folder(task), task.ranks)[group.rank()]);
    std::ofstream(results_path(task, group.rank()), std::ios::binary)
        << serialize_safetensors(results);
    return {.kind = Entry::done};
  } catch (const Blank& place) {
    return {.kind = Entry::blank, .text = place.what()};
  } catch (const Mistake& mistake) {
    return {.kind = Entry::mistake, .text = mistake.what()};
  } catch (const Lost& lost) {
    return {.kind = Entry::lost, .text = lost.what()};
  } catch (const std::exception& error) {
    return {.kind = Entry::error,
            .text = with_cause(text("Your code throws: ", error.what()), check.cause_of_errors)};
  }
}

// The words of the lowest rank that ended so, after its number.
std::string first_of_kind(const Journals& journals, Entry::Kind kind, bool name_rank = true) {
  for (size_t rank = 0; rank < journals.size(); ++rank) {
    for (const Entry& entry : journals[rank]) {
      if (entry.kind != kind) continue;
      return name_rank && journals.size() > 1 ? text("On rank ", rank, ": ", entry.text)
                                              : entry.text;
    }
  }
  return "";
}

// One failure brings others with it, so the likeliest to be the first is chosen.
std::string find_failure(const Check& check, const Outcome& outcome) {
  const std::string crash = with_cause(
      text(outcome.journals.size() > 1 ? "A rank crashed; the lines above say which."
                                       : "Your code crashed (\"rank 0\" above is its process).",
           " To find the line, run ./course debug ", check.name,
           ", which needs gdb, or print before each step."),
      "an index outside a vector, a reference into a vector that has since grown, a division by "
      "zero, a missing return, or a recursion that never ends.");
  for (const std::string& failure :
       {outcome.replay.fault, first_of_kind(outcome.journals, Entry::mistake),
        first_of_kind(outcome.journals, Entry::error), outcome.crashed ? crash : "",
        first_of_kind(outcome.journals, Entry::lost)}) {
    if (!failure.empty()) return failure;
  }
  return outcome.replay.finished ? "" : "A rank ended before your function had returned.";
}

// `wrapper` is a command that starts each rank, or empty.
int run_ranks(std::vector<std::string> wrapper, const std::string& program, const Check& check,
              const Case& task) {
  std::filesystem::remove_all(job_folder(task));
  std::filesystem::create_directory(job_folder(task));
  std::cout.flush();
  dist::Job job{.command = std::move(wrapper), .nproc = task.ranks, .tag_output = task.ranks > 1};
  job.command.insert(job.command.end(), {program, "--rank", check.name, text(task.size),
                                         text(task.option), task.folder.string()});
  const int code = dist::run_job(job);
  if (code == 128 + SIGINT || code == 128 + SIGTERM) throw Interrupted{code};
  return code;
}

}  // namespace

Scratch::Scratch() {
  std::random_device random;
  do {
    path_ = os::temp_folder() / text("lockstep-course-", random());
  } while (!std::filesystem::create_directory(path_));
}

Scratch::~Scratch() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

Outcome run_case(const std::string& program, const Check& check, const Case& task) {
  const int code = run_ranks({}, program, check, task);
  for (int rank = 0; rank < task.ranks; ++rank) show_output(task, rank);

  Outcome outcome{.journals = read_journals(job_folder(task), task.ranks), .crashed = code != 0};
  if (code == 2 && outcome.journals[0].empty()) throw InputError("the ranks could not start");
  outcome.replay = replay(outcome.journals);
  outcome.blank = first_of_kind(outcome.journals, Entry::blank, /*name_rank=*/false);
  outcome.failure = find_failure(check, outcome);
  for (int rank = 0; rank < task.ranks && outcome.failure.empty(); ++rank) {
    outcome.results.push_back(load_safetensors(results_path(task, rank)).tensors);
  }
  return outcome;
}

void debug_case(const std::string& program, const Check& check, const Case& task) {
  run_ranks({"gdb", "-batch", "-nx", "-return-child-result", "-ex", "run", "-ex", "backtrace 20",
             "--args"},
            program, check, task);
}

void be_a_rank(const Check& check, Case task) {
  const dist::ProcessGroup group = dist::init_process_group({.device = "cpu", .threads = 1});
  group.barrier();  // No rank may leave while another is still setting up.
  task.ranks = group.world_size();
  print_to(output_path(task, group.rank()));
  Journal journal(job_folder(task), group.rank());
  std::thread watcher([&] { watch_job(task, journal); });
  journal.write(work(check, task, group, journal));
  watcher.join();
  std::abort();  // The watcher ends the process.
}

}  // namespace course
