#include "lockstep/dist/trainer/shares.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "lockstep/dist/collectives/blocking_call.h"
#include "lockstep/dist/wire/gather.h"
#include "lockstep/kernels/detail/backend.h"
#include "lockstep/kernels/log.h"

namespace lockstep::dist::detail {
namespace {

// A new cut is judged sooner than one that has held.
constexpr int64_t kStepsOnTrial = 10, kStepsBetweenLooks = 50, kTimedGpuSteps = 4;
// A change drops the batches that were loaded ahead, so it must promise more than noise does.
constexpr double kWorthwhileTime = 0.92;
// A rank without rows cannot be timed. Its estimate rises at each look, until it is tried again.
constexpr double kIdleGain = 1.05;

}  // namespace

std::string describe_shares(const TrainerOptions& options) {
  if (options.shares.empty()) return options.auto_shares ? "auto" : "equal";
  return fmt::format("{}{}", fmt::join(options.shares, ","),
                     options.auto_shares ? ", then auto" : "");
}

void require_valid_shares(const TrainerOptions& options, int ranks) {
  if (options.auto_shares && options.cuda_graph)
    fail<InputError>("a CUDA graph's steps cannot be timed for automatic shares. Give numbers");
  if (options.shares.empty()) return;
  const std::string given = fmt::format("{}", fmt::join(options.shares, ","));
  if (std::ssize(options.shares) != ranks) {
    fail<InputError>("the shares {} are for {} rank(s), but the job has {}. Give one for each rank",
                     given, options.shares.size(), ranks);
  }
  const auto [least, most] = std::minmax_element(options.shares.begin(), options.shares.end());
  if (*least < 0 || *most == 0 || *most > nn::Shard::kMostWeight) {
    fail<InputError>("the shares are {}, but must be from 0 to {}, and not all 0", given,
                     nn::Shard::kMostWeight);
  }
}

Shares::Shares(const TrainerOptions& options, nn::DataLoader& loader, const ProcessGroup& group,
               int64_t granule)
    : loader_(loader),
      group_(group),
      is_auto_(options.auto_shares),
      shard_{group.rank(), group.world_size(), options.micro_batch, options.exact, {}, granule},
      speeds_(group.world_size()) {
  if (std::ssize(options.shares) == shard_.count) shard_.weights = options.shares;
  loader_.set_shard(shard_);
  look_after(kStepsOnTrial);
}

void Shares::regroup(const ProcessGroup& group, bool is_newcomer) {
  constexpr int64_t kUnknown = -1;
  std::vector<int64_t> weights = gather_values(
      group, is_newcomer || shard_.weights.empty() ? kUnknown : shard_.weights[shard_.index]);
  int64_t sum = 0, known = 0;
  for (const int64_t weight : weights) {
    sum += std::max<int64_t>(weight, 0);
    known += weight != kUnknown ? 1 : 0;
  }
  if (sum == 0) weights.clear();
  for (int64_t& weight : weights) {
    if (weight == kUnknown) weight = (sum + known - 1) / known;
  }
  group_ = group;
  shard_.index = group.rank();
  shard_.count = group.world_size();
  shard_.weights = std::move(weights);
  loader_.set_shard(shard_);
  speeds_.assign(shard_.count, 0);
  look_after(kStepsOnTrial);
}

void Shares::look_after(int64_t steps) {
  steps_left_ = steps;
  total_ = longest_ = {};
}

void Shares::note(Work work) {
  total_ = {total_.rows + work.rows, total_.nanoseconds + work.nanoseconds};
  if (work.nanoseconds > longest_.nanoseconds) longest_ = work;
}

void Shares::begin_step() {
  if (is_auto_) began_ns_ = BlockingCall::busy_ns();
}

// The time includes the update, which no cut shortens. So the cut tends to where all ranks are busy
// for equally long, and gives a slow rank even less than its speed would suggest.
void Shares::end_step(std::span<const nn::Batch> share) {
  if (!is_auto_ || shard_.count == 1) return;
  if (group_.device() == Device::cpu) {
    int64_t rows = 0;
    for (const nn::Batch& batch : share) rows += batch.rows;
    note({rows, BlockingCall::busy_ns() - began_ns_});
  }
  if (--steps_left_ <= 0) rebalance();
}

LossFunction Shares::timed(LossFunction loss) {
  if (!is_auto_ || group_.device() == Device::cpu) return loss;
  return [this, loss = std::move(loss)](const nn::Batch& batch) {
    if (steps_left_ > kTimedGpuSteps) return loss(batch);
    kernels::Runtime& gpu = kernels::backend(group_.device()).runtime;
    gpu.synchronize();
    const int64_t began_ns = BlockingCall::busy_ns();
    Loss result = loss(batch);
    gpu.synchronize();
    note({batch.rows, BlockingCall::busy_ns() - began_ns});
    return result;
  };
}

std::vector<int64_t> Shares::rows_by_rank(nn::Shard shard) const {
  const int64_t batch = std::min(loader_.options().batch_size, loader_.dataset().size());
  std::vector<int64_t> rows;
  for (shard.index = 0; shard.index < shard.count; ++shard.index)
    rows.push_back(shard.share_of(batch).rows);
  return rows;
}

// Every rank works it out from the same numbers, so all decide alike.
void Shares::rebalance() {
  // The longest step is left out: it may hold a first allocation, a checkpoint or a pause.
  const std::vector<Work> done = gather_values(
      group_, Work{total_.rows - longest_.rows, total_.nanoseconds - longest_.nanoseconds});
  look_after(kStepsBetweenLooks);
  double fastest = 0;
  for (size_t rank = 0; rank < done.size(); ++rank) {
    const auto [rows, nanoseconds] = done[rank];
    speeds_[rank] = rows > 0 && nanoseconds > 0
                        ? static_cast<double>(rows) / static_cast<double>(nanoseconds)
                        : speeds_[rank] * kIdleGain;
    fastest = std::max(fastest, speeds_[rank]);
  }
  if (fastest == 0) return;
  std::replace(speeds_.begin(), speeds_.end(), 0.0, fastest);  // Never timed: worth a try.

  nn::Shard proposed = shard_;
  proposed.weights.clear();
  for (const double speed : speeds_)
    proposed.weights.push_back(std::llround(1000 * speed / fastest));
  const auto step_time = [&](const nn::Shard& shard) {
    const std::vector<int64_t> rows = rows_by_rank(shard);
    double longest = 0;
    for (size_t rank = 0; rank < rows.size(); ++rank)
      longest = std::max(longest, static_cast<double>(rows[rank]) / speeds_[rank]);
    return longest;
  };
  if (step_time(proposed) > kWorthwhileTime * step_time(shard_)) return;
  shard_ = std::move(proposed);
  loader_.set_shard(shard_);
  look_after(kStepsOnTrial);
  if (group_.rank() != 0) return;
  log_notice(fmt::format("by their speeds, the ranks now take {} rows of each batch",
                         fmt::join(rows_by_rank(shard_), " + ")));
}

}  // namespace lockstep::dist::detail
