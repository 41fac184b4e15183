#include "lockstep/dist/os/socket.h"

#include <fmt/format.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

namespace lockstep::dist::detail {
namespace {

#ifdef MSG_NOSIGNAL
constexpr int kSendFlags = MSG_NOSIGNAL;
#else
constexpr int kSendFlags = 0;
#endif

// An address as the system takes it.
struct RawAddress : sockaddr_storage {
  sockaddr* get() { return reinterpret_cast<sockaddr*>(this); }
};

socklen_t length_of(const sockaddr* raw) {
  return raw->sa_family == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in);
}

// Without a host unless it is IPv4 or IPv6.
Address address_of(const sockaddr* raw) {
  if (raw == nullptr || (raw->sa_family != AF_INET && raw->sa_family != AF_INET6)) return {};
  char host[128] = "", port[8] = "0";
  getnameinfo(raw, length_of(raw), host, sizeof host, port, sizeof port,
              NI_NUMERICHOST | NI_NUMERICSERV);
  return {host, std::stoi(port)};
}

std::vector<RawAddress> look_up(const std::string& name, int port, int flags) {
  addrinfo hints{}, *found = nullptr;
  hints.ai_flags = flags | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  if (getaddrinfo(name.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) return {};
  std::vector<RawAddress> addresses;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    std::memcpy(addresses.emplace_back().get(), entry->ai_addr, entry->ai_addrlen);
  }
  freeaddrinfo(found);
  return addresses;
}

// Of no family, so that no socket can be made for it, unless the host is numeric.
RawAddress raw_form_of(const Address& address) {
  const std::vector<RawAddress> found = look_up(address.host, address.port, AI_NUMERICHOST);
  return found.empty() ? RawAddress{} : found[0];
}

// `ask` is getsockname or getpeername.
Address end_of(int socket, decltype(&getpeername) ask) {
  RawAddress raw{};
  socklen_t size = sizeof raw;
  ask(socket, raw.get(), &size);
  return address_of(raw.get());
}

void set_socket_option(const Handle& socket, int level, int name, auto value) {
  setsockopt(socket.number(), level, name, &value, sizeof value);
}

Handle configured_socket(int number) {
  Handle socket(number);
  if (!socket) return socket;
  socket.make_private_and_nonblocking();
  set_socket_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
#ifdef SO_NOSIGPIPE
  set_socket_option(socket, SOL_SOCKET, SO_NOSIGPIPE, 1);
#endif
  return socket;
}

}  // namespace

#ifdef __linux__
const bool kBoundPortsCanBeShared = true;
#else
const bool kBoundPortsCanBeShared = false;
#endif

std::vector<Address> Address::resolve(const std::string& name, int port) {
  std::vector<Address> addresses;
  for (RawAddress& raw : look_up(name, port, 0)) addresses.push_back(address_of(raw.get()));
  return addresses;
}

bool Address::is_numeric(const std::string& name) { return raw_form_of({name}).ss_family != 0; }
Address Address::local_end_of(const Handle& socket) { return end_of(socket.number(), getsockname); }
Address Address::remote_end_of(const Handle& socket) {
  return end_of(socket.number(), getpeername);
}
Address Address::loopback(int port) {
  return {bound_socket({"127.0.0.1"}) ? "127.0.0.1" : "::1", port};
}
Address Address::any(int port) { return {bound_socket({"::"}) ? "::" : "0.0.0.0", port}; }

bool Address::is_loopback() const {
  return host.starts_with("127.") || host.starts_with("::ffff:127.") || host == "::1";
}

std::string Address::to_string() const {
  return fmt::format("{}:{}", host.find(':') != host.npos ? "[" + host + "]" : host, port);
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

Handle bound_socket(const Address& address) {
  RawAddress raw = raw_form_of(address);
  Handle bound = configured_socket(socket(raw.ss_family, SOCK_STREAM, 0));
  if (!bound) return bound;
  set_socket_option(bound, SOL_SOCKET, SO_REUSEADDR, 1);
  if (raw.ss_family == AF_INET6) set_socket_option(bound, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  return bind(bound.number(), raw.get(), length_of(raw.get())) == 0 ? std::move(bound) : Handle();
}

Handle listen_on(Handle bound) {
  return bound && listen(bound.number(), SOMAXCONN) == 0 ? std::move(bound) : Handle();
}

Handle inherited_socket(int number, int port) {
  return end_of(number, getsockname).port == port ? configured_socket(dup(number)) : Handle();
}

Handle accept_from(const Handle& listener) {
  return configured_socket(accept(listener.number(), nullptr, nullptr));
}

Handle connect_to(const Address& address, const KeepWaiting& keep_waiting) {
  RawAddress raw = raw_form_of(address);
  Handle made = configured_socket(socket(raw.ss_family, SOCK_STREAM, 0));
  if (!made) return made;
  if (connect(made.number(), raw.get(), length_of(raw.get())) != 0) {
    if (errno != EINPROGRESS && errno != EINTR) return Handle();
    while (!wait_for(made, Ready::to_write)) {
      if (keep_waiting()) continue;
      errno = ETIMEDOUT;
      return Handle();
    }
    int error = 0;
    socklen_t size = sizeof error;
    getsockopt(made.number(), SOL_SOCKET, SO_ERROR, &error, &size);
    errno = error;
    if (error != 0) return Handle();
  }
  // With nobody listening, TCP may happen to pick the target's port and connect to itself. A reset
  // frees the port at once.
  if (Address::local_end_of(made).to_string() != address_of(raw.get()).to_string()) return made;
  set_socket_option(made, SOL_SOCKET, SO_LINGER, linger{1, 0});
  errno = ECONNREFUSED;
  return Handle();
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
