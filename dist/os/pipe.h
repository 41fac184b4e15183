#pragma once

#include <fcntl.h>
#include <unistd.h>

#include "lockstep/dist/os/poller.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::launcher {

using detail::Fd;
using detail::system_error_text;

// The launcher reads and must never block; a rank writes, and expects to.
struct Pipe {
  // From pipe() or socketpair(), with that call's result.
  Pipe(int result, const int (&ends)[2]) {
    LOCKSTEP_REQUIRE(result == 0, "the launcher cannot open a pipe: {}. Raise `ulimit -n`.",
                     system_error_text());
    reader = Fd(ends[0]);
    writer = Fd(ends[1]);
    detail::make_private_and_nonblocking(reader);
    fcntl(writer.get(), F_SETFD, FD_CLOEXEC);
  }

  Fd reader, writer;
};

inline Pipe open_pipe() {
  int ends[2] = {};
  return {pipe(ends), ends};
}

}  // namespace lockstep::dist::launcher
