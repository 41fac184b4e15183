// The caching allocator. Sizes are rounded up to one of eight classes per power of two, and a freed
// block waits in its class for the next request. A training step asks for the same sizes every
// time, so after the first it never reaches the system. Where sizes keep changing, the CPU's cache
// gives up the classes that have waited longest; a GPU's does so only when memory runs out.
#include "lockstep/tensor/detail/allocator.h"

#include <algorithm>
#include <array>
#include <bit>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "lockstep/kernels/detail/backend.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/tensor/memory.h"

namespace lockstep {
namespace {

// Classes 0 to 7 are the multiples of 256 up to 2048; each further eight double the size.
constexpr size_t kGranule = 256;
constexpr int kClassCount = 8 * 52;

int size_class_of(size_t bytes) {
  const size_t granules = (bytes - 1) / kGranule;
  const int shift = std::max(static_cast<int>(std::bit_width(granules)) - 4, 0);
  return 8 * shift + static_cast<int>(granules >> shift);
}

size_t bytes_of_class(int size_class) {
  const int shift = std::max(size_class / 8 - 1, 0);
  return (static_cast<size_t>(size_class - 8 * shift + 1) << shift) * kGranule;
}

// The CPU's tensors and cache together hold at most twice the tensors' peak, and this much more.
constexpr size_t kCacheAllowance = size_t{64} << 20;

double mebibytes(size_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

class Cache {
 public:
  explicit Cache(Device device) : device_(device) {}

  std::byte* take(int size_class) {
    const size_t bytes = bytes_of_class(size_class);
    const std::lock_guard lock(mutex_);
    std::vector<std::byte*>& blocks = free_[size_class];
    std::byte* block;
    last_taken_[size_class] = ++takes_;
    if (blocks.empty()) {
      if (device_ == Device::cpu) make_room(bytes);
      block = from_system(bytes);
    } else {
      block = blocks.back();
      blocks.pop_back();
      stats_.cached_bytes -= bytes;
    }
    if (touched_) touched_->insert(block);
    stats_.tensor_bytes += bytes;
    stats_.peak_tensor_bytes = std::max(stats_.peak_tensor_bytes, stats_.tensor_bytes);
    return block;
  }

  void give_back(std::byte* block, int size_class) {
    const size_t bytes = bytes_of_class(size_class);
    const std::lock_guard lock(mutex_);
    if (touched_) touched_->insert(block);
    if (!park(block, size_class)) free_[size_class].push_back(block);
    stats_.tensor_bytes -= bytes;
    stats_.cached_bytes += bytes;
  }

  void trim() {
    const std::lock_guard lock(mutex_);
    release_free_blocks();
  }

  MemoryStats stats() {
    const std::lock_guard lock(mutex_);
    return stats_;
  }

  void begin_recording() {
    const std::lock_guard lock(mutex_);
    touched_.emplace();
  }

  // Reserves the blocks that the recording touched, and returns them.
  std::vector<std::byte*> end_recording() {
    const std::lock_guard lock(mutex_);
    std::vector<std::byte*> blocks(touched_->begin(), touched_->end());
    touched_.reset();
    for (std::byte* block : blocks) ++reserved_[block].holders;
    for (int size_class = 0; size_class < kClassCount; ++size_class) {
      std::erase_if(free_[size_class], [&](std::byte* block) { return park(block, size_class); });
    }
    return blocks;
  }

  void unreserve(const std::vector<std::byte*>& blocks) {
    const std::lock_guard lock(mutex_);
    for (std::byte* block : blocks) {
      Reserved& entry = reserved_.at(block);
      if (--entry.holders > 0) continue;
      if (entry.parked_class) free_[*entry.parked_class].push_back(block);
      reserved_.erase(block);
    }
  }

 private:
  struct Reserved {
    int holders = 0;
    std::optional<int> parked_class;  // Set once no tensor has the block.
  };

  // Keeps a free block out of the lists if it is reserved.
  bool park(std::byte* block, int size_class) {
    const auto found = reserved_.find(block);
    if (found == reserved_.end()) return false;
    found->second.parked_class = size_class;
    return true;
  }

  std::byte* from_system(size_t bytes) {
    kernels::Runtime& runtime = kernels::backend(device_).runtime;
    void* block = runtime.allocate(bytes);
    if (block == nullptr) {
      release_free_blocks();
      block = runtime.allocate(bytes);
    }
    LOCKSTEP_REQUIRE(block != nullptr,
                     "out of memory on {}: asked for {:.1f} MiB, with {:.1f} MiB in use by tensors "
                     "and {:.1f} MiB free. Use a smaller batch or micro-batch, or a smaller model",
                     to_string(device_), mebibytes(bytes), mebibytes(stats_.tensor_bytes),
                     mebibytes(runtime.free_bytes()));
    ++stats_.system_allocations;
    return static_cast<std::byte*>(block);
  }

  void make_room(size_t bytes) {
    const size_t in_use = stats_.tensor_bytes + bytes;
    const size_t limit = 2 * std::max(stats_.peak_tensor_bytes, in_use) + kCacheAllowance;
    while (in_use + stats_.cached_bytes > limit) {
      int stalest = -1;
      for (int size_class = 0; size_class < kClassCount; ++size_class) {
        if (free_[size_class].empty()) continue;
        if (stalest < 0 || last_taken_[size_class] < last_taken_[stalest]) stalest = size_class;
      }
      release_class(stalest);
    }
  }

  void release_free_blocks() {
    if (touched_) return;  // The graph that is being recorded may use them.
    for (int size_class = 0; size_class < kClassCount; ++size_class) release_class(size_class);
  }

  void release_class(int size_class) {
    std::vector<std::byte*>& blocks = free_[size_class];
    for (std::byte* block : blocks) kernels::backend(device_).runtime.release(block);
    stats_.cached_bytes -= blocks.size() * bytes_of_class(size_class);
    blocks.clear();
  }

  const Device device_;
  std::mutex mutex_;
  std::array<std::vector<std::byte*>, kClassCount> free_;
  std::array<uint64_t, kClassCount> last_taken_{};
  uint64_t takes_ = 0;
  MemoryStats stats_;
  std::optional<std::unordered_set<std::byte*>> touched_;  // While a graph is being recorded.
  std::unordered_map<std::byte*, Reserved> reserved_;
};

// Never destroyed: static tensors may outlive any other object.
[[gnu::cold, gnu::noinline]] Cache* make_caches() {
  return new Cache[2]{Cache(Device::cpu), Cache(Device::cuda)};
}

Cache& cache_of(Device device) {
  static Cache* const caches = make_caches();
  return caches[static_cast<int>(device)];
}

}  // namespace

void detail::Block::acquire(Device device, size_t bytes) {
  kernels::backend(device);  // A thread that may not use the device gets no cached block either.
  if (bytes == 0) return;
  device_ = device;
  size_class_ = size_class_of(bytes);
  data_ = cache_of(device).take(size_class_);
}

detail::Block::~Block() {
  if (data_ != nullptr) cache_of(device_).give_back(data_, size_class_);
}

detail::Reservation::Reservation(const std::function<void()>& record) {
  Cache& cache = cache_of(Device::cuda);
  cache.begin_recording();
  try {
    record();
  } catch (...) {
    cache.unreserve(cache.end_recording());
    throw;
  }
  blocks_ = cache.end_recording();
}

detail::Reservation::~Reservation() { cache_of(Device::cuda).unreserve(blocks_); }

MemoryStats memory_stats(Device device) { return cache_of(device).stats(); }

void empty_cache(Device device) { cache_of(device).trim(); }

}  // namespace lockstep
