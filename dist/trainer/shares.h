#pragma once

#include <tuple>

#include "lockstep/dist/trainer.h"

namespace lockstep::dist::detail {

// "equal", "auto" or such as "3,1".
std::string describe_shares(const TrainerOptions& options);
// Throws InputError unless the options can be followed by so many ranks.
void require_valid_shares(const TrainerOptions& options, int ranks);

// How a Trainer cuts each global batch among its ranks. It keeps the loader's shard up to date.
class Shares {
 public:
  Shares(const TrainerOptions& options, nn::DataLoader& loader, const ProcessGroup& group,
         int64_t granule);
  const nn::Shard& shard() const { return shard_; }

  // Collective, in a group of other ranks. Each keeps its weight, and a newcomer gets their mean.
  void regroup(const ProcessGroup& group, bool is_newcomer = false);

  // With auto_shares, these time a step, from before its rows are loaded. The second is collective,
  // and now and then changes the cut.
  void begin_step();
  void end_step(std::span<const nn::Batch> share);
  // The host's clock says nothing of a GPU's speed, so there some forward passes are timed instead.
  LossFunction timed(LossFunction loss);

 private:
  struct Work {
    int64_t rows = 0, nanoseconds = 0;
    auto fields() { return std::tie(rows, nanoseconds); }
  };

  void look_after(int64_t steps);
  void note(Work work);
  void rebalance();
  // Of each rank, in a full batch.
  std::vector<int64_t> rows_by_rank(nn::Shard shard) const;

  nn::DataLoader& loader_;
  ProcessGroup group_;
  const bool is_auto_;
  nn::Shard shard_;

  int64_t steps_left_ = 0, began_ns_ = 0;
  Work total_, longest_;
  std::vector<double> speeds_;  // By rank, in rows per nanosecond; 0 until measured.
};

}  // namespace lockstep::dist::detail
