#include "lockstep/dist/os/socket.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <system_error>

#include "lockstep/dist/os/poller.h"

namespace lockstep::dist::detail {
namespace {

#ifdef MSG_NOSIGNAL
constexpr int kSendFlags = MSG_NOSIGNAL;
#else
constexpr int kSendFlags = 0;
#endif

void set_socket_option(const Fd& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

Fd configured_socket(int descriptor) {
  Fd socket(descriptor);
  if (!socket) return socket;
  make_private_and_nonblocking(socket);
  set_socket_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
#ifdef SO_NOSIGPIPE
  set_socket_option(socket, SOL_SOCKET, SO_NOSIGPIPE, 1);
#endif
  return socket;
}

Fd socket_for(const Address& address) {
  return configured_socket(socket(address.raw()->sa_family, SOCK_STREAM, 0));
}

Fd listening_socket(Fd socket) {
  return socket && listen(socket.get(), SOMAXCONN) == 0 ? std::move(socket) : Fd();
}

Address first_bindable(const char* preferred, const char* other, int port) {
  return *Address::parse(bound_socket(*Address::parse(preferred, 0)) ? preferred : other, port);
}

std::optional<size_t> bytes_moved(ssize_t result) {
  if (result >= 0) return static_cast<size_t>(result);
  if (errno == EAGAIN || errno == EWOULDBLOCK || errno == EINTR) return 0;
  return std::nullopt;
}

}  // namespace

Fd::~Fd() {
  if (fd_ < 0) return;
  const int cause = errno;  // Of whatever failure is closing this.
  close(fd_);
  errno = cause;
}

std::string system_error_text() { return std::generic_category().message(errno); }

std::vector<Address> Address::look_up(const std::string& host, int port, int flags) {
  addrinfo hints{};
  hints.ai_flags = flags | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  std::vector<Address> addresses;
  if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) return {};
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    std::memcpy(&addresses.emplace_back().storage_, entry->ai_addr, entry->ai_addrlen);
  }
  freeaddrinfo(found);
  return addresses;
}

std::optional<Address> Address::parse(const std::string& host, int port) {
  const auto found = look_up(host, port, AI_NUMERICHOST);
  return found.empty() ? std::nullopt : std::optional(found[0]);
}

std::vector<Address> Address::resolve(const std::string& host, int port) {
  return look_up(host, port, 0);
}

Address Address::local_end_of(int socket) {
  Address address;
  socklen_t size = sizeof address.storage_;
  getsockname(socket, reinterpret_cast<sockaddr*>(&address.storage_), &size);
  return address;
}

Address Address::remote_end_of(int socket) {
  Address address;
  socklen_t size = sizeof address.storage_;
  getpeername(socket, reinterpret_cast<sockaddr*>(&address.storage_), &size);
  return address;
}

Address Address::loopback(int port) { return first_bindable("127.0.0.1", "::1", port); }
Address Address::any(int port) { return first_bindable("::", "0.0.0.0", port); }

socklen_t Address::raw_size() const {
  return storage_.ss_family == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in);
}

std::string Address::host() const {
  char text[128] = "";
  getnameinfo(raw(), raw_size(), text, sizeof text, nullptr, 0, NI_NUMERICHOST);
  return text;
}

int Address::port() const {
  char text[8] = "0";
  if (storage_.ss_family != AF_INET && storage_.ss_family != AF_INET6) return 0;
  getnameinfo(raw(), raw_size(), nullptr, 0, text, sizeof text, NI_NUMERICSERV);
  return std::stoi(text);
}

bool Address::is_loopback() const {
  const std::string text = host();
  return text.starts_with("127.") || text.starts_with("::ffff:127.") || text == "::1";
}

std::string Address::to_string() const {
  return storage_.ss_family == AF_INET6 ? fmt::format("[{}]:{}", host(), port())
                                        : fmt::format("{}:{}", host(), port());
}

std::vector<std::string> interface_hosts() {
  std::vector<std::string> hosts;
  ifaddrs* interfaces = nullptr;
  if (getifaddrs(&interfaces) != 0) return hosts;
  for (const ifaddrs* entry = interfaces; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP)
      continue;
    const int family = entry->ifa_addr->sa_family;
    if (family != AF_INET && family != AF_INET6) continue;
    char text[128] = "";
    getnameinfo(entry->ifa_addr, family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6),
                text, sizeof text, nullptr, 0, NI_NUMERICHOST);
    if (!std::string_view(text).starts_with("fe80")) hosts.emplace_back(text);
  }
  freeifaddrs(interfaces);
  return hosts;
}

Fd bound_socket(const Address& address) {
  Fd socket = socket_for(address);
  if (!socket) return socket;
  set_socket_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.raw()->sa_family == AF_INET6) set_socket_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  return bind(socket.get(), address.raw(), address.raw_size()) == 0 ? std::move(socket) : Fd();
}

Fd listen_on(const Address& address) { return listening_socket(bound_socket(address)); }

Fd listen_on_inherited(int socket) { return listening_socket(configured_socket(dup(socket))); }

Fd accept_from(const Fd& listener) {
  return configured_socket(accept(listener.get(), nullptr, nullptr));
}

Fd connect_to(const Address& address, const std::function<bool()>& keep_waiting) {
  Fd socket = socket_for(address);
  if (!socket) return socket;
  if (connect(socket.get(), address.raw(), address.raw_size()) != 0) {
    if (errno != EINPROGRESS && errno != EINTR) return Fd();
    while (!wait_for(socket, POLLOUT)) {
      if (keep_waiting()) continue;
      errno = ETIMEDOUT;
      return Fd();
    }
    int error = 0;
    socklen_t size = sizeof error;
    getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
    errno = error;
    if (error != 0) return Fd();
  }
  // With nobody listening, TCP may happen to pick the target's port and connect to itself. A reset
  // frees the port at once.
  if (Address::local_end_of(socket.get()).to_string() != address.to_string()) return socket;
  const linger reset{1, 0};
  setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
  errno = ECONNREFUSED;
  return Fd();
}

std::optional<size_t> send_some(const Fd& socket, std::span<const std::byte> head,
                                std::span<const std::byte> body) {
  iovec parts[] = {{const_cast<std::byte*>(head.data()), head.size()},
                   {const_cast<std::byte*>(body.data()), body.size()}};
  msghdr message{};
  message.msg_iov = parts;
  message.msg_iovlen = 2;
  return bytes_moved(sendmsg(socket.get(), &message, kSendFlags));
}

std::optional<size_t> receive_some(const Fd& socket, std::span<std::byte> into) {
  const ssize_t result = recv(socket.get(), into.data(), into.size(), 0);
  return result == 0 ? std::nullopt : bytes_moved(result);
}

}  // namespace lockstep::dist::detail
