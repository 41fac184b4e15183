#include "apps/commands/explain/prediction.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace lockstep::apps::explain {
namespace {

constexpr double kKib = 1024;

int count_prime_factors(int number) {
  int count = 0;
  for (int factor = 2; factor * factor <= number; ++factor) {
    for (; number % factor == 0; number /= factor) ++count;
  }
  return count + (number > 1 ? 1 : 0);
}

// As choose_algorithm does. A test holds this, and the costs below, against the real plans.
const char* automatic_choice(double bytes, int ranks) {
  if (ranks == 2) return bytes <= 128 * kKib ? "direct" : "ring";
  if (ranks <= 8 && bytes * (ranks - 1) <= 32 * kKib) return "direct";
  return bytes / ranks < 64 * kKib ? "halving-doubling" : "ring";
}

CallCost all_reduce_cost(double bytes, int ranks, const std::string& method) {
  const auto pieces = [&](double size) { return std::max(1.0, std::ceil(bytes / size)); };
  const auto twice_round = [&](int among) { return 2 * bytes * (among - 1) / among; };
  if (method == "direct") return {method, ranks == 2 ? 1 : pieces(64 * kKib), bytes * (ranks - 1)};
  if (method == "bcube") return {method, 2.0 * count_prime_factors(ranks), twice_round(ranks)};
  if (method == "ring") {  // Long data goes round in pairs of segments.
    return {method, 2 * (ranks - 1) * pieces(512 * kKib * ranks), twice_round(ranks)};
  }
  const auto core = static_cast<int>(std::bit_floor(static_cast<unsigned>(ranks)));
  const int hand_overs = core < ranks ? 2 : 0;
  return {method, 2.0 * count_prime_factors(core) + hand_overs,
          twice_round(core) + hand_overs * bytes};
}

// The work on rows of the busiest rank, over that in the trace.
double share_of_work(const Measurements& measured, const Scenario& scenario) {
  if (scenario.batch_grows) return 1;
  if (measured.rows == 0) return static_cast<double>(measured.traced.ranks) / scenario.ranks;
  return measured.most_rows(scenario.ranks) / measured.most_rows(measured.traced.ranks);
}

// Between the ends of two traced buckets, gradients are taken to arrive evenly.
std::vector<StepCall> with_buckets_of(const Measurements& measured, double size) {
  const double total = measured.bucket_bytes();
  std::vector<StepCall> calls;
  double cut = 0, filled = 0, filled_at = measured.last_pass;
  for (const StepCall& call : measured.calls) {
    if (!call.is_bucket) {
      calls.push_back(call);
      continue;
    }
    while (cut < total && std::min(cut + size, total) <= filled + call.bytes) {
      const double bytes = std::min(size, total - cut);
      cut += bytes;
      const double ready = filled_at + (call.ready - filled_at) * (cut - filled) / call.bytes;
      calls.push_back({call.op, bytes, ready, /*is_bucket=*/true});
    }
    filled += call.bytes;
    filled_at = call.ready;
  }
  return calls;
}

// A rank's program and its link, which takes the calls in turn.
class StepSimulation {
 public:
  StepSimulation(const Measurements& measured, const Scenario& scenario, double share)
      : scenario_(scenario),
        copy_per_byte_(measured.copy_per_byte),
        poll_gap_(measured.poll_gap * share) {}

  void begin(const StepCall& call) {
    calls.push_back(
        {call, cost_of(call.op, call.bytes, scenario_.ranks, scenario_.algorithm), now});
  }

  // Calls go on behind the work, but no faster than a hop for each poll, and copying delays it.
  void work_until(double work) {
    double to_do = std::max(0.0, work - worked_);
    worked_ += to_do;
    while (next_ < calls.size()) {
      const double needed = std::max(on_link() - copying(), calls[next_].cost.hops * poll_gap_);
      if (left_ * needed > to_do) {
        left_ -= to_do / needed;
        now += to_do / needed * copying();
        break;
      }
      to_do -= left_ * needed;
      finish_call(needed + copying());
    }
    now += to_do;
  }

  void wait() {
    while (next_ < calls.size()) finish_call(std::max(on_link(), copying()));
  }

  double now = 0;
  std::vector<Prediction::Call> calls;

 private:
  double copying() const { return calls[next_].cost.sent * copy_per_byte_; }
  double on_link() const {
    const CallCost& cost = calls[next_].cost;
    return cost.hops * scenario_.latency_us +
           cost.sent / (scenario_.gbit * kBytesPerMicrosecondAtOneGbit);
  }
  void finish_call(double whole_time) {
    now += std::exchange(left_, 1) * whole_time;
    calls[next_++].end = now;
  }

  const Scenario& scenario_;
  const double copy_per_byte_, poll_gap_;
  double worked_ = 0;
  size_t next_ = 0;  // The call that is under way,
  double left_ = 1;  // and the share of it that is still to come.
};

}  // namespace

double Measurements::bucket_bytes() const {
  double total = 0;
  for (const StepCall& call : calls) total += call.is_bucket ? call.bytes : 0;
  return total;
}

double Measurements::most_rows(int ranks) const {
  const int64_t pieces = (rows + granule - 1) / granule;
  return static_cast<double>(std::min(rows, (pieces + ranks - 1) / ranks * granule));
}

CallCost cost_of(const std::string& op, double bytes, int ranks, const std::string& algorithm) {
  if (op == "all_reduce") {
    return all_reduce_cost(bytes, ranks,
                           algorithm == "auto" ? automatic_choice(bytes, ranks) : algorithm);
  }
  const double others_part = bytes * (ranks - 1) / ranks;
  if (op == "exchange") return {"direct", 1, others_part};
  if (op == "all_gather" || op == "reduce_scatter") return {"ring", ranks - 1.0, others_part};
  const auto levels = static_cast<double>(std::bit_width(static_cast<unsigned>(ranks - 1)));
  return {op == "barrier" ? "dissemination" : "tree", levels, levels * bytes};
}

Prediction predict(const Measurements& measured, const Scenario& scenario) {
  const double share = share_of_work(measured, scenario), work = measured.work() * share;
  const double bucket = std::ceil(scenario.bucket_mb * kKib * kKib);
  StepSimulation step(measured, scenario, share);
  for (const StepCall& call : bucket > 0 ? with_buckets_of(measured, bucket) : measured.calls) {
    if (scenario.ranks == 1) break;
    step.work_until(call.ready * share);
    step.begin(call);
    if (call.blocks) step.wait();
  }
  step.work_until(work);
  step.wait();
  const double fixed = measured.update + measured.other;
  return {step.now + fixed, work + fixed, std::move(step.calls)};
}

std::vector<double> speed_ups(const Measurements& measured, Scenario scenario) {
  std::vector<double> gains;
  double alone = 0;
  for (scenario.ranks = 1; scenario.ranks <= kMostPredictedRanks; ++scenario.ranks) {
    const double step = predict(measured, scenario).step;
    if (scenario.ranks == 1) alone = step;
    gains.push_back(alone / step * (scenario.batch_grows ? scenario.ranks : 1));
  }
  return gains;
}

int enough_ranks(const std::vector<double>& speed_ups) {
  const double best = *std::max_element(speed_ups.begin(), speed_ups.end());
  const auto first = std::find_if(speed_ups.begin(), speed_ups.end(),
                                  [&](double gain) { return gain >= 0.9 * best; });
  return static_cast<int>(first - speed_ups.begin()) + 1;
}

}  // namespace lockstep::apps::explain
