// A named mapping of the page file. It is committed when it is made, and its name goes with its
// last handle.
#include "lockstep/dist/os/shared_memory.h"

#include "lockstep/dist/os/process.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/os/windows/native.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {

constexpr const char* kMemoryPrefix = R"(Local\lockstep-memory-)";

SharedMemory::SharedMemory(size_t bytes) : bytes_(bytes), name_(kMemoryPrefix + random_secret()) {
  const std::wstring name = os::widen(name_);
  offered_ = own(CreateFileMappingW(INVALID_HANDLE_VALUE, os::private_to_user(), PAGE_READWRITE,
                                    static_cast<DWORD>(bytes >> 32), static_cast<DWORD>(bytes),
                                    name.c_str()));
  LOCKSTEP_REQUIRE(offered_ || os::note_failure(), "cannot create it: {}",
                   os::last_error().message());
  map(offered_);
}

SharedMemory::SharedMemory(size_t bytes, const std::string& name) : bytes_(bytes) {
  LOCKSTEP_REQUIRE(name.starts_with(kMemoryPrefix), "{} is not the memory that was offered",
                   printable(name));
  const std::wstring wide = os::widen(name);
  const Handle file = own(OpenFileMappingW(FILE_MAP_WRITE, FALSE, wide.c_str()));
  LOCKSTEP_REQUIRE(file || os::note_failure(), "cannot open {}: {}", printable(name),
                   os::last_error().message());
  map(file);
}

SharedMemory::~SharedMemory() { UnmapViewOfFile(data_); }

void SharedMemory::map(const Handle& file) {
  data_ = MapViewOfFile(native(file), FILE_MAP_WRITE, 0, 0, bytes_);
  LOCKSTEP_REQUIRE(data_ != nullptr || os::note_failure(), "cannot map it: {}",
                   os::last_error().message());
}

void SharedMemory::withdraw_name() { offered_ = Handle(); }

}  // namespace lockstep::dist::detail
