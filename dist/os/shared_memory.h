#pragma once

#include <string>

#include "lockstep/dist/os/io.h"

namespace lockstep::dist::detail {

// Zeroed memory that one other process of the same user can map. Touching it never raises SIGBUS,
// and it disappears with its last user. Both constructors throw an Error with the cause.
class SharedMemory {
 public:
  explicit SharedMemory(size_t bytes);
  // Maps the memory that another process offers under `name`.
  SharedMemory(size_t bytes, const std::string& name);
  ~SharedMemory();
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;

  void* data() const { return data_; }
  const std::string& name() const { return name_; }
  // From here on nobody else can map it.
  void withdraw_name();

 private:
  void map(const Handle& file);

  size_t bytes_;
  void* data_ = nullptr;
  std::string name_;
  Handle offered_;
};

}  // namespace lockstep::dist::detail
