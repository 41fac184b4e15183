#include "lockstep/dist/launcher/supervisor.h"

#include <algorithm>
#include <csignal>
#include <limits>

#include "lockstep/dist/launcher/exit_watch.h"
#include "lockstep/dist/launcher/other_machines.h"
#include "lockstep/dist/os/signals.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {
namespace {

constexpr double kNoDeadline = std::numeric_limits<double>::infinity();
// How long the other ranks get to end by themselves, when how they end may change the report.
constexpr double kSettleSeconds = 2;
// After a failure there is nothing left to save, so the grace period is short.
constexpr double kGraceAfterFailureSeconds = 3;
// Tools such as timeout deliver one signal twice. A person takes longer.
constexpr double kSecondInterruptSeconds = 0.5;

// One run of all local ranks. It sleeps until a rank writes or ends, a signal arrives or
// a deadline passes. Ranks that must stop get SIGTERM, or the launcher's own signal, then SIGKILL.
class Attempt {
 public:
  Attempt(const Job& job, const Program& program, int restarts, SignalQueue& signals,
          Console& console)
      : job_(job), signals_(signals), console_(console), history_{.relays_output = job.tag_output} {
    if (program.is_lockstep) master_.socket = listen_on(std::move(master_.socket));
    // Any other program may know nothing of the inherited socket, and bind the port itself.
    if (!program.is_lockstep && !kBoundPortsCanBeShared) master_.socket = Handle();
    const Handle none;
    for (int local = 0; local < job_.nproc; ++local) {
      Worker& worker = workers_.emplace_back(job_, local, console_);
      worker.start(children_, program.path, rank_environment(job_, master_, local, restarts),
                   local == 0 ? master_.socket : none);
    }
    // If rank 0 dies, its port must refuse connections rather than queue them.
    if (program.is_lockstep) master_.socket = Handle();
  }

  History finish() {
    while (history_.endings.size() < workers_.size()) {
      exchange_output();
      while (const int number = signals_.next(children_)) {
        number == SignalQueue::kChildEnded ? collect_endings() : on_stop_signal(number);
      }
      if (clock_.now() >= terminate_at_) {
        ask_to_stop(SIGTERM, std::min(job_.grace_seconds, kGraceAfterFailureSeconds));
      }
      if (clock_.now() >= kill_at_) kill_the_rest();
      if (!asked_to_stop_) exit_watch_.check(workers_, children_, console_, clock_.now());
    }
    return of_survivors(history_);
  }

 private:
  void exchange_output() {
    poller_.clear();
    poller_.watch(signals_.handle());
    console_.watch_with(poller_);
    for (const Worker& worker : workers_) worker.watch_with(poller_);
    const double seconds = std::min(terminate_at_, kill_at_) - clock_.now();
    // The clock leaves out long gaps, so it must be read often while a deadline runs.
    poller_.wait(seconds == kNoDeadline && !exit_watch_.is_counting()
                     ? 60
                     : std::min(seconds, kTickSeconds));
    for (Worker& worker : workers_) worker.receive(poller_);
    console_.flush(/*wait=*/false);
  }

  void on_stop_signal(int number) {
    if (history_.stop_signal == 0) {
      history_.stop_signal = number;
      stop_signal_at_ = clock_.now();
      ask_to_stop(number, job_.grace_seconds);
    } else if (number == SIGINT && clock_.now() > stop_signal_at_ + kSecondInterruptSeconds) {
      kill_at_ = 0;
    }
  }

  void collect_endings() {
    for (Worker& worker : workers_) {
      std::optional<Ending> ending = worker.reap(children_);
      if (!ending) continue;
      if (!asked_to_stop_) {
        ++history_.unprompted;
        terminate_at_ = std::min(terminate_at_, clock_.now() + wait_after(*ending));
      }
      if (ending->report.is_elastic && is_crash(ending->signal)) {
        console_.notice(fmt::format("rank {} (process {}) was killed by {}", ending->rank,
                                    ending->pid, explain_signal(ending->signal)));
      }
      history_.endings.push_back(std::move(*ending));
    }
    const auto matters = [&](const Worker& worker) {
      return worker.is_running() && !was_dropped(history_, worker.ending().pid);
    };
    if (history_.endings.size() < workers_.size() &&
        std::none_of(workers_.begin(), workers_.end(), matters))
      kill_at_ = 0;
  }

  double wait_after(const Ending& ending) const {
    if (ending.code == 0) return kNoDeadline;
    if (stopped_in_order(ending)) return job_.grace_seconds;  // Another may still be saving.
    if (ending.report.is_elastic) return kNoDeadline;         // The others decide whether to go on.
    // The rank that it blames may still be unwinding; others may meet the same bad input.
    const bool bad_input = ending.code == kBadInputCode && !ending.report.error.empty();
    return ending.report.blames_peer || bad_input ? kSettleSeconds : 0;
  }

  void ask_to_stop(int number, double grace_seconds) {
    terminate_at_ = kNoDeadline;
    if (std::exchange(asked_to_stop_, true)) return;
    children_.ask_to_stop(number);
    kill_at_ = clock_.now() + grace_seconds;
  }

  void kill_the_rest() {
    kill_at_ = kNoDeadline;
    const size_t left = workers_.size() - history_.endings.size();
    if (left > 0) console_.notice(fmt::format("killing {} rank(s) that did not stop", left));
    children_.kill();
  }

  const Job& job_;
  SignalQueue& signals_;
  Console& console_;
  Children children_;  // First, so that its guardian is forked before any descriptor is opened.
  MasterAddress master_ = choose_master_address(job_);
  std::deque<Worker> workers_;
  History history_;
  ExitWatch exit_watch_;
  Poller poller_;
  AwakeClock clock_;
  bool asked_to_stop_ = false;
  double stop_signal_at_ = 0;
  double terminate_at_ = kNoDeadline;
  double kill_at_ = kNoDeadline;
};

Verdict run_attempts(const Job& job, const Program& program, Console& console) {
  SignalQueue signals;
  for (int restarts = 0;; ++restarts) {
    Attempt attempt(job, program, restarts, signals, console);
    Verdict verdict = judge(attempt.finish());
    console.write(/*is_error=*/true, verdict.report);
    if (!verdict.worth_restarting || restarts == job.max_restarts) return verdict;
    console.notice(fmt::format("restart {} of {}", restarts + 1, job.max_restarts));
  }
}

}  // namespace

int supervise(const Job& job, const Program& program) {
  reserve_standard_streams();
  Console console;
  const OtherMachines others(job);
  Verdict verdict;
  try {
    verdict = run_attempts(job, program, console);
  } catch (const std::exception& error) {
    console.flush(/*wait=*/true);
    others.tell_of(error);
    throw;
  }
  // The ranks are gone and our handlers with them, so a signal can end this wait.
  if (console.error() != std::errc::broken_pipe) console.flush(/*wait=*/true);
  others.tell_of(verdict);
  LOCKSTEP_REQUIRE(verdict.code != 0 || !console.error(), "the ranks' output was lost: {}",
                   console.error().message());
  return verdict.code;
}

}  // namespace lockstep::dist::detail
