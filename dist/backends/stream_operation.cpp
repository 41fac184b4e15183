#include "lockstep/dist/backends/stream_operation.h"

#include "lockstep/kernels/error.h"

namespace lockstep::dist::detail {

StreamOperation::StreamOperation(std::shared_ptr<SpareEvents> spares)
    : spares_(std::move(spares)), event_(spares_->take()) {
  if (!event_) event_ = kernels::gpu_runtime().make_event();
}

StreamOperation::~StreamOperation() {
  join_at_last();
  spares_->give(std::move(event_));
}

void StreamOperation::join() {
  if (!needs_join_) return;
  event_->hold(kernels::Stream::compute);
  needs_join_ = false;
}

void StreamOperation::mark_done() {
  event_->record(kernels::Stream::communication);
  needs_join_ = true;
}

void StreamOperation::join_at_last() noexcept {
  try {
    StreamOperation::join();
  } catch (const Error&) {
    // The GPU has failed, and its next use says how.
  }
}

}  // namespace lockstep::dist::detail
