#include <fcntl.h>
#include <io.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "lockstep/kernels/os/windows/win32.h"

namespace lockstep::os {
namespace {

namespace fs = std::filesystem;

constexpr size_t kLargestTransfer = 1 << 24;  // A network drive refuses far more.

// As elsewhere, others may read, write and rename the file meanwhile.
HANDLE open_shared(const fs::path& path, DWORD access, DWORD disposition = OPEN_EXISTING,
                   DWORD flags = FILE_FLAG_BACKUP_SEMANTICS,
                   SECURITY_ATTRIBUTES* security = nullptr) {
  constexpr DWORD kShared = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
  HANDLE file = CreateFileW(path.c_str(), access, kShared, security, disposition, flags, nullptr);
  if (file == INVALID_HANDLE_VALUE) note_failure();
  return file;
}

HANDLE open_in_mode(const fs::path& path, File::Mode mode) {
  using Mode = File::Mode;
  if (mode <= Mode::peek) return open_shared(path, GENERIC_READ);
  if (mode == Mode::append) return open_shared(path, GENERIC_WRITE, OPEN_ALWAYS, 0);
  if (mode == Mode::create) return open_shared(path, GENERIC_WRITE, CREATE_NEW, 0);
  return open_shared(path, GENERIC_READ | GENERIC_WRITE,
                     mode == Mode::create_private ? CREATE_NEW : OPEN_ALWAYS,
                     FILE_FLAG_OPEN_REPARSE_POINT, private_to_user());
}

bool is_folder(const fs::path& path) {
  std::error_code absent;
  return fs::is_directory(path, absent);
}

// All zeros if it is no file on a disk.
BY_HANDLE_FILE_INFORMATION facts_of(int file) {
  BY_HANDLE_FILE_INFORMATION facts{};
  if (GetFileType(handle_of(file)) == FILE_TYPE_DISK)
    GetFileInformationByHandle(handle_of(file), &facts);
  return facts;
}

// A lock bars reading and writing too, so it covers one byte that no file has.
OVERLAPPED place_of_lock() {
  OVERLAPPED place{};
  place.OffsetHigh = 1 << 30;
  return place;
}

// A file that is open or mapped can be renamed, but keeps some name until its last user has gone.
std::optional<fs::path> move_aside(const fs::path& path) {
  static std::atomic<int> count = 0;
  fs::path aside = path;
  aside += ".old-" + std::to_string(GetCurrentProcessId()) + "-" + std::to_string(count++);
  if (is_folder(path) || MoveFileExW(path.c_str(), aside.c_str(), 0) == 0) return std::nullopt;
  return aside;
}

void delete_after_use(const fs::path& path) {
  HANDLE file = open_shared(path, DELETE, OPEN_EXISTING,
                            FILE_FLAG_DELETE_ON_CLOSE | FILE_FLAG_OPEN_REPARSE_POINT);
  if (file != INVALID_HANDLE_VALUE) CloseHandle(file);
}

}  // namespace

File::File(const fs::path& path, Mode mode) : handle_(number_of(open_in_mode(path, mode))) {}

File::~File() {
  OVERLAPPED place = place_of_lock();
  if (is_locked_) UnlockFileEx(handle_of(handle_), 0, 1, 0, &place);
  if (handle_ >= 0) CloseHandle(handle_of(handle_));
}

std::optional<size_t> File::size() const {
  const BY_HANDLE_FILE_INFORMATION facts = facts_of(handle_);
  if (facts.dwFileAttributes == 0 || (facts.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) != 0)
    return std::nullopt;
  return size_t{facts.nFileSizeHigh} << 32 | facts.nFileSizeLow;
}

bool File::belongs_to_this_user() const {
  return handle_ >= 0 && is_owned_by_user(handle_of(handle_));
}

bool File::is_at(const fs::path& path) const {
  const File other(path, Mode::peek);
  const BY_HANDLE_FILE_INFORMATION open = facts_of(handle_), named = facts_of(other.handle_);
  return other && open.dwVolumeSerialNumber == named.dwVolumeSerialNumber &&
         open.nFileIndexHigh == named.nFileIndexHigh && open.nFileIndexLow == named.nFileIndexLow;
}

// Windows lets nobody move a folder in which a file is open.
std::optional<fs::path> File::whereabouts() const { return std::nullopt; }

std::optional<size_t> File::read(std::span<char> into) const {
  DWORD got = 0;
  const auto most = static_cast<DWORD>(std::min(into.size(), kLargestTransfer));
  if (ReadFile(handle_of(handle_), into.data(), most, &got, nullptr) != 0) return got;
  const DWORD cause = GetLastError();
  if (cause == ERROR_BROKEN_PIPE) return 0;
  const bool is_directory = (facts_of(handle_).dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) != 0;
  note_failure(is_directory ? kIsAFolder : cause);
  return std::nullopt;
}

// In every mode a write belongs at the end.
bool File::write(std::string_view bytes) const {
  for (DWORD wrote = 0; !bytes.empty(); bytes.remove_prefix(wrote)) {
    OVERLAPPED end{};
    end.Offset = end.OffsetHigh = MAXDWORD;
    const auto most = static_cast<DWORD>(std::min(bytes.size(), kLargestTransfer));
    if (!succeeded(WriteFile(handle_of(handle_), bytes.data(), most, &wrote, &end))) return false;
  }
  return true;
}

bool File::resize(size_t bytes) const {
  FILE_END_OF_FILE_INFO end{};
  end.EndOfFile.QuadPart = static_cast<LONGLONG>(bytes);
  return succeeded(
      SetFileInformationByHandle(handle_of(handle_), FileEndOfFileInfo, &end, sizeof end));
}

bool File::sync() const { return succeeded(FlushFileBuffers(handle_of(handle_))); }

bool File::lock(bool wait) {
  OVERLAPPED place = place_of_lock();
  const DWORD flags = LOCKFILE_EXCLUSIVE_LOCK | (wait ? 0 : LOCKFILE_FAIL_IMMEDIATELY);
  is_locked_ = succeeded(LockFileEx(handle_of(handle_), flags, 0, 1, 0, &place));
  return is_locked_;
}

std::shared_ptr<char> File::map(size_t bytes, bool writable) const {
  HANDLE section = CreateFileMappingW(handle_of(handle_), nullptr, PAGE_READONLY, 0, 0, nullptr);
  void* data = section == nullptr
                   ? nullptr
                   : MapViewOfFile(section, writable ? FILE_MAP_COPY : FILE_MAP_READ, 0, 0, bytes);
  if (data == nullptr) note_failure();
  if (section != nullptr) CloseHandle(section);
  if (data == nullptr) return nullptr;
  return {static_cast<char*>(data), [](char* view) { UnmapViewOfFile(view); }};
}

Stream open_for_appending(const fs::path& path) {
  HANDLE file = open_shared(path, FILE_APPEND_DATA | FILE_READ_ATTRIBUTES, OPEN_ALWAYS, 0);
  if (file == INVALID_HANDLE_VALUE) return {nullptr, std::fclose};
  return {_fdopen(_open_osfhandle(number_of(file), _O_APPEND), "ab"), std::fclose};
}

fs::path absolute(const fs::path& path) {
  std::wstring whole(1 << 15, L'\0');
  const auto room = static_cast<DWORD>(whole.size());
  const DWORD length = GetFullPathNameW(path.c_str(), room, whole.data(), nullptr);
  return length == 0 || length >= room ? path : fs::path(whole.substr(0, length));
}

fs::path normalized(const fs::path& path) { return os::absolute(path); }
fs::path canonical(const fs::path& path) { return os::absolute(path); }

// Windows replaces no file that is open. A virus scanner or a reader soon lets go of it. One that
// stays mapped, as a checkpoint may after a resume, is moved out of the way.
std::error_code rename_over(const fs::path& from, const fs::path& to) {
  constexpr int kAttempts = 100, kPatientAttempts = 3, kPauseMs = 20;
  for (int attempt = 1;; ++attempt) {
    const auto aside = attempt > kPatientAttempts && exists(from) ? move_aside(to) : std::nullopt;
    if (succeeded(MoveFileExW(from.c_str(), to.c_str(),
                              MOVEFILE_REPLACE_EXISTING | MOVEFILE_WRITE_THROUGH))) {
      if (aside) delete_after_use(*aside);
      return {};
    }
    const std::error_code cause = last_error();
    if (aside) MoveFileExW(aside->c_str(), to.c_str(), 0);
    if (is_folder(to)) return std::make_error_code(std::errc::is_a_directory);
    if (attempt == kAttempts || cause == std::errc::no_such_file_or_directory) return cause;
    Sleep(kPauseMs);
  }
}

void unlink(const fs::path& path) {
  if (const auto aside = move_aside(path)) delete_after_use(*aside);
}

std::error_code check_writable(const fs::path& path) {
  HANDLE file = open_shared(path, FILE_WRITE_DATA);  // Of a folder, the right to add a file.
  if (file == INVALID_HANDLE_VALUE) return last_error();
  CloseHandle(file);
  return {};
}

fs::path temp_folder() {
  const char* folder = std::getenv("TMPDIR");
  return folder != nullptr && *folder != '\0' ? folder : fs::temp_directory_path();
}

const char* null_device() { return "NUL"; }

}  // namespace lockstep::os
