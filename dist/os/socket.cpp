// What the sockets of all systems have in common.
#include "lockstep/dist/os/socket.h"

#include <fmt/format.h>

#include <cstring>

#ifdef _WIN32
#include "lockstep/dist/os/windows/native.h"
#else
#include "lockstep/dist/os/posix/native.h"
#endif

namespace lockstep::dist::detail {
namespace {

// An address as the system takes it.
struct RawAddress : sockaddr_storage {
  sockaddr* get() { return reinterpret_cast<sockaddr*>(this); }
};

socklen_t length_of(const sockaddr* raw) {
  return raw->sa_family == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in);
}

std::vector<RawAddress> look_up(const std::string& name, int port, int flags) {
  start_sockets();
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
  setsockopt(socket.number(), level, name, reinterpret_cast<const char*>(&value), sizeof value);
}

Handle configured(Handle socket) {
  socket.make_private_and_nonblocking();
  set_socket_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
#ifdef SO_NOSIGPIPE
  set_socket_option(socket, SOL_SOCKET, SO_NOSIGPIPE, 1);
#endif
  return socket;
}

// From the result of `socket` or `accept`.
Handle configured_socket(auto result) {
  const auto number = static_cast<int>(result);
  return went_well(number) ? configured(Handle(number)) : Handle();
}

// With nobody listening, TCP may happen to pick the target's port and connect to itself.
bool is_connected_to_itself(const Handle& socket, RawAddress& target) {
  return Address::local_end_of(socket).to_string() == address_of(target.get()).to_string();
}

}  // namespace

Address address_of(const sockaddr* raw) {
  if (raw == nullptr || (raw->sa_family != AF_INET && raw->sa_family != AF_INET6)) return {};
  char host[128] = "", port[8] = "0";
  getnameinfo(raw, length_of(raw), host, sizeof host, port, sizeof port,
              NI_NUMERICHOST | NI_NUMERICSERV);
  return {host, std::stoi(port)};
}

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

Handle bound_socket(const Address& address) {
  RawAddress raw = raw_form_of(address);
  Handle bound = configured_socket(socket(raw.ss_family, SOCK_STREAM, 0));
  if (!bound) return bound;
  if (kMustAskToRebind) set_socket_option(bound, SOL_SOCKET, SO_REUSEADDR, 1);
  if (raw.ss_family == AF_INET6) set_socket_option(bound, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  const bool is_bound = went_well(bind(bound.number(), raw.get(), length_of(raw.get())));
  return is_bound ? std::move(bound) : Handle();
}

Handle listen_on(Handle bound) {
  return bound && went_well(listen(bound.number(), SOMAXCONN)) ? std::move(bound) : Handle();
}

Handle inherited_socket(int number, int port) {
  Handle copy = copy_of_socket(number);
  return copy && Address::local_end_of(copy).port == port ? configured(std::move(copy)) : Handle();
}

Handle accept_from(const Handle& listener) {
  return configured_socket(accept(listener.number(), nullptr, nullptr));
}

Handle connect_to(const Address& address, const KeepWaiting& keep_waiting) {
  RawAddress raw = raw_form_of(address);
  Handle made = configured_socket(socket(raw.ss_family, SOCK_STREAM, 0));
  if (!made || !start_connecting(made, raw.get(), length_of(raw.get()))) return Handle();
  while (!wait_for(made, Ready::to_write)) {
    if (!keep_waiting()) return no_socket(kTimedOut);
  }
  int error = 0;
  socklen_t size = sizeof error;
  getsockopt(made.number(), SOL_SOCKET, SO_ERROR, reinterpret_cast<char*>(&error), &size);
  if (error != 0) return no_socket(error);
  if (!is_connected_to_itself(made, raw)) return made;
  set_socket_option(made, SOL_SOCKET, SO_LINGER, linger{1, 0});  // A reset frees the port at once.
  return no_socket(kRefused);
}

}  // namespace lockstep::dist::detail
