#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdlib>

#include "lockstep/kernels/os.h"

namespace lockstep::os {
namespace {

// Without it, Linux refuses a writable mapping that is larger than memory.
#ifdef MAP_NORESERVE
constexpr int kNoReserve = MAP_NORESERVE;
#else
constexpr int kNoReserve = 0;
#endif

int open_in_mode(const std::filesystem::path& path, File::Mode mode) {
  constexpr int kCreate = O_WRONLY | O_CREAT | O_EXCL;
  constexpr int kFlags[] = {
      O_RDONLY, O_RDONLY | O_NONBLOCK,        O_WRONLY | O_CREAT | O_APPEND, kCreate,
      kCreate,  O_RDWR | O_CREAT | O_NOFOLLOW};
  return open(path.c_str(), kFlags[static_cast<int>(mode)] | O_CLOEXEC,
              mode >= File::Mode::create_private ? 0600 : 0666);
}

template <class Call>
auto despite_signals(Call call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

}  // namespace

std::error_code last_error() { return {errno, std::generic_category()}; }

File::File(const std::filesystem::path& path, Mode mode) : handle_(open_in_mode(path, mode)) {}

File::~File() {
  const int cause = errno;                  // Of whatever failure is closing this.
  if (is_locked_) flock(handle_, LOCK_UN);  // Closing would not unlock it while it is mapped.
  if (handle_ >= 0) close(handle_);
  errno = cause;
}

std::optional<size_t> File::size() const {
  struct stat status{};
  if (fstat(handle_, &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  return static_cast<size_t>(status.st_size);
}

bool File::belongs_to_this_user() const {
  struct stat status{};
  return fstat(handle_, &status) == 0 && status.st_uid == geteuid();
}

bool File::is_at(const std::filesystem::path& path) const {
  struct stat open{}, named{};
  return fstat(handle_, &open) == 0 && stat(path.c_str(), &named) == 0 &&
         open.st_dev == named.st_dev && open.st_ino == named.st_ino;
}

std::optional<std::filesystem::path> File::whereabouts() const {
  std::filesystem::path path;
#if defined(__linux__) && !defined(LOCKSTEP_PORTABLE)
  std::error_code unknown;
  path = std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(handle_), unknown);
#elif defined(F_GETPATH)
  if (char found[PATH_MAX]; fcntl(handle_, F_GETPATH, found) == 0) path = found;
#endif
  return is_at(path) ? std::optional(path) : std::nullopt;
}

std::optional<size_t> File::read(std::span<char> into) const {
  const ssize_t got = despite_signals([&] { return ::read(handle_, into.data(), into.size()); });
  return got < 0 ? std::nullopt : std::optional(static_cast<size_t>(got));
}

bool File::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const size_t most = std::min<size_t>(bytes.size(), 1 << 30);
    const ssize_t wrote = despite_signals([&] { return ::write(handle_, bytes.data(), most); });
    if (wrote < 0) return false;
    bytes.remove_prefix(wrote);
  }
  return true;
}

bool File::resize(size_t bytes) const { return ftruncate(handle_, static_cast<off_t>(bytes)) == 0; }

bool File::sync() const {
#ifdef F_FULLFSYNC  // On macOS, fsync stops at the drive's cache.
  if (fcntl(handle_, F_FULLFSYNC) == 0) return true;
#endif
  return fsync(handle_) == 0 || errno == EINVAL;  // Some file systems cannot sync.
}

bool File::lock(bool wait) {
  is_locked_ = despite_signals([&] { return flock(handle_, LOCK_EX | (wait ? 0 : LOCK_NB)); }) == 0;
  return is_locked_;
}

std::shared_ptr<char> File::map(size_t bytes, bool writable) const {
  void* data = mmap(nullptr, bytes, PROT_READ | (writable ? PROT_WRITE : 0),
                    writable ? MAP_PRIVATE | kNoReserve : MAP_SHARED, handle_, 0);
  if (data == MAP_FAILED) return nullptr;
  return {static_cast<char*>(data), [bytes](char* mapping) { munmap(mapping, bytes); }};
}

Stream open_for_appending(const std::filesystem::path& path) {
  return {std::fopen(path.c_str(), "a"), std::fclose};
}

std::filesystem::path absolute(const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::path whole = std::filesystem::absolute(path, error);
  return error ? path : whole;
}

std::filesystem::path normalized(const std::filesystem::path& path) {
  return os::absolute(path).lexically_normal();
}

std::filesystem::path canonical(const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::path real = weakly_canonical(os::absolute(path), error);
  return error ? normalized(path) : real;
}

std::error_code rename_over(const std::filesystem::path& from, const std::filesystem::path& to) {
  return rename(from.c_str(), to.c_str()) == 0 ? std::error_code() : last_error();
}

void unlink(const std::filesystem::path& path) { ::unlink(path.c_str()); }

std::error_code check_writable(const std::filesystem::path& path) {
  return access(path.c_str(), W_OK) == 0 ? std::error_code() : last_error();
}

std::filesystem::path temp_folder() {
  const char* folder = std::getenv("TMPDIR");
  return folder != nullptr && *folder != '\0' ? folder : "/tmp";
}

const char* null_device() { return "/dev/null"; }

uint64_t user_id() { return geteuid(); }

}  // namespace lockstep::os
