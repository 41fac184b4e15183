#include "lockstep/dist/launcher/supervisor.h"

#include <sys/socket.h>

#include <cstring>
#include <limits>

#include "lockstep/dist/launcher/verdict.h"
#include "lockstep/dist/os/signals.h"

namespace lockstep::dist::launcher {
namespace {

constexpr double kNoDeadline = std::numeric_limits<double>::infinity();
// How long the other ranks get to end by themselves, when how they end may change the report.
constexpr double kSettleSeconds = 2;
// After a failure there is nothing left to save, so the grace period is short.
constexpr double kGraceAfterFailureSeconds = 3;
// Tools such as timeout deliver one signal twice. A person takes longer.
constexpr double kSecondInterruptSeconds = 0.5;

// On macOS a bound port refuses a second bind and swallows connections, so it cannot be kept for a
// program that may know nothing of the inherited socket.
#ifdef __linux__
constexpr bool kBoundPortsCanBeShared = true;
#else
constexpr bool kBoundPortsCanBeShared = false;
#endif

// One run of all local ranks. It sleeps in poll() until a rank writes or ends, a signal arrives or
// a deadline passes. Ranks that must stop get SIGTERM, or the launcher's own signal, then SIGKILL.
class Attempt {
 public:
  Attempt(const Job& job, SignalQueue& signals, Console& console)
      : job_(job),
        signals_(signals),
        console_(console),
        history_{.relays_output = job.tag_output} {}

  void start(const Program& program, int restarts) {
    meeting_ = arrange_meeting(job_);
    if (program.is_lockstep) listen(meeting_.socket.get(), SOMAXCONN);
    if (!program.is_lockstep && !kBoundPortsCanBeShared) meeting_.socket = Fd();
    for (int local = 0; local < job_.nproc; ++local) {
      Worker& worker = workers_.emplace_back(job_, local, console_);
      worker.start(children_, program.path, rank_environment(job_, meeting_, local, restarts),
                   local == 0 ? meeting_.socket.get() : -1);
    }
    // If rank 0 dies, its port must refuse connections rather than queue them.
    if (program.is_lockstep) meeting_.socket = Fd();
  }

  History finish() {
    while (history_.endings.size() < workers_.size()) {
      exchange_output();
      while (const int number = signals_.next()) on_signal(number);
      if (clock_.now() >= terminate_at_) {
        ask_to_stop(SIGTERM, std::min(job_.grace_seconds, kGraceAfterFailureSeconds));
      }
      if (clock_.now() >= kill_at_) kill_the_rest();
    }
    return history_;
  }

 private:
  void exchange_output() {
    std::vector<pollfd> watches{{signals_.descriptor(), POLLIN, 0},
                                {console_.waiting_stream(), POLLOUT, 0}};
    for (const Worker& worker : workers_) worker.add_watches(watches);
    const double seconds = std::min(terminate_at_, kill_at_) - clock_.now();
    // The clock leaves out long gaps, so it must be read often while a deadline runs.
    const double tick = seconds == kNoDeadline ? 60 : detail::kTickSeconds;
    poll(watches.data(), watches.size(),
         static_cast<int>(std::clamp(seconds, 0., tick) * 1000) + 1);
    for (const pollfd& watch : watches) {
      if (watch.revents == 0) continue;
      for (Worker& worker : workers_) worker.receive(watch.fd);
    }
    console_.flush(0);
  }

  void on_signal(int number) {
    switch (number) {
      case SIGCHLD:
        return collect_endings();
      case SIGUSR1:
      case SIGUSR2:
        return children_.signal(number);
      case SIGTSTP:
        return suspend();
      default:
        return on_stop_signal(number);
    }
  }

  // Ctrl-Z reaches only the terminal's foreground group, which the ranks are not in.
  void suspend() {
    children_.signal(SIGTSTP);
    raise(SIGSTOP);
    children_.signal(SIGCONT);
  }

  void on_stop_signal(int number) {
    if (history_.stop_signal == 0) {
      history_.stop_signal = number;
      stop_signal_at_ = clock_.now();
      ask_to_stop(number == SIGPIPE ? SIGTERM : number, job_.grace_seconds);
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
        terminate_at_ = std::min(terminate_at_, clock_.now() + patience_after(*ending));
      }
      history_.endings.push_back(std::move(*ending));
    }
  }

  double patience_after(const Ending& ending) const {
    if (ending.code == 0) return kNoDeadline;
    if (stopped_in_order(ending)) return job_.grace_seconds;  // Another may still be saving.
    // The rank that it blames may still be unwinding; others may meet the same bad input.
    const bool bad_input = ending.code == kBadInputCode && !ending.testimony.error.empty();
    return ending.testimony.blames_peer || bad_input ? kSettleSeconds : 0;
  }

  void ask_to_stop(int number, double grace_seconds) {
    terminate_at_ = kNoDeadline;
    if (std::exchange(asked_to_stop_, true)) return;
    children_.signal(number);
    children_.signal(SIGCONT);  // A suspended rank would not act on it.
    kill_at_ = clock_.now() + grace_seconds;
  }

  void kill_the_rest() {
    kill_at_ = kNoDeadline;
    const size_t left = workers_.size() - history_.endings.size();
    if (left > 0) console_.notice(fmt::format("killing {} rank(s) that did not stop", left));
    children_.signal(SIGKILL);
  }

  const Job& job_;
  SignalQueue& signals_;
  Console& console_;
  Children children_;  // First, so that its guardian is forked before any descriptor is opened.
  Meeting meeting_;
  std::deque<Worker> workers_;
  History history_;
  detail::AwakeClock clock_;
  bool asked_to_stop_ = false;
  double stop_signal_at_ = 0;
  double terminate_at_ = kNoDeadline;
  double kill_at_ = kNoDeadline;
};

int run_attempts(const Job& job, const Program& program, Console& console) {
  SignalQueue signals;
  for (int restarts = 0;; ++restarts) {
    Attempt attempt(job, signals, console);
    attempt.start(program, restarts);
    const Verdict verdict = judge(attempt.finish());
    console.write(STDERR_FILENO, verdict.report);
    if (!verdict.worth_restarting || restarts == job.max_restarts) return verdict.code;
    console.notice(fmt::format("restart {} of {}", restarts + 1, job.max_restarts));
  }
}

}  // namespace

int supervise(const Job& job, const Program& program) {
  Console console;
  int code = 0;
  try {
    code = run_attempts(job, program, console);
  } catch (...) {
    console.flush(-1);
    throw;
  }
  // The ranks are gone and our handlers with them, so a signal can end this wait.
  if (console.error() != EPIPE) console.flush(-1);
  LOCKSTEP_REQUIRE(code != 0 || console.error() == 0, "the ranks' output was lost: {}",
                   std::strerror(console.error()));
  return code;
}

}  // namespace lockstep::dist::launcher
