#pragma once

#include <functional>
#include <string>
#include <vector>

#include "lockstep/dist/trace/step_timer.h"

namespace lockstep::dist::detail {

struct Record {
  activity::Event event;
  int64_t step = 0;
};

// Keeps the first records and the latest, in a fixed amount of memory.
class RecordWindow {
 public:
  explicit RecordWindow(size_t capacity) : capacity_(capacity) { records_.reserve(capacity); }
  void add(const Record& record);
  const std::vector<Record>& records() const { return records_; }  // In no order.
  int64_t dropped() const { return dropped_; }

 private:
  size_t capacity_;
  std::vector<Record> records_;
  int64_t dropped_ = 0;
};

// One rank's part of a trace.
class Recorder {
 public:
  explicit Recorder(int world_size);
  void enter(const activity::Event& event);

  // Until the last record: closing the group and writing the trace are not the program's time.
  RankTimes times() const { return timer_.times(last_end_ns_); }
  int64_t dropped() const { return outline_.dropped() + transfers_.dropped(); }
  // Chrome trace events, each after a comma and a newline. `shared_ns` converts this rank's times.
  std::string to_json(int rank, const std::function<int64_t(int64_t)>& shared_ns) const;

 private:
  void add_step(const StepTimer::StepSpan& step);

  StepTimer timer_;
  // Apart, so that a flood of transfers does not push out the phases.
  RecordWindow outline_, transfers_;
  int64_t counted_step_ = 0, records_in_step_ = 0, last_end_ns_ = 0;
};

}  // namespace lockstep::dist::detail
