#pragma once

#include <cstdlib>
#include <string_view>

#include "lockstep/kernels/device.h"

namespace lockstep::test {

// The tests of this folder run on the device that LOCKSTEP_TEST_DEVICE names: cpu or cuda.
inline Device test_device() {
  const char* name = std::getenv("LOCKSTEP_TEST_DEVICE");
  return name != nullptr && std::string_view(name) == "cuda" ? Device::cuda : Device::cpu;
}

}  // namespace lockstep::test
