#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstring>

namespace emulator {

// A one-way pipe of bytes between two processes, in memory that starts as zeros.
class Mailbox {
 public:
  bool empty() const { return written_ == read_; }

  // Each moves what it can without waiting, and returns how much that was.
  size_t write(const std::byte* from, size_t bytes) {
    const size_t at = written_ % kBytes;
    bytes = std::min({bytes, kBytes - (written_ - read_), kBytes - at});
    std::copy_n(from, bytes, ring_ + at);
    written_ += bytes;
    return bytes;
  }
  size_t read(std::byte* to, size_t bytes) {
    const size_t at = read_ % kBytes;
    bytes = std::min({bytes, written_ - read_, kBytes - at});
    std::copy_n(ring_ + at, bytes, to);
    read_ += bytes;
    return bytes;
  }

 private:
  static constexpr size_t kBytes = size_t{1} << 20;

  std::atomic<size_t> written_, read_;
  std::byte ring_[kBytes];
};

}  // namespace emulator
