// This process's environment, terminal and limits.
#include "lockstep/kernels/os/windows/win32.h"

// These need the header above.
#include <fcntl.h>
#include <io.h>
#include <psapi.h>

#include <cstdlib>

#ifdef __GLIBCXX__
#include <cxxabi.h>
#endif

namespace lockstep::os {
namespace {

// Before main, so that the standard streams carry UTF-8 with "\n", as on other systems;
// utf8.manifest does the same for arguments and paths. exit() restores the console.
class ConsoleSetup {
 public:
  ConsoleSetup() {
    for (std::FILE* stream : {stdin, stdout, stderr}) _setmode(_fileno(stream), _O_BINARY);
    flush_each_line(stderr);
    if (code_page_ != CP_UTF8) SetConsoleOutputCP(CP_UTF8);
    if (GetConsoleMode(errors_, &mode_) != 0) SetConsoleMode(errors_, mode_ | kEscapes);
  }
  ~ConsoleSetup() {
    std::fflush(stdout);
    if (code_page_ != CP_UTF8) SetConsoleOutputCP(code_page_);
    if (mode_ != 0 && (mode_ & kEscapes) == 0) SetConsoleMode(errors_, mode_);
  }
  ConsoleSetup(const ConsoleSetup&) = delete;
  ConsoleSetup& operator=(const ConsoleSetup&) = delete;

 private:
  static constexpr DWORD kEscapes = ENABLE_VIRTUAL_TERMINAL_PROCESSING;  // For the progress line.
  UINT code_page_ = GetConsoleOutputCP();
  HANDLE errors_ = GetStdHandle(STD_ERROR_HANDLE);
  DWORD mode_ = 0;
};

const ConsoleSetup console_setup;

#ifdef __GLIBCXX__
// When a thread ends, MinGW frees its thread_local variables and runs their destructors, in the
// order in which the program first needed each service. So the destructors must be first.
[[gnu::constructor(101)]] void put_destructors_first() {
  abi::__cxa_thread_atexit([](void*) {}, nullptr, nullptr);
}
#endif

}  // namespace

void set_variable(const std::string& name, const std::string& value) {
  _putenv_s(name.c_str(), value.c_str());
}

// This C library takes _IOLBF for a full buffer.
void flush_each_line(std::FILE* stream) { std::setvbuf(stream, nullptr, _IONBF, 0); }

std::optional<size_t> terminal_columns(std::FILE* stream) {
  HANDLE console = handle_of(static_cast<int>(_get_osfhandle(_fileno(stream))));
  DWORD mode = 0;
  if (GetConsoleMode(console, &mode) == 0) return std::nullopt;
  CONSOLE_SCREEN_BUFFER_INFO screen{};
  if (GetConsoleScreenBufferInfo(console, &screen) == 0) return 80;
  return screen.srWindow.Right - screen.srWindow.Left + 1;
}

int online_cores() { return static_cast<int>(GetActiveProcessorCount(ALL_PROCESSOR_GROUPS)); }

std::optional<uint64_t> open_file_limit() { return std::nullopt; }

size_t peak_resident_bytes() {
  PROCESS_MEMORY_COUNTERS memory{};
  GetProcessMemoryInfo(GetCurrentProcess(), &memory, sizeof memory);
  return memory.PeakWorkingSetSize;
}

double cpu_seconds() {
  FILETIME start, end, kernel, user;
  GetProcessTimes(GetCurrentProcess(), &start, &end, &kernel, &user);
  const auto ticks = [](FILETIME time) {
    return 0x1p32 * time.dwHighDateTime + time.dwLowDateTime;
  };
  return 1e-7 * (ticks(kernel) + ticks(user));
}

}  // namespace lockstep::os
