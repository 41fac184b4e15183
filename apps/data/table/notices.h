#pragma once

#include <string>
#include <vector>

#include "lockstep/kernels/error.h"
#include "lockstep/kernels/log.h"

namespace lockstep::apps::table {

// What the user should be told about how a file was read.
using Notices = std::vector<std::string>;

// Returns read(notices) and, if `aloud`, logs the notices. It does so before a refusal too, since
// what was left out or merged may be its cause.
template <class Read>
auto telling(bool aloud, const Read& read) {
  Notices notices;
  const auto tell = [&] {
    if (!aloud) return;
    for (const std::string& notice : notices) log_notice(notice);
  };
  try {
    auto result = read(notices);
    tell();
    return result;
  } catch (const InputError&) {
    tell();
    throw;
  }
}

}  // namespace lockstep::apps::table
