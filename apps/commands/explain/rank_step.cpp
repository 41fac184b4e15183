#include "apps/commands/explain/rank_step.h"

#include <algorithm>
#include <array>
#include <deque>

namespace lockstep::apps::explain {
namespace {

// What the program's thread was doing at any moment of a step, and for how long it had done each
// thing by then.
class ProgramClock {
 public:
  enum Doing { loading, forward, backward, optimizer, waiting, copying, outside, other, kinds };
  struct Reading {
    double time;
    Doing doing;
    std::array<double, kinds> spent;

    double work() const { return spent[loading] + spent[forward] + spent[backward]; }
  };

  // The slices come in order of beginning, and the innermost counts.
  ProgramClock(const Slice& step, const std::vector<const Slice*>& slices)
      : marks_{{step.begin, other, {}}} {
    for (const Slice* slice : slices) {
      if (slice->category != "phase" && slice->category != "call") continue;
      leave_until(slice->begin);
      const bool is_outside = marks_.back().doing == outside;
      open_.push_back({slice->begin + slice->duration, is_outside ? outside : doing_in(*slice)});
      mark(slice->begin);
    }
    leave_until(step.begin + step.duration);
  }

  Reading at(double time) const {
    const auto later =
        std::upper_bound(marks_.begin() + 1, marks_.end(), time,
                         [](double t, const Reading& mark) { return t < mark.time; });
    Reading reading = later[-1];
    time = std::max(time, reading.time);
    reading.spent[reading.doing] += time - reading.time;
    reading.time = time;
    return reading;
  }

 private:
  struct Open {
    double end;
    Doing doing;
  };

  static Doing doing_in(const Slice& slice) {
    if (slice.name == "evaluating" || slice.name == "saving") return outside;
    constexpr std::array kNames = {"loading",   "forward", "backward",
                                   "optimizer", "waiting", "moving data"};
    const auto found = std::find(kNames.begin(), kNames.end(), slice.name);
    return found == kNames.end() ? other : static_cast<Doing>(found - kNames.begin());
  }

  void mark(double time) {
    marks_.push_back(at(std::max(time, marks_.back().time)));
    marks_.back().doing = open_.empty() ? other : open_.back().doing;
  }

  void leave_until(double time) {
    while (!open_.empty() && open_.back().end <= time) {
      const double end = open_.back().end;
      open_.pop_back();
      mark(end);
    }
  }

  std::vector<Reading> marks_;
  std::vector<Open> open_;
};

void read_copying(const ProgramClock& clock, const std::vector<const Slice*>& slices,
                  RankStep& read) {
  using enum ProgramClock::Doing;
  double unattended = 0, polled_at = 0, under_way_until = 0, gaps = 0, squared_gaps = 0;
  for (const Slice* slice : slices) {
    const double end = slice->begin + slice->duration;
    const ProgramClock::Reading begin = clock.at(slice->begin);
    if (begin.doing == outside) continue;
    if (slice->category == "send" || slice->category == "receive") {
      const ProgramClock::Doing at_end = clock.at(end).doing;
      const double bytes = at_end == waiting ? 0 : static_cast<double>(slice->bytes) / 2;
      read.bytes_copied += bytes;
      if (at_end != copying) unattended += bytes;
    } else if (slice->category == "collective") {
      under_way_until = std::max(under_way_until, end);
      polled_at = begin.work();
    } else if (slice->name == "moving data" || slice->name == "waiting") {
      const double gap = under_way_until > slice->begin ? begin.work() - polled_at : 0;
      gaps += gap;
      squared_gaps += gap * gap;
      polled_at = begin.work();
    }
  }
  // Only a thread finishes transfers while the program works. Long gaps weigh by their length.
  const bool has_thread = unattended > read.bytes_copied / 4;
  if (!has_thread && gaps > 0) read.poll_gap = squared_gaps / gaps;
}

}  // namespace

RankStep read_rank_step(const Slice& step, std::vector<const Slice*> slices) {
  using enum ProgramClock::Doing;
  std::erase_if(slices, [&](const Slice* slice) { return slice->begin < step.begin; });  // Setup.
  std::stable_sort(slices.begin(), slices.end(), [](const Slice* a, const Slice* b) {
    return std::pair(a->begin, b->duration) < std::pair(b->begin, a->duration);
  });
  const ProgramClock clock(step, slices);

  RankStep read;
  std::deque<const Slice*> queued_buckets;
  bool has_bucket = false;
  const double step_end = step.begin + step.duration;
  double work_end = step_end;
  for (const Slice* slice : slices) {
    const ProgramClock::Reading begin = clock.at(slice->begin);
    if (begin.doing == outside) continue;
    if (slice->name == "backward") {
      if (!has_bucket) read.last_pass = begin.work();
      // Clipping counts as backward, but follows the last collective, and needs no rows.
      if (!read.calls.empty()) work_end = std::min(work_end, slice->begin);
    }
    if (slice->category == "bucket") {
      queued_buckets.push_back(slice);
      has_bucket = true;
    }
    if (slice->category != "collective") continue;

    work_end = step_end;
    // A bucket was ready before its all-reduce began, if the link was busy.
    const bool is_bucket = slice->name == "all_reduce" && !queued_buckets.empty() &&
                           slice->bytes > 0 && queued_buckets.front()->bytes == slice->bytes;
    const double ready = is_bucket ? clock.at(queued_buckets.front()->begin).work() : begin.work();
    if (is_bucket) queued_buckets.pop_front();
    // Exact mode begins calls while it waits for others, and then works on beside them.
    const bool blocks = !is_bucket && begin.doing == waiting &&
                        clock.at(slice->begin + slice->duration).work() <= begin.work();
    read.calls.push_back(
        {{slice->name, static_cast<double>(slice->bytes), ready, is_bucket, blocks}, slice});
  }

  const auto all = clock.at(step_end).spent;
  read.duration = step.duration - all[outside];
  read.loading = all[loading];
  read.forward = all[forward];
  read.backward = clock.at(work_end).spent[backward];
  read.update = all[optimizer] + all[backward] - read.backward;
  read.other = all[other];
  read.copying = all[copying];
  read_copying(clock, slices, read);
  return read;
}

}  // namespace lockstep::apps::explain
