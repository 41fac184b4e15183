#pragma once

#include <string>
#include <vector>

#include "lockstep/kernels/device.h"

namespace lockstep::test {

// Those that this processor and this build have.
inline std::vector<std::string> variants_here() {
  std::vector<std::string> found;
  for (const char* name : {"baseline", "avx2", "avx512"}) {
    if (found.emplace_back(name) == cpu_variant()) break;
  }
  return found;
}

}  // namespace lockstep::test
