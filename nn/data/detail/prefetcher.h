#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#include "lockstep/nn/data/loader.h"

namespace lockstep::nn::detail {

// Threads that compute load(first), load(first + 1)... ahead of time, and hand them over in order.
class Prefetcher {
 public:
  using Load = std::function<std::vector<Batch>(int64_t position)>;

  Prefetcher(Load load, int64_t first, int workers, int depth);
  // Waits for the loads that have begun.
  ~Prefetcher() { stop(); }

  // The next result, or what its load threw.
  std::vector<Batch> take();

 private:
  struct Slot {
    bool ready = false;
    std::vector<Batch> batches;
    std::exception_ptr error;
  };

  void work();
  void stop();
  Slot& slot_of(int64_t position) { return slots_[position % slots_.size()]; }

  Load load_;
  std::mutex mutex_;
  std::condition_variable slot_freed_, slot_filled_;
  std::vector<Slot> slots_;
  int64_t next_to_take_, next_to_load_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace lockstep::nn::detail
