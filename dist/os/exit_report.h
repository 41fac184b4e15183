#pragma once

#include <string>
#include <string_view>

#include "lockstep/dist/os/pipe.h"

// What a rank tells Lockstep's launcher about its own failure. The order of exits cannot show the
// cause: a rank that throws closes its sockets while it unwinds, and its peers may be gone first.
namespace lockstep::dist::launcher {

constexpr const char* kChannelVariable = "LOCKSTEP_LAUNCHER_CHANNEL";

// In a rank: if it now fails, that is because of another rank, or of all together.
void note_peer_failure() noexcept;
// In a rank: hands over the message. False if no launcher of ours takes it.
bool send_error(std::string_view message) noexcept;

// In the launcher.
Pipe open_channel();
// The value of kChannelVariable for a rank that inherits this descriptor.
std::string channel_address(int descriptor);

struct Testimony {
  bool blames_peer = false;
  std::string error;
};
Testimony parse_testimony(std::string_view received);

}  // namespace lockstep::dist::launcher
