#pragma once

// A check is a list of cases. Each is a job of real processes, whose results are then judged.

#include "checks/exercises.h"
#include "checks/mistake.h"
#include "checks/replay.h"

namespace course {

struct Case {
  int ranks = 1;
  int64_t size = 0, option = 0;  // Each check gives them its own meaning.
  std::filesystem::path folder;  // It lasts for all cases of a check.
};

struct Outcome {
  std::vector<NamedTensors> results;  // By rank.
  Journals journals;
  Replay replay;
  std::string failure;  // Why the job did not finish, if it did not.
  bool crashed = false;
  std::string blank;  // The place of a blank that it reached.

  // Through send and exchange, and given to collectives.
  int64_t bytes_sent(int rank) const;
  int64_t bytes_in_collectives(int rank) const;
};

struct Check {
  std::string name, title;
  std::vector<Case> cases;
  std::function<std::string(const Case&)> describe;
  std::function<NamedTensors(Ranks&, const Case&)> on_rank;
  std::function<void(const Case&, const Outcome&)> judge;  // Calls fail(), or returns.
  std::string cause_of_errors;                             // If the student's code throws.
};

Check backward_check(), tape_check(), shares_check(), broadcast_check(), ring_check(),
    halving_doubling_check(), ddp_check(), buckets_check(), exact_sum_check(), resume_check();

// The same numbers for the same seed, in every process.
Tensor noise(const Shape& shape, uint64_t seed);

// Nothing if they agree. Else such as "3 of 10 numbers differ; number 7 is 1, and should be 2".
// A tolerance of 0 asks for equality.
std::string difference(const Tensor& found, const Tensor& wanted, double tolerance = 1e-4);
inline bool agree(const Tensor& a, const Tensor& b, double tolerance = 1e-4) {
  return difference(a, b, tolerance).empty();
}

// For the exercises in which the student writes the collective.
void require_own_messages(const Outcome& outcome);
void require_hops(const Outcome& outcome, int most, const std::string& cause);
void require_bytes(const Outcome& outcome, int rank, int64_t most, const std::string& cause);

// From each rank's result of that name, which holds a begin and an end.
std::vector<Share> shares_in(const Outcome& outcome, const std::string& name);
// The shares, by rank, must be `rows` in order and evenly cut.
void require_shares(const std::vector<Share>& shares, Share rows);

}  // namespace course
