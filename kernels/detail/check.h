#pragma once

#include <fmt/format.h>

#include <utility>

#include "lockstep/kernels/error.h"

namespace lockstep {

template <class Kind = Error, class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(fmt::format_string<Args...> format,
                                                 Args&&... args) {
  throw Kind(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace lockstep

// A macro, so that the message's arguments cost nothing unless the check fails.
#define LOCKSTEP_REQUIRE(condition, ...) \
  do {                                   \
    if (!(condition)) [[unlikely]]       \
      ::lockstep::fail(__VA_ARGS__);     \
  } while (false)
