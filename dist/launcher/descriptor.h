#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::launcher {

// Owns a file descriptor, which no program that we execute inherits.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) { fcntl(number, F_SETFD, FD_CLOEXEC); }
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

struct Pipe {
  Descriptor reader;
  Descriptor writer;
};

inline Pipe open_pipe() {
  int ends[2];
  LOCKSTEP_REQUIRE(pipe(ends) == 0, "the launcher cannot open a pipe: {}. Raise `ulimit -n`.",
                   std::strerror(errno));
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

inline void never_block(const Descriptor& descriptor) {
  fcntl(descriptor.get(), F_SETFL, O_NONBLOCK);
}

}  // namespace lockstep::dist::launcher
