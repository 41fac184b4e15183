#pragma once

#include <atomic>
#include <memory>

#include "lockstep/tensor/detail/allocator.h"

namespace lockstep::detail {

struct Storage {
  Block block;                       // From the allocator; or else
  std::shared_ptr<void> owner;       // whatever keeps the caller's memory alive.
  std::atomic<uint32_t> version{0};  // Counts writes in place, for autograd to notice.
  // A gradient from a pass over one rank's rows, which no collective has touched since.
  std::atomic<bool> is_one_ranks{false};
};

}  // namespace lockstep::detail
