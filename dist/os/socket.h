#pragma once

#include <tuple>

#include "lockstep/dist/os/io.h"

// Sockets here never block, raise SIGPIPE or survive exec.
namespace lockstep::dist::detail {

struct Address {
  // Asks the resolver; empty if it knows none.
  static std::vector<Address> resolve(const std::string& name, int port);
  static bool is_numeric(const std::string& name);
  static Address local_end_of(const Handle& socket);
  static Address remote_end_of(const Handle& socket);
  // 127.0.0.1, or ::1 on a machine without IPv4.
  static Address loopback(int port);
  // Every interface, in both families where the machine has both.
  static Address any(int port);

  bool is_loopback() const;
  std::string to_string() const;
  auto fields() { return std::tie(host, port); }

  std::string host;  // Numeric: IPv4 or IPv6.
  int32_t port = 0;
};

// This machine's numeric addresses, without loopback and link-local ones.
std::vector<std::string> interface_hosts();

// Each returns no socket on failure.
Handle bound_socket(const Address& address);
Handle listen_on(Handle bound);
// A copy of the socket that this process inherited under that number, if it is bound to that port.
Handle inherited_socket(int number, int port);
Handle accept_from(const Handle& listener);
Handle connect_to(const Address& address, const KeepWaiting& keep_waiting);

// Whether a program can bind a port that we hold, as long as we do not listen. On macOS it cannot,
// and the port swallows connections.
extern const bool kBoundPortsCanBeShared;

// As read_some and write_some.
std::optional<size_t> send_some(const Handle& socket, std::span<const std::byte> head,
                                std::span<const std::byte> body = {});
std::optional<size_t> receive_some(const Handle& socket, std::span<std::byte> into);

}  // namespace lockstep::dist::detail
