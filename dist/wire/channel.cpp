#include "lockstep/dist/wire/channel.h"

#include <algorithm>

namespace lockstep::dist::detail {

void Channel::flush() {
  if (!has_backlog()) return;
  // After an error the socket stays open: the other end's last words may still be unread.
  const auto sent = send_some(socket_, std::as_bytes(std::span(outgoing_)));
  outgoing_.erase(0, sent.value_or(outgoing_.size()));
}

bool Channel::read_up_to(size_t size) {
  char piece[4096];
  while (is_open() && incoming_.size() < size) {
    const size_t most = std::min(sizeof piece, size - incoming_.size());
    const auto received = receive_some(socket_, std::as_writable_bytes(std::span(piece, most)));
    if (!received) socket_ = Handle();
    if (received.value_or(0) == 0) break;
    incoming_.append(piece, *received);
  }
  return incoming_.size() >= size;
}

std::optional<Packet> Channel::receive() {
  const bool has_header = read_up_to(sizeof(PacketHeader));
  // Bytes that have not come yet keep their valid defaults, so garbage shows from its first byte.
  PacketHeader header;
  std::memcpy(static_cast<void*>(&header), incoming_.data(),
              std::min(incoming_.size(), sizeof header));
  if (header.magic != PacketHeader::kMagic || header.size > limit_) socket_ = Handle();
  if (!is_open() || !has_header || !read_up_to(sizeof header + header.size)) return std::nullopt;
  Packet packet{header, incoming_.substr(sizeof header)};
  incoming_.clear();
  return packet;
}

std::optional<Packet> Channel::await(const KeepWaiting& keep_waiting) {
  while (true) {
    flush();
    if (auto packet = receive()) return packet;
    if (!is_open() || !keep_waiting()) return std::nullopt;
    wait_for(socket_, wanted());
  }
}

}  // namespace lockstep::dist::detail
