#include "lockstep/nn/data/detail/prefetcher.h"

#include <system_error>
#include <utility>

#include "lockstep/kernels/detail/check.h"

namespace lockstep::nn::detail {

Prefetcher::Prefetcher(Load load, int64_t first, int workers, int depth)
    : load_(std::move(load)), slots_(depth), next_to_take_(first), next_to_load_(first) {
  threads_.reserve(workers);
  try {
    for (int i = 0; i < workers; ++i) threads_.emplace_back([this] { work(); });
  } catch (const std::system_error& error) {
    stop();
    fail("DataLoader: cannot start {} workers: {}", workers, error.what());
  }
}

std::vector<Batch> Prefetcher::take() {
  std::unique_lock lock(mutex_);
  slot_filled_.wait(lock, [&] { return slot_of(next_to_take_).ready; });
  Slot slot = std::exchange(slot_of(next_to_take_++), {});
  lock.unlock();
  slot_freed_.notify_one();
  if (slot.error) std::rethrow_exception(slot.error);
  return std::move(slot.batches);
}

void Prefetcher::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    slot_freed_.wait(
        lock, [&] { return stopping_ || next_to_load_ - next_to_take_ < std::ssize(slots_); });
    if (stopping_) return;
    const int64_t position = next_to_load_++;
    lock.unlock();
    Slot slot{.ready = true};
    try {
      slot.batches = load_(position);
    } catch (...) {
      slot.error = std::current_exception();
    }
    lock.lock();
    slot_of(position) = std::move(slot);
    slot_filled_.notify_one();
  }
}

void Prefetcher::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  slot_freed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

}  // namespace lockstep::nn::detail
