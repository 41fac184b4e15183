#pragma once

#include <fmt/format.h>

#include <utility>

#include "lockstep/kernels/error.h"

namespace lockstep::apps {

// Throws a formatted error: by default an InputError, for a bad flag or file.
template <class Kind = InputError, class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw Kind(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace lockstep::apps
