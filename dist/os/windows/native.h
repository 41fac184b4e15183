#pragma once

#include "lockstep/kernels/os/windows/win32.h"

// These need the header above.
#include <winsock2.h>
#include <ws2tcpip.h>

#include "lockstep/dist/os/native_socket.h"

// What the Windows side of the system layer shares.
namespace lockstep::dist::detail {

constexpr int kTimedOut = WSAETIMEDOUT, kRefused = WSAECONNREFUSED;
// Here SO_REUSEADDR would take a port from a program that is using it.
constexpr bool kMustAskToRebind = false;

void start_sockets();
inline bool went_well(int result) { return result >= 0 || os::note_failure(); }

// Sockets have calls of their own. The system ignores a handle's two lowest bits, so one of them
// marks the handles that are not sockets.
inline bool is_socket(int number) { return number % 2 == 0; }
inline Handle own(HANDLE handle) { return Handle(os::number_of(handle) | 1); }
inline HANDLE native(int number) { return os::handle_of(number < 0 ? -1 : number & ~1); }
inline HANDLE native(const Handle& handle) { return native(handle.number()); }

// Linux's numbers, so that exit codes and the ranks of a mixed job agree.
enum Signal : uint8_t {
  kConsoleClosed = 1,
  kCtrlC = 2,
  kIllegalInstruction = 4,
  kAborted = 6,
  kLostPage = 7,
  kDivisionByZero = 8,
  kKilled = 9,
  kAccessViolation = 11,
  kClosedPipe = 13,
  kToldToEnd = 15,
  kChildHasEnded = 17,
};

// The exit code of a process that we end, from which its parent learns the signal.
constexpr DWORD exit_code_for(int signal) {
  return signal == kCtrlC ? CONTROL_C_EXIT : 0xE04C5300 + signal;
}

// To this process's SignalQueue. False if it has none.
bool queue_signal(int number);
// Does nothing unless that process is a Lockstep program, which listens for it.
void send_signal(DWORD process, int number);

}  // namespace lockstep::dist::detail
