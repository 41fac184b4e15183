#pragma once

#include <atomic>
#include <memory>
#include <span>

#include "lockstep/dist/os/shared_memory.h"
#include "lockstep/dist/os/socket.h"

namespace lockstep::dist::detail {

using ByteSpan = std::span<const std::byte>;

// Thrown when a link has ended. It is not yet an error for users: the cause may lie elsewhere.
struct LinkLost {
  int peer;
  std::string cause;
};

// A stream of bytes to and from one other rank. Nothing here blocks.
class Link {
 public:
  virtual ~Link() = default;

  // Takes what it can of a frame's header and then its payload, and returns how many bytes.
  virtual size_t write(ByteSpan header, ByteSpan payload) = 0;

  // Shows arrived bytes where they lie, so that they can be summed without a copy: at least `least`
  // or else none. `least` is a header or an element, and no more than `most` are of use.
  virtual ByteSpan peek(size_t least, size_t most) = 0;
  virtual void consume(size_t bytes) = 0;
  // Copies out what has arrived, and returns how many bytes.
  virtual size_t read(std::span<std::byte> into) = 0;

  // Has the poller wake when bytes can move in that direction. False if it already can.
  virtual bool prepare_to_sleep(Ready direction, Poller& poller) = 0;
  virtual void after_sleep(const Poller&) {}
};

// What a TCP link has carried. The monitors compare its two ends, to find a link that loses bytes.
struct Traffic {
  std::atomic<uint64_t> sent{0}, received{0};
  std::atomic<bool> is_starved{false};
};

std::unique_ptr<Link> make_tcp_link(int peer, Handle socket,
                                    std::shared_ptr<Traffic> traffic = std::make_shared<Traffic>());
std::unique_ptr<Link> make_shm_link(int rank, int peer, Handle socket,
                                    std::unique_ptr<SharedMemory> memory);

// The dialing rank creates a link's memory and writes a stamp in it, by which the other rank knows
// that it has opened the right thing. Both throw an Error with the cause.
std::unique_ptr<SharedMemory> create_link_memory(const std::string& stamp);
std::unique_ptr<SharedMemory> open_link_memory(const std::string& name, const std::string& stamp);

}  // namespace lockstep::dist::detail
