#pragma once

#include "lockstep/dist/os/shared_memory.h"
#include "lockstep/dist/transport/link.h"

namespace lockstep::dist::detail {

// The dialing rank creates a link's memory and writes a stamp in it, by which the other rank knows
// that it has opened the right thing. Both throw an Error with the cause.
std::unique_ptr<SharedMemory> create_link_memory(const std::string& stamp);
std::unique_ptr<SharedMemory> open_link_memory(const std::string& name, const std::string& stamp);

std::unique_ptr<Link> make_shm_link(int rank, int peer, Fd socket,
                                    std::unique_ptr<SharedMemory> memory);

}  // namespace lockstep::dist::detail
