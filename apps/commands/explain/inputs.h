#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/dist/elastic.h"

// What a run left behind, checked. The readers throw an InputError that names the file.
namespace lockstep::apps::explain {

struct Metrics {
  struct Point {
    int64_t step;
    double value;
  };
  std::vector<Point> loss, test_loss, test_accuracy;  // Finite values, by rising step.
  int64_t steps = 0, dropped_steps = 0;
};

Metrics read_metrics(const std::filesystem::path& path);

// The ranks that left an elastic run or joined it, from its ranks.jsonl.
std::vector<dist::RankChange> read_rank_changes(const std::filesystem::path& path);

struct Slice {
  std::string name, category, method;
  int rank = 0, peer = -1;
  double begin = 0, duration = 0;  // Microseconds.
  int64_t step = 0, sequence = 0, round = 0, offset = 0, bytes = 0, additions = 0;
  int64_t slices = 0;  // Of a step: how many it had before any were dropped.
};

struct TracedRank {
  std::string host, device;
  int64_t pid = 0;
  bool traced = false;  // If not, the rest is empty.
  std::vector<int> contexts;
  int64_t context_bytes = 0, dropped = 0, clock_error_ns = 0;
  double loading = 0, computing = 0, transferring = 0, waiting = 0, other = 0;
  double bytes_sent = 0, additions = 0;
};

struct Trace {
  std::string backend, reduces_on, failure;
  int64_t steps = 0;
  int slowest_rank = 0;
  std::vector<std::string> findings;
  std::vector<TracedRank> ranks;
  std::vector<Slice> slices;

  // Whether a library of someone else's moved the data, unseen.
  bool backend_hides_transfers() const { return backend == "nccl" || backend == "mpi"; }
};

Trace read_trace(const std::filesystem::path& path);

// The trace does not count rows, but the checkpoint of the same run does.
struct BatchSize {
  int64_t rows = 0;     // 0 if there is no such checkpoint.
  int64_t granule = 1;  // Rows that stay on one rank: exact mode's micro-batch.
};
BatchSize read_batch_size(const std::filesystem::path& checkpoint, const Trace& trace);

struct Run {
  std::string name;
  std::optional<Metrics> metrics;
  std::optional<Trace> trace;
  std::vector<dist::RankChange> changes;
  BatchSize batch;
};

}  // namespace lockstep::apps::explain
