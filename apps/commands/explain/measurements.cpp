#include "apps/commands/explain/measurements.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <tuple>

#include "apps/cli/refuse.h"
#include "apps/commands/explain/rank_step.h"

namespace lockstep::apps::explain {
namespace {

constexpr size_t kMostCallsInAStep = 4096;
constexpr double kShortestTime = 1e-3;  // The trace's resolution.

// One step on all traced ranks, the busiest first: it is the one that the others wait for.
using JobStep = std::vector<RankStep>;

double median_over(const std::vector<JobStep>& steps,
                   const std::function<double(const JobStep&)>& figure) {
  std::vector<double> values(steps.size());
  std::transform(steps.begin(), steps.end(), values.begin(), figure);
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

// How far through its work on rows a step usually is at some moment.
double median_progress(const std::vector<JobStep>& steps,
                       const std::function<double(const RankStep&)>& work_before) {
  return median_over(steps, [&](const JobStep& step) {
    return std::min(1.0, work_before(step[0]) / std::max(step[0].work(), kShortestTime));
  });
}

// So that the page can show a value, and the command line repeat it.
double to_three_digits(double value) { return std::stod(fmt::format("{:.3g}", value)); }

std::string outline_of(const RankStep& step) {
  std::string outline;
  for (const RankStep::Call& call : step.calls) {
    outline += call.is_bucket ? fmt::format("{} ", call.bytes) : call.op + " ";
  }
  return outline;
}

// The steps with the commonest sequence of calls. That leaves out those that the trace holds only
// in part, or in which the program did something extra.
std::vector<JobStep> usual_steps(const Trace& trace) {
  std::map<std::pair<int64_t, int>, std::vector<const Slice*>> slices;
  for (const Slice& slice : trace.slices) slices[{slice.step, slice.rank}].push_back(&slice);
  std::map<int64_t, JobStep> steps;
  for (const Slice& slice : trace.slices) {
    if (slice.category != "step") continue;
    steps[slice.step].push_back(
        read_rank_step(slice, std::exchange(slices[{slice.step, slice.rank}], {})));
  }
  if (steps.size() > 1) steps.erase(steps.begin());  // It also fills caches and opens links.

  const auto traced = std::count_if(trace.ranks.begin(), trace.ranks.end(),
                                    [](const TracedRank& rank) { return rank.traced; });
  std::map<std::string, std::vector<JobStep>> by_outline;
  for (auto& [number, step] : steps) {
    const std::string outline = outline_of(step.front());
    const auto is_alike = [&](const RankStep& own) { return outline_of(own) == outline; };
    if (outline.empty() || std::count_if(step.begin(), step.end(), is_alike) != traced ||
        std::ssize(step) != traced) {
      continue;
    }
    std::sort(step.begin(), step.end(),
              [](const RankStep& a, const RankStep& b) { return a.busy() > b.busy(); });
    by_outline[outline].push_back(std::move(step));
  }
  std::vector<JobStep> usual;
  for (auto& [outline, alike] : by_outline) {
    if (alike.size() > usual.size()) usual = std::move(alike);
  }
  return usual;
}

std::vector<StepCall> usual_calls(const std::vector<JobStep>& steps, int ranks, double work) {
  std::vector<StepCall> calls(steps[0][0].calls.begin(), steps[0][0].calls.end());
  for (size_t i = 0; i < calls.size(); ++i) {
    const auto median = [&](auto member) {
      return median_over(steps, [&](const JobStep& step) { return step[0].calls[i].*member; });
    };
    calls[i].ready =
        work * median_progress(steps, [&](const RankStep& own) { return own.calls[i].ready; });
    calls[i].blocks = median(&StepCall::blocks) > 0;
    calls[i].bytes = median(&StepCall::bytes);
    // Its slice counts what went to the other ranks, and not the part that stayed.
    if (calls[i].op == "exchange") calls[i].bytes *= ranks / (ranks - 1.0);
  }
  return calls;
}

// The trace names what each all-reduce used. If auto would have chosen the same, it was auto.
std::string traced_algorithm(const RankStep& step, int ranks, bool is_pair_of_machines) {
  for (const RankStep::Call& call : step.calls) {
    const std::string& method = call.slice->method;
    if (is_pair_of_machines && method == "direct" && call.bytes <= 8 << 20) continue;
    if (call.op == "all_reduce" && method != cost_of(call.op, call.bytes, ranks, "auto").method &&
        std::count(kPredictedAlgorithms.begin(), kPredictedAlgorithms.end(), method) > 0) {
      return method;
    }
  }
  return "auto";
}

// Between machines, half of the quickest round trip that compared their clocks. On one machine,
// where all ranks read one clock, the flight of the quickest message.
double traced_latency(const Trace& trace) {
  int64_t half_trip_ns = 0;
  for (const TracedRank& rank : trace.ranks) {
    half_trip_ns = std::max(half_trip_ns, rank.clock_error_ns);
  }
  if (half_trip_ns > 0) return static_cast<double>(half_trip_ns) / 1e3;

  struct Flight {
    double left = INFINITY, arrived = INFINITY;
  };
  std::map<std::tuple<int64_t, int, int>, Flight> first_messages;  // By call, sender and receiver.
  for (const Slice& slice : trace.slices) {
    if (slice.category == "send") {
      double& left = first_messages[{slice.sequence, slice.rank, slice.peer}].left;
      left = std::min(left, slice.begin);
    } else if (slice.category == "receive") {
      double& arrived = first_messages[{slice.sequence, slice.peer, slice.rank}].arrived;
      arrived = std::min(arrived, slice.begin + slice.duration);
    }
  }
  double quickest = INFINITY;
  for (const auto& [ends, flight] : first_messages) {
    if (flight.arrived > flight.left) quickest = std::min(quickest, flight.arrived - flight.left);
  }
  return std::isfinite(quickest) ? quickest : 0;
}

// Bytes per microsecond. A call is timed from when the last rank began it. One that went on
// between backward ops took longer than the link needed, so only the quickest large ones count.
double traced_rate(const std::vector<JobStep>& steps, const Measurements& measured) {
  struct Timed {
    double sent, time;
  };
  std::vector<Timed> calls;
  double most_sent = 0, best = 0;
  for (size_t i = 0; i < measured.calls.size(); ++i) {
    const double duration = median_over(steps, [&](const JobStep& step) {
      double begin = 0, end = 0;
      for (const RankStep& own : step) {
        begin = std::max(begin, own.calls[i].slice->begin);
        end = std::max(end, own.calls[i].slice->begin + own.calls[i].slice->duration);
      }
      return std::max(end - begin, kShortestTime);
    });
    const CallCost cost = cost_of(measured.calls[i].op, measured.calls[i].bytes,
                                  measured.traced.ranks, measured.traced.algorithm);
    calls.push_back({std::max(cost.sent, 1.0),
                     std::max(duration - cost.hops * measured.traced.latency_us, duration / 10)});
    most_sent = std::max(most_sent, cost.sent);
  }
  std::erase_if(calls, [&](Timed call) {
    return call.sent < std::min<double>(most_sent / 8, kBytesThatShowBandwidth);
  });
  for (const Timed call : calls) best = std::max(best, call.sent / call.time);
  Timed quick{0, 0};
  for (const Timed call : calls) {
    if (call.sent / call.time < best / 2) continue;
    quick = {quick.sent + call.sent, quick.time + call.time};
  }
  return quick.sent / quick.time;
}

void measure_copying(const std::vector<JobStep>& steps, double rate, Measurements& measured) {
  // The trace keeps the transfers of fewer steps.
  std::vector<JobStep> kept;
  std::copy_if(steps.begin(), steps.end(), std::back_inserter(kept),
               [](const JobStep& step) { return step[0].bytes_copied > 0; });
  if (kept.empty()) return;
  const auto per_byte = [](const JobStep& step) { return step[0].copying / step[0].bytes_copied; };
  // Polls that find little to move cost time too, but a byte cannot take longer than on the link.
  measured.copy_per_byte = std::min(median_over(kept, per_byte), 1 / rate);
  measured.poll_gap = median_over(kept, [](const JobStep& step) { return step[0].poll_gap; });
}

const Trace& measurable_trace(const Run& run) {
  if (!run.trace) refuse("a prediction needs a trace. Run again with --trace {}", run.name);
  const Trace& trace = *run.trace;
  if (trace.ranks.size() < 2) {
    refuse(
        "a prediction needs buckets and a link to measure, and one rank has neither. Run again "
        "with --nproc 2");
  }
  if (std::ssize(trace.ranks) > kMostPredictedRanks) {
    refuse("a prediction covers up to {} ranks, and the trace has {}. Trace a smaller job",
           kMostPredictedRanks, trace.ranks.size());
  }
  if (trace.ranks[0].device != "cpu") {
    refuse(
        "a prediction needs the time that computing took, and a GPU run's trace has only the "
        "time to queue it. Only runs with --device cpu can be predicted from");
  }
  return trace;
}

}  // namespace

Measurements measure(const Run& run) {
  const Trace& trace = measurable_trace(run);
  const std::vector<JobStep> steps = usual_steps(trace);
  if (steps.empty()) {
    refuse(
        "a prediction needs a training step that all ranks finished with the same collectives, "
        "and the trace has none. Trace a few steps of an optimizer");
  }
  if (steps[0][0].calls.size() > kMostCallsInAStep) {
    refuse(
        "a prediction covers up to {} collectives in a step, and the trace has {}. Trace with a "
        "larger --bucket-mb",
        kMostCallsInAStep, steps[0][0].calls.size());
  }
  const auto median = [&](double RankStep::* member) {
    return median_over(steps, [&](const JobStep& step) { return step[0].*member; });
  };
  const auto ranks = static_cast<int>(trace.ranks.size());
  Measurements measured{
      .traced = {.ranks = ranks,
                 .latency_us = to_three_digits(std::min(traced_latency(trace), kMostLatencyUs)),
                 .algorithm = traced_algorithm(
                     steps[0][0], ranks, ranks == 2 && trace.ranks[0].host != trace.ranks[1].host)},
      .steps = std::ssize(steps),
      .rows = run.batch.rows,
      .granule = run.batch.granule,
      .step = median(&RankStep::duration),
      .loading = median(&RankStep::loading),
      .forward = median(&RankStep::forward),
      .backward = median(&RankStep::backward),
      .update = median(&RankStep::update),
      .other = std::max(median(&RankStep::other), kShortestTime)};
  measured.last_pass = measured.work() * median_progress(steps, &RankStep::last_pass);
  measured.calls = usual_calls(steps, ranks, measured.work());
  const double rate = traced_rate(steps, measured);
  measured.traced.gbit =
      to_three_digits(std::clamp(rate / kBytesPerMicrosecondAtOneGbit, kLeastGbit, kMostGbit));
  measure_copying(steps, rate, measured);
  return measured;
}

}  // namespace lockstep::apps::explain
