// A link over a TCP socket. Bytes to be summed pass through a buffer small enough to stay in the
// cache; bytes to be kept go from the socket straight to their tensor.
#include <algorithm>
#include <cstring>

#include "lockstep/dist/transport/link.h"

namespace lockstep::dist::detail {
namespace {

class TcpLink final : public Link {
 public:
  TcpLink(int peer, Handle socket, std::shared_ptr<Traffic> traffic)
      : peer_(peer), socket_(std::move(socket)), traffic_(std::move(traffic)) {}

  size_t write(ByteSpan header, ByteSpan payload) override {
    const size_t bytes = unless_lost(send_some(socket_, header, payload));
    traffic_->sent.fetch_add(bytes, std::memory_order_relaxed);
    return bytes;
  }

  ByteSpan peek(size_t least, size_t most) override {
    if (end_ - begin_ < least) {
      std::memmove(&buffer_[0], &buffer_[begin_], end_ - begin_);
      end_ -= std::exchange(begin_, 0);
      const size_t room = std::min(most, kBufferBytes) - end_;
      end_ += receive({&buffer_[end_], room});
    }
    return end_ - begin_ < least ? ByteSpan() : ByteSpan(&buffer_[begin_], end_ - begin_);
  }

  void consume(size_t bytes) override {
    begin_ += bytes;
    if (begin_ == end_) begin_ = end_ = 0;
  }

  size_t read(std::span<std::byte> into) override {
    if (begin_ == end_) return receive(into);
    const size_t bytes = std::min(into.size(), end_ - begin_);
    std::memcpy(into.data(), &buffer_[begin_], bytes);
    consume(bytes);
    return bytes;
  }

  bool prepare_to_sleep(Ready direction, Poller& poller) override {
    poller.watch(socket_, direction);
    return true;
  }

 private:
  static constexpr size_t kBufferBytes = 256 << 10;

  size_t receive(std::span<std::byte> into) {
    const size_t bytes = unless_lost(receive_some(socket_, into));
    traffic_->is_starved.store(bytes == 0, std::memory_order_relaxed);
    if (bytes > 0) traffic_->received.fetch_add(bytes, std::memory_order_relaxed);
    return bytes;
  }

  size_t unless_lost(std::optional<size_t> bytes) const {
    if (!bytes) throw LinkLost{peer_, "the connection ended"};
    return *bytes;
  }

  int peer_;
  Handle socket_;
  std::shared_ptr<Traffic> traffic_;
  // Left uninitialized, so that a link that carries little touches few pages.
  std::unique_ptr<std::byte[]> buffer_{new std::byte[kBufferBytes]};
  size_t begin_ = 0, end_ = 0;
};

}  // namespace

std::unique_ptr<Link> make_tcp_link(int peer, Handle socket, std::shared_ptr<Traffic> traffic) {
  return std::make_unique<TcpLink>(peer, std::move(socket), std::move(traffic));
}

}  // namespace lockstep::dist::detail
