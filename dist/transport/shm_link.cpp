// A link through shared memory. Each direction is a ring of slots with one writer and one reader.
// The writer copies bytes into the next slot and then sets its label; the reader watches that
// label, and sums or copies straight from the slot. No system call is made unless the other side is
// asleep: then one byte on the pair's socket wakes it. The socket's end also tells of a death.
#include <algorithm>
#include <atomic>
#include <cstring>

#include "lockstep/dist/transport/link.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {
namespace {

constexpr uint32_t kSlots = 4;  // Eight were slower, unless ranks outnumbered cores.
constexpr size_t kSlotBytes = 32 << 10;

struct alignas(64) Slot {
  // The slot's number in the stream, from 1, above the size of its contents. It shares a cache line
  // with the frame's header, and with a very short payload, so a reader gets all with one miss.
  std::atomic<uint64_t> label;
  std::byte room[24 + 32 + kSlotBytes];

  // A longer payload starts at a cache line.
  std::byte* contents(size_t size) { return room + 24 * static_cast<size_t>(size > 56); }
};

struct SlotRing {
  alignas(128) std::atomic<uint32_t> consumed;
  alignas(128) std::atomic<uint32_t> writer_asleep;  // Whichever direction it waits for.
  Slot slots[kSlots];
};

struct LinkMemory {
  char stamp[64];
  SlotRing from_lower, from_higher;
};

static_assert(std::atomic<uint64_t>::is_always_lock_free);

LinkMemory& layout_of(const SharedMemory& memory) {
  return *static_cast<LinkMemory*>(memory.data());
}

// Labels, counts and sleep flags are sequentially consistent: of a rank that falls asleep and a
// rank that moves data at the same moment, at least one must see what the other did.
class ShmLink final : public Link {
 public:
  ShmLink(int rank, int peer, Handle socket, std::unique_ptr<SharedMemory> memory)
      : peer_(peer),
        socket_(std::move(socket)),
        memory_(std::move(memory)),
        out_(rank < peer ? layout_of(*memory_).from_lower : layout_of(*memory_).from_higher),
        in_(rank < peer ? layout_of(*memory_).from_higher : layout_of(*memory_).from_lower) {}

  size_t write(ByteSpan header, ByteSpan payload) override {
    if (!has_room()) return nothing_unless_lost();
    Slot& slot = out_.slots[written_ % kSlots];
    payload = payload.first(std::min(payload.size(), kSlotBytes));
    const size_t size = header.size() + payload.size();
    std::byte* const start = slot.contents(size);
    std::copy_n(payload.data(), payload.size(), std::copy_n(header.data(), header.size(), start));
    slot.label.store(uint64_t{++written_} << 32 | size);
    wake_peer();
    return size;
  }

  ByteSpan peek(size_t least, size_t) override {
    if (unread_.empty() && !open_next_slot()) return ByteSpan().first(nothing_unless_lost());
    // A writer never splits a header or an element between slots.
    if (unread_.size() < least) throw LinkLost{peer_, "its shared memory was overwritten"};
    return unread_;
  }

  void consume(size_t bytes) override {
    unread_ = unread_.subspan(bytes);
    if (!unread_.empty()) return;
    in_.consumed.store(++consumed_);
    wake_peer();
  }

  size_t read(std::span<std::byte> into) override {
    const size_t bytes = std::min(peek(1, into.size()).size(), into.size());
    if (bytes == 0) return 0;
    std::memcpy(into.data(), unread_.data(), bytes);
    consume(bytes);
    return bytes;
  }

  bool prepare_to_sleep(Ready direction, Poller& poller) override {
    out_.writer_asleep.store(1);
    poller.watch(socket_);
    return direction == Ready::to_write ? !has_room() : unread_.empty() && !open_next_slot();
  }

  void after_sleep(const Poller& poller) override {
    out_.writer_asleep.store(0);
    std::byte calls[64];
    if (poller.ready(socket_) && !receive_some(socket_, calls)) peer_gone_ = true;
  }

 private:
  bool has_room() {
    if (written_ - peer_consumed_ == kSlots) peer_consumed_ = out_.consumed.load();
    return written_ - peer_consumed_ < kSlots;
  }

  bool open_next_slot() {
    Slot& slot = in_.slots[consumed_ % kSlots];
    const uint64_t label = slot.label.load();
    if (label >> 32 != uint32_t{consumed_ + 1}) return false;
    const size_t size = std::min<size_t>(label & UINT32_MAX, 32 + kSlotBytes);
    unread_ = ByteSpan(slot.contents(size), size);
    return true;
  }

  void wake_peer() {
    if (in_.writer_asleep.load() == 0 || in_.writer_asleep.exchange(0) == 0) return;
    const std::byte call[1] = {};
    send_some(socket_, call);
  }

  // What a rank wrote before it left is still read; only waiting for more is in vain.
  size_t nothing_unless_lost() const {
    if (peer_gone_) throw LinkLost{peer_, "the connection ended"};
    return 0;
  }

  int peer_;
  Handle socket_;
  std::unique_ptr<SharedMemory> memory_;
  SlotRing &out_, &in_;
  uint32_t written_ = 0, consumed_ = 0;  // Slots. The counts wrap around harmlessly.
  uint32_t peer_consumed_ = 0;           // As last seen.
  ByteSpan unread_;                      // Of the open slot.
  bool peer_gone_ = false;
};

}  // namespace

std::unique_ptr<SharedMemory> create_link_memory(const std::string& stamp) {
  auto memory = std::make_unique<SharedMemory>(sizeof(LinkMemory));
  stamp.copy(layout_of(*memory).stamp, sizeof(LinkMemory::stamp) - 1);
  return memory;
}

std::unique_ptr<SharedMemory> open_link_memory(const std::string& name, const std::string& stamp) {
  auto memory = std::make_unique<SharedMemory>(sizeof(LinkMemory), name);
  const std::string_view found(layout_of(*memory).stamp, sizeof(LinkMemory::stamp));
  LOCKSTEP_REQUIRE(!stamp.empty() && found.starts_with(stamp),
                   "the ranks do not see the same memory");
  return memory;
}

std::unique_ptr<Link> make_shm_link(int rank, int peer, Handle socket,
                                    std::unique_ptr<SharedMemory> memory) {
  return std::make_unique<ShmLink>(rank, peer, std::move(socket), std::move(memory));
}

}  // namespace lockstep::dist::detail
