#pragma once

#include <atomic>
#include <cstdint>

// What this process is doing. Heartbeats read the step and the phase; a tracer, if there is one,
// is told of every span. With no tracer a span costs one load and a branch.
namespace lockstep::activity {

enum class Phase : uint8_t {
  user_code,
  loading,
  forward,
  backward,
  waiting,
  optimizer,
  evaluating,
  saving
};
const char* to_string(Phase phase);

struct Event {
  enum class Kind : uint8_t {
    phase,       // `name` is the phase's, and `index` its number.
    step,        // Made by the tracer itself.
    call,        // The program's thread is inside the group, moving data or waiting for it.
    bucket,      // From a bucket being ready to its being reduced; `index` is the bucket.
    collective,  // While it runs; `name` is the op, `detail` the algorithm or engine.
    send,        // One transfer within a collective.
    receive,
    combine,  // Additions that are part of no receive.
  };
  Kind kind;
  const char* name;  // Strings are literals.
  const char* detail = "";
  int64_t sequence = -1;  // Of the collective.
  int64_t index = -1;     // For a transfer: the algorithm's round.
  int peer = -1;
  int64_t offset = 0, bytes = 0;  // The part of the tensor, in bytes.
  int64_t additions = 0;          // Elements that were added in.
  int64_t begin_ns = 0, end_ns = 0;
};

// Called from any thread.
class Tracer {
 public:
  virtual ~Tracer() = default;
  virtual void record(const Event& event) = 0;
};

inline std::atomic<Tracer*> tracer{nullptr};
inline std::atomic<int64_t> step{0};  // Optimizer steps taken.
inline std::atomic<Phase> phase{Phase::user_code};

// The steady clock.
int64_t now_ns();

// Records its own lifetime.
class Span {
 public:
  explicit Span(const Event& event) : tracer_(tracer.load(std::memory_order_acquire)) {
    if (tracer_ == nullptr) return;
    event_ = event;
    event_.begin_ns = now_ns();
  }
  ~Span() {
    if (tracer_ == nullptr) return;
    event_.end_ns = now_ns();
    tracer_->record(event_);
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;

 private:
  Tracer* tracer_;
  union {
    Event event_;  // Left unset unless traced.
  };
};

class PhaseScope {
 public:
  explicit PhaseScope(Phase entered)
      : outer_(phase.load(std::memory_order_relaxed)),
        span_({.kind = Event::Kind::phase,
               .name = to_string(entered),
               .index = static_cast<int64_t>(entered)}) {
    phase.store(entered, std::memory_order_relaxed);
  }
  ~PhaseScope() { phase.store(outer_, std::memory_order_relaxed); }

 private:
  Phase outer_;
  Span span_;
};

}  // namespace lockstep::activity
