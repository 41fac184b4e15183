#include "lockstep/tensor/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string>
#include <system_error>

#include "lockstep/kernels/detail/check.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr off_t kSmallestMappedFile = 1 << 20;
constexpr size_t kLargestPipedFile = size_t{1} << 30;

// Without it, Linux refuses a writable mapping that is larger than memory.
#ifdef MAP_NORESERVE
constexpr int kNoReserve = MAP_NORESERVE;
#else
constexpr int kNoReserve = 0;
#endif

class OpenFile {
 public:
  OpenFile(const fs::path& path, int flags) : fd_(::open(path.c_str(), flags | O_CLOEXEC, 0666)) {}
  ~OpenFile() {
    if (fd_ >= 0) ::close(fd_);
  }
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  int fd() const { return fd_; }

 private:
  int fd_;
};

[[noreturn]] void refuse_to_read(const fs::path& path, int error) {
  fail<InputError>("cannot read {}: {}", path.string(), std::generic_category().message(error));
}

Bytes read_to_end(int fd, const fs::path& path) {
  auto text = std::make_shared<std::string>();
  char piece[1 << 14];
  while (const ssize_t got = ::read(fd, piece, sizeof piece)) {
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) refuse_to_read(path, errno);
    if (text->size() + got > kLargestPipedFile)
      fail<InputError>("{} gave more than 1 GiB, the limit for a pipe; save it as a file first",
                       path.string());
    text->append(piece, got);
  }
  return {text->data(), text->size(), text};
}

// These two return false with errno set.
bool write_whole(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t wrote = ::write(fd, bytes.data(), std::min<size_t>(bytes.size(), 1 << 30));
    if (wrote < 0 && errno != EINTR) return false;
    if (wrote > 0) bytes.remove_prefix(wrote);
  }
  return true;
}

bool sync_to_disk(int fd) {
#ifdef F_FULLFSYNC  // On macOS, fsync stops at the drive's cache.
  if (::fcntl(fd, F_FULLFSYNC) == 0) return true;
#endif
  return ::fsync(fd) == 0 || errno == EINVAL;  // Some file systems cannot sync.
}

}  // namespace

Bytes Bytes::copy_of(std::string_view bytes) {
  const std::shared_ptr<char[]> copy(new char[bytes.size()]);
  std::copy(bytes.begin(), bytes.end(), copy.get());
  return {copy.get(), bytes.size(), copy};
}

Bytes Bytes::slice(size_t offset, size_t size) const {
  offset = std::min(offset, size_);
  return {data_ + offset, std::min(size, size_ - offset), owner_};
}

Bytes map_file(const fs::path& path) {
  const OpenFile file(path, O_RDONLY);
  struct stat status{};
  if (file.fd() < 0 || ::fstat(file.fd(), &status) != 0) refuse_to_read(path, errno);
  if (S_ISDIR(status.st_mode)) refuse_to_read(path, EISDIR);
  if (!S_ISREG(status.st_mode) || status.st_size < kSmallestMappedFile)
    return read_to_end(file.fd(), path);

  const auto size = static_cast<size_t>(status.st_size);
  void* data =
      ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | kNoReserve, file.fd(), 0);
  if (data == MAP_FAILED) refuse_to_read(path, errno);
  return {static_cast<char*>(data), size,
          std::shared_ptr<void>(data, [size](void* mapping) { ::munmap(mapping, size); })};
}

void write_file_atomically(const fs::path& path, std::span<const std::string_view> pieces) {
  // One fixed name, so that the next write clears away what a killed one left.
  const fs::path partial = path.string() + ".partial";
  ::unlink(partial.c_str());
  const OpenFile file(partial, O_WRONLY | O_CREAT | O_EXCL);
  const auto write_piece = [&](std::string_view piece) { return write_whole(file.fd(), piece); };
  if (file.fd() < 0 || !std::all_of(pieces.begin(), pieces.end(), write_piece) ||
      !sync_to_disk(file.fd()) || ::rename(partial.c_str(), path.c_str()) != 0) {
    const int error = errno;
    if (file.fd() >= 0) ::unlink(partial.c_str());
    fail("cannot write {}: {}. Any earlier file of that name is unchanged.", path.string(),
         std::generic_category().message(error));
  }
  // The new name is durable once its folder is. The file is whole even if this fails.
  const OpenFile folder(path.has_parent_path() ? path.parent_path() : ".", O_RDONLY);
  if (folder.fd() >= 0) sync_to_disk(folder.fd());
}

void write_file_atomically(const fs::path& path, std::string_view bytes) {
  write_file_atomically(path, std::span(&bytes, 1));
}

}  // namespace lockstep
