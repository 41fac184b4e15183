#include "lockstep/dist/os/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "lockstep/dist/os/process.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {
namespace {

#if defined(__linux__) && !defined(LOCKSTEP_PORTABLE)

// Anonymous memory is in no folder, so a kill leaves nothing behind and the size of /dev/shm does
// not matter. The other rank reaches it through our descriptor table.
Handle create_memory_file(std::string& name) {
  Handle file(memfd_create("lockstep", MFD_CLOEXEC));
  if (!file || fchmod(file.number(), 0600) != 0) return Handle();
  name = fmt::format("/proc/{}/fd/{}", getpid(), file.number());
  return file;
}

bool reserve_memory(const Handle& file, off_t bytes) {
  return ftruncate(file.number(), bytes) == 0;
}

Handle open_memory_file(const std::string& name) {
  struct stat found{};
  errno = ENOENT;
  if (!name.starts_with("/proc/") || stat(name.c_str(), &found) != 0 || !S_ISREG(found.st_mode)) {
    return Handle();
  }
  return Handle(open(name.c_str(), O_RDWR | O_CLOEXEC));
}

void remove_memory_name(const std::string&) {}

#else

Handle create_memory_file(std::string& name) {
  name = "/lockstep-" + random_secret().substr(0, 20);  // macOS allows 31 characters.
  return Handle(shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600));
}

bool reserve_memory(const Handle& file, off_t bytes) {
#if _POSIX_ADVISORY_INFO > 0
  // A full /dev/shm must fail now, and not with SIGBUS when a page is first touched.
  errno = posix_fallocate(file.number(), 0, bytes);
  return errno == 0;
#else
  return ftruncate(file.number(), bytes) == 0;
#endif
}

void remove_memory_name(const std::string& name) { shm_unlink(name.c_str()); }

Handle open_memory_file(const std::string& name) {
  errno = ENOENT;
  if (!name.starts_with("/lockstep-")) return Handle();
  Handle file(shm_open(name.c_str(), O_RDWR, 0));
  if (file) remove_memory_name(name);
  return file;
}

#endif

}  // namespace

SharedMemory::SharedMemory(size_t bytes) : bytes_(bytes) {
  offered_ = create_memory_file(name_);
  try {
    LOCKSTEP_REQUIRE(offered_ && reserve_memory(offered_, static_cast<off_t>(bytes)),
                     "cannot create it: {}", os::last_error().message());
    map(offered_);
  } catch (...) {
    withdraw_name();
    throw;
  }
}

SharedMemory::SharedMemory(size_t bytes, const std::string& name) : bytes_(bytes) {
  const Handle file = open_memory_file(name);
  LOCKSTEP_REQUIRE(file, "cannot open {}: {}", printable(name), os::last_error().message());
  struct stat found{};
  LOCKSTEP_REQUIRE(fstat(file.number(), &found) == 0 && static_cast<size_t>(found.st_size) >= bytes,
                   "{} is not the memory that was offered", printable(name));
  map(file);
}

SharedMemory::~SharedMemory() {
  withdraw_name();
  munmap(data_, bytes_);
}

void SharedMemory::map(const Handle& file) {
  data_ = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file.number(), 0);
  LOCKSTEP_REQUIRE(data_ != MAP_FAILED, "cannot map it: {}", os::last_error().message());
}

void SharedMemory::withdraw_name() {
  if (offered_) remove_memory_name(name_);
  offered_ = Handle();
}

}  // namespace lockstep::dist::detail
