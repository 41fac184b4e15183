#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace lockstep::detail {

// While one is set, this thread's generators append what they draw. With `position` moved back,
// they give those values again, and do not advance. So `recompute` can repeat a function that draws
// from generators of its own.
struct DrawLog {
  std::vector<uint64_t> values;
  size_t position = 0;
};
inline thread_local std::shared_ptr<DrawLog> draw_log;

}  // namespace lockstep::detail
