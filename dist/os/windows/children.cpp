// The children are a job object, which Windows ends when the launcher's handle to it closes.
#include "lockstep/dist/os/children.h"

#include "lockstep/dist/os/windows/command_line.h"
#include "lockstep/dist/os/windows/native.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {
namespace {

constexpr std::pair<DWORD, Signal> kFatalExceptions[] = {
    {EXCEPTION_ACCESS_VIOLATION, kAccessViolation},
    {EXCEPTION_STACK_OVERFLOW, kAccessViolation},
    {EXCEPTION_ILLEGAL_INSTRUCTION, kIllegalInstruction},
    {EXCEPTION_IN_PAGE_ERROR, kLostPage},
    {EXCEPTION_INT_DIVIDE_BY_ZERO, kDivisionByZero},
    {0xC0000374, kAborted},  // A damaged heap.
    {0xC0000409, kAborted},  // The C library's abort.
    {CONTROL_C_EXIT, kCtrlC},
};

ExitStatus killed_by(int signal) { return {signal, 128 + signal}; }

ExitStatus status_of(DWORD code) {
  for (const auto& [known, signal] : kFatalExceptions) {
    if (code == known) return killed_by(signal);
  }
  const DWORD ours = code - exit_code_for(0);
  return ours <= kToldToEnd ? killed_by(static_cast<int>(ours))
                            : ExitStatus{0, static_cast<int>(code)};
}

// A child's id stays its own while this lives. Its end comes to the SignalQueue.
class WatchedChild {
 public:
  explicit WatchedChild(HANDLE process) : process_(own(process)) {
    RegisterWaitForSingleObject(&wait_, process, on_end, nullptr, INFINITE, WT_EXECUTEONLYONCE);
  }
  ~WatchedChild() { UnregisterWait(wait_); }
  WatchedChild(const WatchedChild&) = delete;
  WatchedChild& operator=(const WatchedChild&) = delete;

  std::optional<ExitStatus> wait(DWORD milliseconds) const {
    DWORD code = 0;
    if (WaitForSingleObject(native(process_), milliseconds) == WAIT_TIMEOUT) return std::nullopt;
    GetExitCodeProcess(native(process_), &code);
    return status_of(code);
  }

 private:
  static void CALLBACK on_end(void* /*unused*/, BOOLEAN /*timed_out*/) {
    queue_signal(kChildHasEnded);
  }

  Handle process_;
  HANDLE wait_ = nullptr;
};

// A child is in the job from its first instant, so that no kill of the launcher can miss it.
class JobAttribute {
 public:
  explicit JobAttribute(HANDLE job) : job_(job) {
    constexpr DWORD_PTR kJobList = 0x2000D;  // PROC_THREAD_ATTRIBUTE_JOB_LIST
    SIZE_T bytes = sizeof room_;
    InitializeProcThreadAttributeList(list(), 1, 0, &bytes);
    UpdateProcThreadAttribute(list(), 0, kJobList, static_cast<void*>(&job_), sizeof job_, nullptr,
                              nullptr);
  }
  ~JobAttribute() { DeleteProcThreadAttributeList(list()); }
  JobAttribute(const JobAttribute&) = delete;
  JobAttribute& operator=(const JobAttribute&) = delete;

  LPPROC_THREAD_ATTRIBUTE_LIST list() {
    return reinterpret_cast<LPPROC_THREAD_ATTRIBUTE_LIST>(room_);
  }

 private:
  HANDLE job_;
  uint64_t room_[32] = {};
};

// None if there is no such stream.
Handle inheritable(HANDLE handle) {
  HANDLE self = GetCurrentProcess(), copy = nullptr;
  if (handle != INVALID_HANDLE_VALUE)
    DuplicateHandle(self, handle, self, &copy, 0, TRUE, DUPLICATE_SAME_ACCESS);
  return own(copy);
}

std::vector<DWORD> members_of(const Handle& job) {
  struct {
    JOBOBJECT_BASIC_PROCESS_ID_LIST list;
    ULONG_PTR more[4095];
  } found{};
  QueryInformationJobObject(native(job), JobObjectBasicProcessIdList, &found, sizeof found,
                            nullptr);
  const ULONG_PTR* ids = found.list.ProcessIdList;
  return {ids, ids + found.list.NumberOfProcessIdsInList};
}

}  // namespace

struct Children::State {
  Handle job = own(CreateJobObjectW(nullptr, nullptr));
  std::map<int, WatchedChild> unreaped;
};

