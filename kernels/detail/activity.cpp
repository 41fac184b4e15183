#include "lockstep/kernels/detail/activity.h"

#include <chrono>

namespace lockstep::activity {

const char* to_string(Phase phase) {
  constexpr const char* kNames[] = {"user code", "loading",   "forward",    "backward",
                                    "waiting",   "optimizer", "evaluating", "saving"};
  const auto index = static_cast<size_t>(phase);
  return index < std::size(kNames) ? kNames[index] : "unknown";
}

int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace lockstep::activity
