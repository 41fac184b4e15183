#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// The cost model. page/prediction.js does the same sums for the page, and a test compares the two.
// Times are in microseconds.
namespace lockstep::apps::explain {

constexpr int kMostPredictedRanks = 1024, kMostPredictedBuckets = 1024;
constexpr double kLeastGbit = 1e-6, kMostGbit = 1e6, kMostLatencyUs = 1e7;
constexpr std::array<std::string_view, 5> kPredictedAlgorithms = {
    "auto", "ring", "halving-doubling", "direct", "bcube"};
constexpr double kBytesPerMicrosecondAtOneGbit = 125;

struct Scenario {
  int ranks = 1;
  double gbit = 0, latency_us = 0;
  double bucket_mb = 0;  // 0 keeps the traced buckets.
  std::string algorithm;
  bool batch_grows = false;  // Each rank keeps its rows, instead of all sharing the same batch.
};

// A collective that a step calls.
struct StepCall {
  std::string op;
  double bytes = 0;  // Of the whole tensor.
  double ready = 0;  // How much of the work on rows comes before it.
  bool is_bucket = false;
  bool blocks = false;  // The program stands still until it ends.
};

// A typical step, as traced.
struct Measurements {
  Scenario traced;
  int64_t steps = 0;
  int64_t rows = 0, granule = 1;  // Of the global batch, or 0 if unknown; those that stay together.
  double step = 0;
  double loading = 0, forward = 0, backward = 0;  // The work on rows, which more ranks share.
  double update = 0, other = 0;                   // What every rank does in full.
  double last_pass = 0;      // Where in that work the pass that fills the buckets begins.
  double copy_per_byte = 0;  // What the program's thread spends on each byte that it sends early.
  double poll_gap = 0;       // With no progress thread: the work between two chances to move data.
  std::vector<StepCall> calls;

  double work() const { return loading + forward + backward; }
  double bucket_bytes() const;
  double most_rows(int ranks) const;  // That any of so many ranks gets.
};

// What the busiest rank does for one call.
struct CallCost {
  std::string method;
  double hops = 0, sent = 0;  // Messages that it waits for in turn; bytes.
};
CallCost cost_of(const std::string& op, double bytes, int ranks, const std::string& algorithm);

struct Prediction {
  struct Call {
    StepCall call;
    CallCost cost;
    double ready = 0, end = 0;
  };
  double step = 0, computing = 0;
  std::vector<Call> calls;
};
Prediction predict(const Measurements& measured, const Scenario& scenario);

// Rows per second over those of one rank, at index ranks - 1.
std::vector<double> speed_ups(const Measurements& measured, Scenario scenario);
// The fewest ranks that reach nine tenths of the best speed-up.
int enough_ranks(const std::vector<double>& speed_ups);

}  // namespace lockstep::apps::explain
