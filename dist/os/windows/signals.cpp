// A stop request comes from the console, or from a launcher, which sets a named event. Either way
// it arrives on a thread of the system's.
#include "lockstep/dist/os/signals.h"

#include <atomic>
#include <csignal>
#include <mutex>
#include <set>

#include "lockstep/dist/os/windows/native.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {
namespace {

constexpr std::tuple<int, const char*, const char*> kKnownEndings[] = {
    {kAborted, "an abort", "an uncaught exception or a failed assertion"},
    {kAccessViolation, "an access violation", "an invalid memory access or a stack overflow"},
    {kClosedPipe, "a closed pipe", "its reader left"},
    {kConsoleClosed, "a closed console", "its window closed"},
    {kCtrlC, "Ctrl-C", "it was interrupted"},
    {kDivisionByZero, "a division by zero", "of integers"},
    {kIllegalInstruction, "an illegal instruction", "one that this CPU lacks"},
    {kKilled, "another process", "Task Manager, taskkill or the like"},
    {kLostPage, "a page that could not be read", "the drive of a mapped file failed or went away"},
    {kToldToEnd, "a request to end", "from a launcher, or Windows is shutting down"},
};

// Never closed: the system's thread may still be writing when the queue ends.
const Pipe& signal_pipe() {
  static const Pipe& pipe = *new Pipe;
  return pipe;
}

std::atomic<bool> has_queue = false;

// One Ctrl-C arrives twice: from the console, and passed on by the launcher.
constexpr int64_t kSameKeyPressNs = 1'000'000'000;
std::atomic<int> first_stop_signal = 0, stop_handler_users = 0;
std::atomic<int64_t> first_stop_signal_ns = 0;

// False if it should end the process.
bool take_signal(int number) {
  if (queue_signal(number)) return true;
  if (stop_handler_users == 0) return false;
  if (first_stop_signal != 0)
    return number != kCtrlC || activity::now_ns() - first_stop_signal_ns < kSameKeyPressNs;
  first_stop_signal_ns = activity::now_ns();
  first_stop_signal = number;
  return true;
}

void end_by(int number) { TerminateProcess(GetCurrentProcess(), exit_code_for(number)); }

// For std::raise, and for Ctrl-C while the C library has a handler, which it forgets on each use.
void on_raised_signal(int number) {
  std::signal(number, on_raised_signal);
  raise_signal(number);
}
void (*outer_interrupt)(int), (*outer_termination)(int);
std::mutex stop_handlers_mutex;

BOOL WINAPI on_console_event(DWORD event) {
  if (event == CTRL_C_EVENT || event == CTRL_BREAK_EVENT) return take_signal(kCtrlC);
  // The process ends when this returns, and else after five seconds: the time that there is to
  // save.
  if (take_signal(event == CTRL_CLOSE_EVENT ? kConsoleClosed : kToldToEnd)) Sleep(INFINITE);
  return FALSE;
}

std::wstring event_name(DWORD process, int number) {
  return os::widen(fmt::format(R"(Local\lockstep-signal-{}-{})", process, number));
}

void CALLBACK on_signal_event(void* signal, BOOLEAN /*timed_out*/) {
  raise_signal(*static_cast<Signal*>(signal));
}

// From before main, so that a launcher reaches a rank that is still loading its data.
[[maybe_unused]] const bool is_listening = [] {
  static Signal sendable[] = {kCtrlC, kConsoleClosed, kToldToEnd};
  for (Signal& number : sendable) {
    HANDLE wait = nullptr;
    HANDLE event = CreateEventW(os::private_to_user(), FALSE, FALSE,
                                event_name(GetCurrentProcessId(), number).c_str());
    RegisterWaitForSingleObject(&wait, event, on_signal_event, &number, INFINITE,
                                WT_EXECUTEINWAITTHREAD);
  }
  std::signal(SIGABRT, [](int) { end_by(kAborted); });  // Or it would pass for exit(3).
  return SetConsoleCtrlHandler(on_console_event, TRUE) != 0;
}();

}  // namespace

bool queue_signal(int number) {
  if (!has_queue) return false;
  const auto byte = static_cast<char>(number);
  write_some(signal_pipe().writer, {&byte, 1});
  return true;
}

void send_signal(DWORD process, int number) {
  const Handle event =
      own(OpenEventW(EVENT_MODIFY_STATE, FALSE, event_name(process, number).c_str()));
  if (event) SetEvent(native(event));
}

std::thread start_background_thread(std::function<void()> body) {
  return std::thread(std::move(body));
}

SignalQueue::SignalQueue() {
  signal_pipe();
  LOCKSTEP_REQUIRE(!has_queue.exchange(true),
                   "this process already supervises a job. Wait for it to end.");
}

SignalQueue::~SignalQueue() {
  has_queue = false;
  for (char unread[64]; read_some(handle(), unread) > 0u;) continue;
}

const Handle& SignalQueue::handle() const { return signal_pipe().reader; }

int SignalQueue::next(const Children& /*children*/) {
  char byte = 0;
  read_some(handle(), {&byte, 1});
  return byte == kChildHasEnded ? kChildEnded : static_cast<unsigned char>(byte);
}

StopSignals::StopSignals() {
  const std::lock_guard lock(stop_handlers_mutex);
  if (stop_handler_users == 0) {
    clear();
    outer_interrupt = std::signal(SIGINT, on_raised_signal);
    outer_termination = std::signal(SIGTERM, on_raised_signal);
  }
  ++stop_handler_users;
}

StopSignals::~StopSignals() {
  const std::lock_guard lock(stop_handlers_mutex);
  if (--stop_handler_users > 0) return;
  std::signal(SIGINT, outer_interrupt);
  std::signal(SIGTERM, outer_termination);
}

int StopSignals::received() { return first_stop_signal; }
void StopSignals::clear() { first_stop_signal = 0; }

void raise_signal(int number) {
  if (!take_signal(number)) end_by(number);
}

bool is_crash(int signal) {
  return std::set<int>{kAborted, kAccessViolation, kDivisionByZero, kIllegalInstruction, kLostPage}
      .contains(signal);
}
// With SIGUSR1, SIGUSR2 and SIGXCPU, by which a Linux rank may stop the job.
bool is_stop_request(int signal) {
  return std::set<int>{kCtrlC, kToldToEnd, kConsoleClosed, kClosedPipe, 10, 12, 24}.contains(
      signal);
}
bool asks_to_leave(int signal) { return signal == kToldToEnd || signal == kConsoleClosed; }
bool is_closed_pipe(int signal) { return signal == kClosedPipe; }

std::string signal_name(int number) {
  for (const auto& [known, name, meaning] : kKnownEndings) {
    if (known == number) return name;
  }
  return fmt::format("signal {}", number);
}

std::string explain_signal(int number) {
  for (const auto& [known, name, meaning] : kKnownEndings) {
    if (known == number) return fmt::format("{} ({})", name, meaning);
  }
  return signal_name(number);
}

}  // namespace lockstep::dist::detail
