#pragma once

#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "lockstep/dist/types.h"
#include "lockstep/kernels/detail/activity.h"

namespace lockstep::dist::detail {

// One rank's totals. Times are in nanoseconds.
struct Times {
  int64_t elapsed = 0, loading = 0, computing = 0;
  int64_t exposed = 0;    // The program's thread was inside the group's calls.
  int64_t under_way = 0;  // Some collective was running, on whichever thread.
  int64_t bytes_sent = 0, additions = 0;

  auto fields() {
    return std::tie(elapsed, loading, computing, exposed, under_way, bytes_sent, additions);
  }
};

struct RankTimes {
  // One step's communication, to be compared with the same step's on the other ranks.
  struct Sample {
    int64_t exposed = 0, under_way = 0;
    auto fields() { return std::tie(exposed, under_way); }
  };

  int64_t steps = 0;
  Times total;
  std::vector<Sample> samples;  // Of every `stride`th step, from the first.
  int64_t stride = 1;
  auto fields() { return std::tie(steps, total, samples, stride); }
};

// Cuts a rank's events into steps, and adds up each step's time by what it was spent on.
class StepTimer {
 public:
  struct StepSpan {
    int64_t number, begin_ns, end_ns;
  };

  // Returns the step that this event ended, if any.
  std::optional<StepSpan> enter(const activity::Event& event);
  // The step under way, from 1. Before the first, 0.
  int64_t step() const { return number_; }
  // Of the finished steps; if there is none, of all the time until `end_ns`.
  RankTimes times(int64_t end_ns) const;

 private:
  std::optional<StepSpan> follow_training(const activity::Event& event);
  void book(const activity::Event& event, activity::Phase outer);
  int64_t* column_of(activity::Phase phase);
  StepSpan end_step(int64_t end_ns);

  RankTimes times_;
  Times current_;
  int64_t number_ = 0;
  int64_t begin_ns_ = activity::now_ns();
  int64_t under_way_until_ns_ = 0;
  bool step_has_begun_ = false;
};

// Compares the ranks' times. A rank that is missing gets zeros, and then there are no
// findings.
Profile diagnose(const std::map<int, RankTimes>& by_rank, const GroupInfo& info);

// To about three digits, without the unit.
std::string milliseconds(double seconds);

}  // namespace lockstep::dist::detail
