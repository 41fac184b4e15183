#pragma once

#include "lockstep/dist/os/socket.h"
#include "lockstep/dist/wire/messages.h"
#include "lockstep/dist/wire/wire.h"

namespace lockstep::dist::detail {

// The longest message from a stranger, and from a member of the job.
constexpr size_t kHandshakeLimit = 4 << 10;
constexpr size_t kMessageLimit = 4 << 20;

struct PacketHeader {
  static constexpr uint32_t kMagic = 0x5054534C;  // "LSTP" on a little-endian machine.
  uint32_t magic = kMagic;
  uint16_t version = kProtocolVersion;
  uint16_t type = 0;
  uint32_t size = 0;
};

struct Packet {
  PacketHeader header;
  std::string body;

  // Empty if it is another message, or a damaged one.
  template <class Message>
  std::optional<Message> as() const {
    const bool readable = header.version == kProtocolVersion || header.type == Refusal::kType;
    return readable && header.type == Message::kType ? decode<Message>(body) : std::nullopt;
  }
};

// Whole messages over a socket. Only await blocks.
class Channel {
 public:
  Channel() = default;
  explicit Channel(Handle socket) : socket_(std::move(socket)) {}

  // False once the other end has closed, or has sent something that is no packet.
  bool is_open() const { return static_cast<bool>(socket_); }
  const Handle& socket() const { return socket_; }
  Handle release() { return std::move(socket_); }
  void raise_limit() { limit_ = kMessageLimit; }

  template <class Message>
  void queue(const Message& message) {
    const std::string body = encode(message);
    const PacketHeader header{.type = Message::kType, .size = static_cast<uint32_t>(body.size())};
    if (is_open()) outgoing_.append(reinterpret_cast<const char*>(&header), sizeof header) += body;
  }
  template <class Message>
  void send(const Message& message) {
    queue(message);
    flush();
  }
  // Sends what the socket takes now.
  void flush();
  bool has_backlog() const { return !outgoing_.empty(); }
  void watch_with(Poller& poller) const { poller.watch(socket_, wanted()); }

  // Reads no byte beyond the packet that it returns.
  std::optional<Packet> receive();
  // Empty if the wait was given up, or if the channel closed.
  std::optional<Packet> await(const KeepWaiting& keep_waiting);

 private:
  bool read_up_to(size_t size);
  Ready wanted() const { return has_backlog() ? Ready::for_either : Ready::to_read; }

  Handle socket_;
  size_t limit_ = kHandshakeLimit;
  std::string incoming_, outgoing_;
};

}  // namespace lockstep::dist::detail
