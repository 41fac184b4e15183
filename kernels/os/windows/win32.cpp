#include "lockstep/kernels/os/windows/win32.h"

#include <winsock2.h>

#include <utility>

namespace lockstep::os {
namespace {

// With these codes a message reads as it does on other systems.
constexpr std::pair<DWORD, std::errc> kFileErrors[] = {
    {ERROR_FILE_NOT_FOUND, std::errc::no_such_file_or_directory},
    {ERROR_PATH_NOT_FOUND, std::errc::no_such_file_or_directory},
    {ERROR_ACCESS_DENIED, std::errc::permission_denied},
    {ERROR_FILE_EXISTS, std::errc::file_exists},
    {kIsAFolder, std::errc::is_a_directory},
    {ERROR_DISK_FULL, std::errc::no_space_on_device},
    {ERROR_BROKEN_PIPE, std::errc::broken_pipe},
    {ERROR_NO_DATA, std::errc::broken_pipe},
    {WSAEMFILE, std::errc::too_many_files_open},
};

struct KnownError {
  DWORD code;
  std::errc meaning;
  const char* message;
};
// The C library has no words for these, and the system's run to several lines.
constexpr KnownError kOtherErrors[] = {
    {ERROR_BAD_EXE_FORMAT, std::errc::executable_format_error, "It is not a Windows program"},
    {ERROR_LOCK_VIOLATION, std::errc::operation_would_block, "Another process has locked it"},
    {WSAEADDRINUSE, std::errc::address_in_use, "Address already in use"},
    {WSAEADDRNOTAVAIL, std::errc::address_not_available, "Cannot assign requested address"},
    {WSAECONNREFUSED, std::errc::connection_refused, "Connection refused"},
    {WSAECONNRESET, std::errc::connection_reset, "Connection reset by peer"},
    {WSAETIMEDOUT, std::errc::timed_out, "Connection timed out"},
};

class WindowsCategory final : public std::error_category {
 public:
  const char* name() const noexcept override { return "windows"; }

  std::error_condition default_error_condition(int code) const noexcept override {
    for (const KnownError& known : kOtherErrors) {
      if (std::cmp_equal(known.code, code)) return known.meaning;
    }
    return {code, *this};
  }

  std::string message(int code) const override {
    for (const KnownError& known : kOtherErrors) {
      if (std::cmp_equal(known.code, code)) return known.message;
    }
    wchar_t words[512];
    const DWORD length = FormatMessageW(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS,
                                        nullptr, code, 0, words, std::size(words), nullptr);
    const std::string text = narrow({words, length});
    return length == 0 ? "Windows error " + std::to_string(code)
                       : text.substr(0, text.find_last_not_of(". \r\n") + 1);
  }
};

thread_local DWORD noted_failure = 0;

}  // namespace

bool note_failure(DWORD cause) {
  noted_failure = cause;
  return false;
}

std::error_code last_error() {
  for (const auto& [code, meaning] : kFileErrors) {
    if (code == noted_failure) return std::make_error_code(meaning);
  }
  static const WindowsCategory category;
  return {static_cast<int>(noted_failure), category};
}

std::wstring widen(std::string_view text) {
  const auto size = static_cast<int>(text.size());
  std::wstring wide(text.size(), L'\0');
  wide.resize(MultiByteToWideChar(CP_UTF8, 0, text.data(), size, wide.data(), size));
  return wide;
}

std::string narrow(std::wstring_view text) {
  const auto size = static_cast<int>(text.size());
  std::string bytes(3 * text.size(), '\0');
  bytes.resize(
      WideCharToMultiByte(CP_UTF8, 0, text.data(), size, bytes.data(), 3 * size, nullptr, nullptr));
  return bytes;
}

}  // namespace lockstep::os
