// Dynamic shared memory, background copies, ldmatrix and mma.
#include <array>
#include <bit>
#include <cstring>
#include <deque>

#include "tests/emulator/emulator.h"

namespace emulator {
namespace {

alignas(128) std::byte shared_bytes[kMostSharedBytes];
size_t shared_size = 0;

struct PendingCopy {
  void* to;
  const void* from;  // Null: zeros.
  size_t group;
};

struct ThreadCopies {
  std::deque<PendingCopy> pending;
  size_t open_group = 0;
};

ThreadCopies& own_copies() {
  static auto& all = *new std::array<ThreadCopies, 1024>;
  return all[threadIdx.x];
}

void require_tensor_cores() {
  if (current_capability() < 80) die("an instruction that needs compute capability 8.0");
}

uint32_t shared_offset(const void* address) {
  require_tensor_cores();
  const auto offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(shared_bytes);
  if (offset >= shared_size) die("an address beyond the launch's shared memory");
  if (offset % 16 != 0) die("a misaligned address in shared memory");
  return static_cast<uint32_t>(offset);
}

// One row of a square, which lies in four neighbouring lanes.
void widen_row(const uint32_t* words, size_t stride, float* row) {
  for (size_t i = 0; i < 8; ++i)
    row[i] = std::bit_cast<float>(words[i / 2 * stride] >> i % 2 * 16 << 16);
}

}  // namespace

void begin_block(size_t dynamic_shared_bytes) {
  shared_size = dynamic_shared_bytes;
  std::memset(shared_bytes, 0xFF, shared_size);
}

void end_thread() {
  if (!own_copies().pending.empty()) die("a thread ended with a copy that it never waited for");
}

void* dynamic_shared_memory() { return shared_bytes; }

void start_copy(void* to, const void* from, bool exists) {
  shared_offset(to);
  if (reinterpret_cast<uintptr_t>(from) % 16 != 0) die("a misaligned source of a copy");
  if (exists) require_reachable(from, 16, "the source of a copy");
  std::memset(to, 0xFF, 16);
  own_copies().pending.push_back({to, exists ? from : nullptr, own_copies().open_group});
}

void commit_copies() { ++own_copies().open_group; }

void wait_for_copies(size_t left) {
  auto& [pending, open_group] = own_copies();
  for (; !pending.empty() && pending.front().group + left < open_group; pending.pop_front()) {
    const PendingCopy& copy = pending.front();
    copy.from != nullptr ? std::memcpy(copy.to, copy.from, 16) : std::memset(copy.to, 0, 16);
  }
}

void load_squares(const void* row, bool transposed, uint32_t* words) {
  const uint32_t* offsets = share_in_warp(0xFFFFFFFF, shared_offset(row));
  const unsigned lane = threadIdx.x % 32;
  for (unsigned square = 0; square < 4; ++square) {
    uint16_t pair[2];
    for (unsigned half = 0; half < 2; ++half) {
      size_t r = lane / 4, c = lane % 4 * 2 + half;
      if (transposed) std::swap(r, c);
      std::memcpy(&pair[half], shared_bytes + offsets[size_t{8} * square + r] + 2 * c, 2);
    }
    std::memcpy(&words[square], pair, sizeof pair);
  }
}

// A lane may run ahead to the next mma while others still read this one's, so there are two sets.
void mma(float* sums, const uint32_t* a, uint32_t b_left, uint32_t b_right) {
  constexpr size_t kWords = 6;
  static uint32_t operands[2][1024][kWords];
  static bool turns[1024];
  require_tensor_cores();
  auto& given = operands[(turns[threadIdx.x] = !turns[threadIdx.x]) ? 1 : 0];
  const uint32_t own[kWords] = {a[0], a[1], a[2], a[3], b_left, b_right};
  std::memcpy(given[threadIdx.x], own, sizeof own);
  share_in_warp(0xFFFFFFFF, 0);

  const size_t lane = threadIdx.x % 32, first = threadIdx.x - lane;
  float rows[2][16], columns[2][16];
  for (size_t i = 0; i < 4; ++i) {
    widen_row(&given[first + lane / 4 * 4][i], kWords, &rows[i % 2][i / 2 * 8]);
    widen_row(&given[first + (lane % 4 * 2 + i % 2) * 4][4 + i / 2], kWords,
              &columns[i % 2][i / 2 * 8]);
  }
  for (size_t i = 0; i < 4; ++i) {
    for (size_t k = 0; k < 16; ++k) sums[i] += rows[i / 2][k] * columns[i % 2][k];
  }
}

}  // namespace emulator
