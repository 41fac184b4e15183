#pragma once

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>

#include "lockstep/dist/os/native_socket.h"

// What the POSIX side of the system layer shares.
namespace lockstep::dist::detail {

constexpr int kTimedOut = ETIMEDOUT, kRefused = ECONNREFUSED;
// A port whose old connections are still closing.
constexpr bool kMustAskToRebind = true;

inline void start_sockets() {}
inline bool went_well(int result) { return result >= 0; }

// What read_some returns, from a system call's result.
std::optional<size_t> bytes_moved(ptrdiff_t result);
void with_signals_blocked(const std::function<void()>& work);

}  // namespace lockstep::dist::detail
