#include "lockstep/dist/os/signals.h"

#include <atomic>

#include "lockstep/dist/os/pipe.h"

namespace lockstep::dist::launcher {
namespace {

struct KnownSignal {
  int number;
  const char* name;
  const char* meaning;
};

constexpr KnownSignal kKnownSignals[] = {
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

const KnownSignal* find_known_signal(int number) {
  for (const KnownSignal& known : kKnownSignals) {
    if (known.number == number) return &known;
  }
  return nullptr;
}

// Never closed: a handler on another thread may still be writing when the queue ends.
const Pipe& signal_pipe() {
  static const Pipe& pipe = *new Pipe(open_pipe());
  return pipe;
}

std::atomic<int> signal_pipe_writer = -1;

void enqueue_signal(int number) {
  const int saved = errno;
  const auto byte = static_cast<unsigned char>(number);
  [[maybe_unused]] const ssize_t written = write(signal_pipe_writer, &byte, 1);
  errno = saved;
}

}  // namespace

SignalQueue::SignalQueue() {
  detail::make_private_and_nonblocking(signal_pipe().writer);
  LOCKSTEP_REQUIRE(signal_pipe_writer.exchange(signal_pipe().writer.get()) < 0,
                   "this process already supervises a job. Wait for it to end.");
  struct sigaction action{};
  action.sa_handler = enqueue_signal;
  action.sa_flags = SA_NOCLDSTOP;
  for (const int number :
       {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGPIPE}) {
    struct sigaction old{};
    sigaction(number, nullptr, &old);
    if (number == SIGHUP && old.sa_handler == SIG_IGN) continue;  // Under nohup.
    sigaction(number, &action, nullptr);
    replaced_.emplace_back(number, old);
  }
  // Ranks inherit this. They are not in the terminal's foreground group, and would otherwise be
  // suspended without a word for reading from it, or under `stty tostop` for writing to it.
  action.sa_handler = SIG_IGN;
  for (const int number : {SIGTTIN, SIGTTOU}) {
    sigaction(number, &action, &replaced_.emplace_back(number, action).second);
  }
}

SignalQueue::~SignalQueue() {
  for (const auto& [number, old] : replaced_) sigaction(number, &old, nullptr);
  while (next() != 0) {
  }
  signal_pipe_writer = -1;
}

int SignalQueue::descriptor() const { return signal_pipe().reader.get(); }

int SignalQueue::next() {
  unsigned char byte = 0;
  return read(descriptor(), &byte, 1) == 1 ? byte : 0;
}

std::string signal_name(int number) {
  const KnownSignal* known = find_known_signal(number);
  return known != nullptr ? known->name : fmt::format("signal {}", number);
}

std::string explain_signal(int number) {
  const KnownSignal* known = find_known_signal(number);
  if (known == nullptr) return signal_name(number);
  return fmt::format("signal {}, {} ({})", number, known->name, known->meaning);
}

}  // namespace lockstep::dist::launcher
