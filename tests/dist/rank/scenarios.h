#pragma once

#include "lockstep/dist/process_group.h"

// What one rank does in a test. A wrong result is an exception.
namespace lockstep::test {

void check_every_collective(const dist::ProcessGroup& group);
void check_messages(const dist::ProcessGroup& group);
// Sums floats whose rounding depends on their order, and returns a hash of the bits.
uint64_t check_all_reduce(const dist::ProcessGroup& group, int64_t count);

}  // namespace lockstep::test
