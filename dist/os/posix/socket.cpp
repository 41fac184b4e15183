#include "lockstep/dist/os/socket.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>

#include "lockstep/dist/os/posix/native.h"

namespace lockstep::dist::detail {
namespace {

#ifdef MSG_NOSIGNAL
constexpr int kSendFlags = MSG_NOSIGNAL;
#else
constexpr int kSendFlags = 0;
#endif

}  // namespace

#ifdef __linux__
const bool kBoundPortsCanBeShared = true;
#else
const bool kBoundPortsCanBeShared = false;
#endif

Handle no_socket(int cause) {
  errno = cause;
  return Handle();
}

Handle copy_of_socket(int number) { return Handle(dup(number)); }

bool start_connecting(const Handle& socket, const sockaddr* target, unsigned length) {
  return connect(socket.number(), target, length) == 0 || errno == EINPROGRESS || errno == EINTR;
}

std::vector<std::string> interface_hosts() {
  std::vector<std::string> hosts;
  ifaddrs* interfaces = nullptr;
  if (getifaddrs(&interfaces) != 0) return hosts;
  for (const ifaddrs* entry = interfaces; entry != nullptr; entry = entry->ifa_next) {
    if ((entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP) continue;
    const std::string host = address_of(entry->ifa_addr).host;
    if (!host.empty() && !host.starts_with("fe80")) hosts.push_back(host);
  }
  freeifaddrs(interfaces);
  return hosts;
}

std::optional<size_t> send_some(const Handle& socket, std::span<const std::byte> head,
                                std::span<const std::byte> body) {
  iovec parts[] = {{const_cast<std::byte*>(head.data()), head.size()},
                   {const_cast<std::byte*>(body.data()), body.size()}};
  msghdr message{};
  message.msg_iov = parts;
  message.msg_iovlen = 2;
  return bytes_moved(sendmsg(socket.number(), &message, kSendFlags));
}

std::optional<size_t> receive_some(const Handle& socket, std::span<std::byte> into) {
  const ssize_t result = recv(socket.number(), into.data(), into.size(), 0);
  return result == 0 ? std::nullopt : bytes_moved(result);
}

}  // namespace lockstep::dist::detail
