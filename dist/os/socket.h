#pragma once

#include <sys/socket.h>

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

// Sockets here never block, raise SIGPIPE or survive exec.
namespace lockstep::dist::detail {

class Fd {
 public:
  explicit Fd(int fd = -1) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_;
};

// The text of errno.
std::string system_error_text();

// An IPv4 or IPv6 address with a port.
class Address {
 public:
  // Empty unless `host` is numeric.
  static std::optional<Address> parse(const std::string& host, int port);
  // Asks the resolver; empty if it knows none.
  static std::vector<Address> resolve(const std::string& host, int port);
  static Address local_end_of(int socket);
  static Address remote_end_of(int socket);
  // 127.0.0.1, or ::1 on a machine without IPv4.
  static Address loopback(int port);
  // Every interface, in both families where the machine has both.
  static Address any(int port);

  std::string host() const;
  int port() const;
  bool is_loopback() const;
  std::string to_string() const;

  const sockaddr* raw() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  socklen_t raw_size() const;

 private:
  static std::vector<Address> look_up(const std::string& host, int port, int flags);

  sockaddr_storage storage_{};
};

// This machine's numeric addresses, without loopback and link-local ones.
std::vector<std::string> interface_hosts();

// Each returns no socket on failure, with the cause in errno.
Fd bound_socket(const Address& address);
Fd listen_on(const Address& address);
// A listening duplicate of a socket that is already bound.
Fd listen_on_inherited(int socket);
Fd accept_from(const Fd& listener);
// Calls `keep_waiting` several times a second until connected; false gives up.
Fd connect_to(const Address& address, const std::function<bool()>& keep_waiting);

// Each returns the bytes moved, which may be none, or nothing once the connection has ended.
std::optional<size_t> send_some(const Fd& socket, std::span<const std::byte> head,
                                std::span<const std::byte> body = {});
std::optional<size_t> receive_some(const Fd& socket, std::span<std::byte> into);

}  // namespace lockstep::dist::detail
