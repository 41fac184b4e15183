#pragma once

#include <cstdint>

// Random keys that differ between ranks, though all have one seed. manual_seed restarts them.
namespace lockstep::detail {

void set_own_stream(uint64_t stream);
uint64_t own_stream_number();
// Safe on any thread.
uint64_t next_own_key();
// How many keys have been drawn.
uint64_t own_stream_position();
void seek_own_stream(uint64_t position);

}  // namespace lockstep::detail
