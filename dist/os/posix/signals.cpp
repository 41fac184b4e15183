#include "lockstep/dist/os/signals.h"

#include <signal.h>
#include <time.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <mutex>
#include <set>
#include <tuple>

#include "lockstep/dist/os/posix/native.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {
namespace {

constexpr std::tuple<int, const char*, const char*> kKnownSignals[] = {
    {SIGABRT, "SIGABRT", "it aborted: an uncaught exception or a failed assertion"},
    {SIGBUS, "SIGBUS", "a mapped file shrank, or its file system is full"},
    {SIGFPE, "SIGFPE", "an integer division by zero"},
    {SIGHUP, "SIGHUP", "its terminal closed"},
    {SIGILL, "SIGILL", "an instruction that this CPU lacks"},
    {SIGINT, "SIGINT", "it was interrupted"},
    {SIGKILL, "SIGKILL", "kill -9, or the system ran out of memory: see dmesg"},
    {SIGPIPE, "SIGPIPE", "it wrote to a closed pipe"},
    {SIGQUIT, "SIGQUIT", "it was told to quit"},
    {SIGSEGV, "SIGSEGV", "a segmentation fault: an invalid memory access or a stack overflow"},
    {SIGTERM, "SIGTERM", "another process told it to end"},
    {SIGUSR1, "SIGUSR1", "it does not handle this signal"},
    {SIGUSR2, "SIGUSR2", "it does not handle this signal"},
    {SIGXCPU, "SIGXCPU", "it reached its limit of CPU time"},
    {SIGXFSZ, "SIGXFSZ", "it reached its limit of file size"},
};

// Never closed: a handler on another thread may still be writing when the queue ends.
const Pipe& signal_pipe() {
  static const Pipe& pipe = *new Pipe;
  return pipe;
}

// The handlers that ours replaced. Plain arrays outlive any static user.
using OuterHandlers = std::optional<struct sigaction>[NSIG];
OuterHandlers outside_queue, outside_stop;

void replace_handler(OuterHandlers& outer, int number, void (*handler)(int), int flags) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = flags;
  sigaction(number, &action, &outer[number].emplace(action));
}

void restore_handlers(OuterHandlers& outer) {
  for (int number = 0; number < NSIG; ++number) {
    if (const auto action = std::exchange(outer[number], {})) sigaction(number, &*action, nullptr);
  }
}

std::atomic<int> signal_pipe_writer = -1;

void enqueue_signal(int number) {
  const int saved = errno;
  const auto byte = static_cast<char>(number);
  [[maybe_unused]] const ssize_t written = write(signal_pipe_writer, &byte, 1);
  errno = saved;
}

// One Ctrl-C can arrive twice: from the terminal, and passed on by a launcher.
constexpr int64_t kSameKeyPressMs = 1000;
std::atomic<int> first_stop_signal{0};
std::atomic<int64_t> first_stop_signal_ms{0};
std::mutex stop_handlers_mutex;
int stop_handler_users = 0;

void note_stop_signal(int number) {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  const int64_t now_ms = int64_t{now.tv_sec} * 1000 + now.tv_nsec / 1'000'000;
  if (first_stop_signal == 0) {
    first_stop_signal_ms = now_ms;
    first_stop_signal = number;
  } else if (number == SIGINT && now_ms - first_stop_signal_ms >= kSameKeyPressMs) {
    signal(SIGINT, SIG_DFL);
    raise(SIGINT);
  }
}

}  // namespace

std::thread start_background_thread(std::function<void()> body) {
  std::thread thread;
  with_signals_blocked([&] { thread = std::thread(std::move(body)); });
  return thread;
}

void with_signals_blocked(const std::function<void()>& work) {
  struct OuterMask {
    ~OuterMask() { pthread_sigmask(SIG_SETMASK, &mask, nullptr); }
    sigset_t mask;
  } outer{};
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &outer.mask);
  work();
}

SignalQueue::SignalQueue() {
  signal_pipe().writer.make_private_and_nonblocking();
  LOCKSTEP_REQUIRE(signal_pipe_writer.exchange(signal_pipe().writer.number()) < 0,
                   "this process already supervises a job. Wait for it to end.");
  for (const int number :
       {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGPIPE, SIGXCPU}) {
    struct sigaction old{};
    sigaction(number, nullptr, &old);
    if (number == SIGHUP && old.sa_handler == SIG_IGN) continue;  // Under nohup.
    replace_handler(outside_queue, number, enqueue_signal, 0);
  }
  // Ranks inherit this. They are not in the terminal's foreground group, and would otherwise be
  // suspended without a word for reading from it, or under `stty tostop` for writing to it.
  for (const int number : {SIGTTIN, SIGTTOU}) replace_handler(outside_queue, number, SIG_IGN, 0);
}

SignalQueue::~SignalQueue() {
  restore_handlers(outside_queue);
  for (char unread[64]; read_some(handle(), unread) > 0u;) continue;
  signal_pipe_writer = -1;
}

const Handle& SignalQueue::handle() const { return signal_pipe().reader; }

int SignalQueue::next(const Children& children) {
  for (char byte = 0; read_some(handle(), {&byte, 1}) == 1u;) {
    const int number = static_cast<unsigned char>(byte);
    if (number == SIGCHLD) return kChildEnded;
    if (number != SIGUSR1 && number != SIGUSR2 && number != SIGTSTP) return number;
    children.signal(number);
    if (number != SIGTSTP) continue;
    // Ctrl-Z reaches only the terminal's foreground group, which the ranks are not in.
    raise(SIGSTOP);
    children.signal(SIGCONT);
  }
  return 0;
}

StopSignals::StopSignals() {
  const std::lock_guard lock(stop_handlers_mutex);
  if (stop_handler_users++ > 0) return;
  clear();
  for (const int number : {SIGINT, SIGTERM, SIGUSR1}) {
    replace_handler(outside_stop, number, note_stop_signal, SA_RESTART);
  }
  // Only where they would be fatal: nohup ignores one, and a program may have a use for another.
  for (const int number : {SIGHUP, SIGPIPE, SIGUSR2, SIGXCPU}) {
    struct sigaction old{};
    sigaction(number, nullptr, &old);
    if (old.sa_handler == SIG_DFL)
      replace_handler(outside_stop, number, note_stop_signal, SA_RESTART);
  }
}

StopSignals::~StopSignals() {
  const std::lock_guard lock(stop_handlers_mutex);
  if (--stop_handler_users == 0) restore_handlers(outside_stop);
}

int StopSignals::received() { return first_stop_signal; }
void StopSignals::clear() { first_stop_signal = 0; }

void raise_signal(int number) { raise(number); }

bool is_crash(int signal) {
  return std::set{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV}.contains(signal);
}
bool is_stop_request(int signal) {
  return std::set{SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGUSR1, SIGUSR2, SIGXCPU}.contains(signal);
}
bool asks_to_leave(int signal) { return signal == SIGTERM || signal == SIGHUP; }
bool is_closed_pipe(int signal) { return signal == SIGPIPE; }

std::string signal_name(int number) {
  for (const auto& [known, name, meaning] : kKnownSignals) {
    if (known == number) return name;
  }
  return fmt::format("signal {}", number);
}

std::string explain_signal(int number) {
  for (const auto& [known, name, meaning] : kKnownSignals) {
    if (known == number) return fmt::format("signal {}, {} ({})", number, name, meaning);
  }
  return signal_name(number);
}

}  // namespace lockstep::dist::detail