Handle inheritable_copy(const Handle& handle) {
  Handle copy = inheritable(native(handle));
  LOCKSTEP_REQUIRE(copy, "the launcher has too many open handles");
  return copy;
}

std::string channel_address(int number) {
  struct {
    FILE_NAME_INFO name;
    wchar_t more[MAX_PATH];
  } found{};
  HANDLE pipe = native(number);
  if (GetFileType(pipe) != FILE_TYPE_PIPE ||
      GetFileInformationByHandleEx(pipe, FileNameInfo, &found, sizeof found) == 0)
    return "none";
  return fmt::format(
      "{}:{}", number,
      os::narrow({found.name.FileName, found.name.FileNameLength / sizeof(wchar_t)}));
}

bool write_to_channel(int number, std::string_view bytes) {
  DWORD wrote = 0;
  return WriteFile(native(number), bytes.data(), static_cast<DWORD>(bytes.size()), &wrote,
                   nullptr) != 0;
}

// Task Manager and taskkill give their victim the code 1, and PowerShell -1.
ExitStatus status_without_exit(ExitStatus status) {
  return std::abs(status.code) == 1 ? killed_by(kKilled) : status;
}

Children::Children() : state_(std::make_unique<State>()) {
  JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits{};
  limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE;
  LOCKSTEP_REQUIRE(
      os::succeeded(SetInformationJobObject(native(state_->job), JobObjectExtendedLimitInformation,
                                            &limits, sizeof limits)),
      "the launcher cannot make a job object: {}", os::last_error().message());
  // Ranks inherit this. A crash would otherwise wait for someone to close its dialog.
  SetErrorMode(GetErrorMode() | SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX);
}

Children::~Children() {
  kill();
  for (const auto& [id, child] : state_->unreaped) child.wait(INFINITE);
}

int Children::spawn(const std::string& program, const std::vector<std::string>& arguments,
                    const Environment& environment, bool reads_input, const Handle& out,
                    const Handle& err) {
  const std::wstring path = find_program(program);
  std::wstring line = command_line(arguments), variables;
  for (const auto& [name, value] : environment) variables += os::widen(name + "=" + value) + L'\0';

  const Handle nothing = own(CreateFileW(L"NUL", GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_WRITE,
                                         nullptr, OPEN_EXISTING, 0, nullptr));
  const Handle streams[] = {
      inheritable(reads_input ? GetStdHandle(STD_INPUT_HANDLE) : native(nothing)),
      inheritable(native(out ? out : standard_stream(/*of_errors=*/false))),
      inheritable(native(err ? err : standard_stream(/*of_errors=*/true)))};
  JobAttribute job(native(state_->job));
  STARTUPINFOEXW start{.StartupInfo = {.cb = sizeof start,
                                       .dwFlags = STARTF_USESTDHANDLES,
                                       .hStdInput = native(streams[0]),
                                       .hStdOutput = native(streams[1]),
                                       .hStdError = native(streams[2])},
                       .lpAttributeList = job.list()};
  PROCESS_INFORMATION child{};
  if (!os::succeeded(CreateProcessW(path.c_str(), line.data(), nullptr, nullptr, TRUE,
                                    CREATE_UNICODE_ENVIRONMENT | EXTENDED_STARTUPINFO_PRESENT,
                                    variables.data(), nullptr, &start.StartupInfo, &child)))
    fail<InputError>("cannot start \"{}\": {}.", program, os::last_error().message());
  if (child.hProcess == nullptr)  // Wine starts a program of Linux, but cannot wait for it.
    fail<InputError>("cannot supervise \"{}\", which is no Windows program.", program);
  CloseHandle(child.hThread);
  return state_->unreaped.emplace(child.dwProcessId, child.hProcess).first->first;
}

std::optional<ExitStatus> Children::reap(int child) {
  const std::optional<ExitStatus> status = state_->unreaped.at(child).wait(0);
  if (status) state_->unreaped.erase(child);
  return status;
}

bool Children::is_suspended(int /*child*/) const { return false; }  // Windows has no Ctrl-Z.

// Any other program hears of Ctrl-C from the console, and can only be killed. It is, after the
// grace period: it may be a script that waits for a rank, or the console itself.
void Children::signal(int number) const {
  for (const DWORD member : members_of(state_->job)) send_signal(member, number);
}

void Children::ask_to_stop(int number) const {
  signal(number == kClosedPipe ? kToldToEnd : number);
}

void Children::kill() const { TerminateJobObject(native(state_->job), exit_code_for(kKilled)); }

}  // namespace lockstep::dist::detail
