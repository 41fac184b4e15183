#include "lockstep/dist/os/socket.h"

#include "lockstep/dist/os/windows/native.h"

// This needs the header above.
#include <iphlpapi.h>

namespace lockstep::dist::detail {
namespace {

constexpr size_t kLargestSocketTransfer = 1 << 20;  // Windows takes a send whole, or not at all.

std::optional<size_t> nothing_moved() {
  const int cause = WSAGetLastError();
  if (cause == WSAEWOULDBLOCK) return 0;
  os::note_failure(cause);
  return std::nullopt;
}

WSABUF buffer_of(std::span<const std::byte> bytes) {
  return {static_cast<ULONG>(std::min(bytes.size(), kLargestSocketTransfer)),
          reinterpret_cast<char*>(const_cast<std::byte*>(bytes.data()))};
}

// Windows asks a closed port again and again, for two seconds. On one machine no packet is lost.
void take_first_refusal(const Handle& socket) {
  constexpr DWORD kSetInitialTimeout = _WSAIOW(IOC_VENDOR, 17);  // SIO_TCP_INITIAL_RTO
  struct {
    USHORT usual_round_trip = 0xFFFF;
    UCHAR no_retransmissions = 0xFE;
  } choice;
  DWORD unused = 0;
  WSAIoctl(socket.number(), kSetInitialTimeout, &choice, sizeof choice, nullptr, 0, &unused,
           nullptr, nullptr);
}

}  // namespace

const bool kBoundPortsCanBeShared = false;

void start_sockets() {
  static WSADATA facts;
  [[maybe_unused]] static const int started = WSAStartup(MAKEWORD(2, 2), &facts);
}

Handle no_socket(int cause) {
  os::note_failure(cause);
  return Handle();
}

Handle copy_of_socket(int number) {
  start_sockets();
  WSAPROTOCOL_INFOW shared{};
  const auto socket = reinterpret_cast<SOCKET>(native(number));
  if (!went_well(WSADuplicateSocketW(socket, GetCurrentProcessId(), &shared))) return Handle();
  return Handle(static_cast<int>(WSASocketW(FROM_PROTOCOL_INFO, FROM_PROTOCOL_INFO,
                                            FROM_PROTOCOL_INFO, &shared, 0, WSA_FLAG_OVERLAPPED)));
}

bool start_connecting(const Handle& socket, const sockaddr* target, unsigned length) {
  if (address_of(target).is_loopback()) take_first_refusal(socket);
  return connect(socket.number(), target, static_cast<int>(length)) == 0 || nothing_moved() == 0u;
}

std::vector<std::string> interface_hosts() {
  constexpr ULONG kOnlyUnicast =
      GAA_FLAG_SKIP_ANYCAST | GAA_FLAG_SKIP_MULTICAST | GAA_FLAG_SKIP_DNS_SERVER;
  start_sockets();
  std::vector<IP_ADAPTER_ADDRESSES> room;
  ULONG bytes = 16 << 10, result = ERROR_BUFFER_OVERFLOW;
  while (result == ERROR_BUFFER_OVERFLOW) {
    room.resize(bytes / sizeof room[0] + 1);
    result = GetAdaptersAddresses(AF_UNSPEC, kOnlyUnicast, nullptr, room.data(), &bytes);
  }
  std::vector<std::string> hosts;
  if (result != ERROR_SUCCESS) return hosts;
  for (const auto* adapter = room.data(); adapter != nullptr; adapter = adapter->Next) {
    if (adapter->OperStatus != IfOperStatusUp || adapter->IfType == IF_TYPE_SOFTWARE_LOOPBACK)
      continue;
    for (const auto* entry = adapter->FirstUnicastAddress; entry != nullptr; entry = entry->Next) {
      const std::string host = address_of(entry->Address.lpSockaddr).host;
      if (!host.empty() && !host.starts_with("fe80")) hosts.push_back(host);
    }
  }
  return hosts;
}

std::optional<size_t> send_some(const Handle& socket, std::span<const std::byte> head,
                                std::span<const std::byte> body) {
  WSABUF parts[] = {buffer_of(head), buffer_of(body)};
  DWORD sent = 0;
  const DWORD count = parts[0].len == head.size() ? 2 : 1;
  if (WSASend(socket.number(), parts, count, &sent, 0, nullptr, nullptr) == 0) return sent;
  return nothing_moved();
}

std::optional<size_t> receive_some(const Handle& socket, std::span<std::byte> into) {
  const WSABUF room = buffer_of(into);
  const int got = recv(socket.number(), room.buf, static_cast<int>(room.len), 0);
  if (got == 0) return std::nullopt;
  return got > 0 ? got : nothing_moved();
}

}  // namespace lockstep::dist::detail
