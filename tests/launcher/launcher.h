#pragma once

#include "tests/support/expect.h"
#include "tests/support/process.h"

namespace lockstep::test {

// `lockstep run FLAGS sh -c SCRIPT`
inline Args run_script(Args flags, const std::string& script) {
  flags.insert(flags.begin(), {program("lockstep"), "run"});
  flags.insert(flags.end(), {"sh", "-c", script});
  return flags;
}

inline int occurrences(std::string_view text, std::string_view phrase) {
  int count = 0;
  for (size_t at = text.find(phrase); at != text.npos; at = text.find(phrase, at + 1)) ++count;
  return count;
}

}  // namespace lockstep::test
