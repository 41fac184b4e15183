#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "lockstep/dist/collectives/data_backend.h"
#include "lockstep/kernels/detail/gpu_runtime.h"
#include "lockstep/kernels/error.h"

namespace lockstep::dist::detail {

// Keeps what is slow to make, such as events and pinned memory, for the next collective.
template <class Item>
class Spares {
 public:
  // Empty if there is none.
  Item take() {
    const std::lock_guard lock(mutex_);
    if (items_.empty()) return {};
    Item item = std::move(items_.back());
    items_.pop_back();
    return item;
  }
  void give(Item item) {
    const std::lock_guard lock(mutex_);
    items_.push_back(std::move(item));
  }

 private:
  std::mutex mutex_;
  std::vector<Item> items_;
};

using SpareEvents = Spares<std::unique_ptr<kernels::GpuEvent>>;

// A collective whose GPU work runs on the communication stream, between two events:
//
//   compute        -- backward -- produced -- more backward ------- join -- optimizer
//   communication                      \-- copies, or NCCL -- done --/
class StreamOperation : public Operation {
 public:
  explicit StreamOperation(std::shared_ptr<SpareEvents> spares)
      : spares_(std::move(spares)), event_(spares_->take()) {
    if (!event_) event_ = kernels::gpu_runtime().make_event();
  }
  ~StreamOperation() override { spares_->give(std::move(event_)); }
  void join() override { take_result(); }

 protected:
  virtual void take_result() {
    if (needs_join_) event_->hold(kernels::Stream::compute);
    needs_join_ = false;
  }
  // Notes that all inputs have been queued on the compute stream.
  void mark_produced() { event_->record(kernels::Stream::compute); }
  void wait_for_inputs() { event_->hold(kernels::Stream::communication); }
  void mark_done() {
    event_->record(kernels::Stream::communication);
    needs_join_ = true;
  }
  bool is_done() { return event_->reached(); }
  // For a final class's destructor: the compute stream may reuse its tensors' memory at once.
  void join_at_last() noexcept {
    try {
      take_result();
    } catch (const Error&) {
      // The GPU has failed, and its next use says how.
    }
  }

 private:
  std::shared_ptr<SpareEvents> spares_;
  std::unique_ptr<kernels::GpuEvent> event_;  // A wait keeps the point, so one event serves both.
  bool needs_join_ = false;
};

}  // namespace lockstep::dist::detail
