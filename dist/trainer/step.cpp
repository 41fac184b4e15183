#include "lockstep/dist/trainer/step.h"

#include <cmath>

#include "lockstep/autograd/ops.h"
#include "lockstep/kernels/detail/activity.h"
#include "lockstep/nn/detail/draws.h"

namespace lockstep::dist::detail {

TrainingStep::TrainingStep(const Replicated& shared, nn::Optimizer& optimizer,
                           const ProcessGroup& group, LossFunction loss,
                           const TrainerOptions& options, const nn::Shard& shard)
    : optimizer_(optimizer),
      loss_(std::move(loss)),
      forward_([this](const nn::Batch& batch) { return forward(batch); }),
      options_(options),
      device_(group.device()),
      ranks_(group.world_size()),
      sum_(options.exact ? make_exact_sum(shared, group, shard) : make_bucket_sum(shared, group)),
      ahead_(group),
      results_(zeros({kResults}, DType::f32, device_)),
      scale_(raw::view(results_, {}, {}, kScale)) {
  if (device_ != Device::cpu) dropout_key_ = raw::to(nn::RandomScope::key(0, 0), device_);

  const int64_t rows = device_ == Device::cpu ? 1 : RunAhead::kMostSteps;
  const int64_t width = kResults + sum_->total().summary().numel();
  journal_ = zeros({rows * width}, DType::f32, device_);
  host_journal_.resize(static_cast<size_t>(rows * width));
  for (int64_t begin = 0; begin < rows * width; begin += width) {
    journal_rows_.emplace_back(raw::slice(journal_, 0, begin, begin + kResults),
                               raw::slice(journal_, 0, begin + kResults, begin + width));
  }
}

void TrainingStep::prepare(int64_t number, bool vote_to_stop) {
  number_ = number;
  if (waiting_.empty()) ahead_.begin_round();
  if (options_.schedule) optimizer_.set_lr_factor(options_.schedule(number));
  if (dropout_key_.defined()) raw::copy(dropout_key_, nn::RandomScope::key(options_.seed, number));
  sum_->total().set_vote(vote_to_stop ? 1 : 0);
}

void TrainingStep::run(std::span<const nn::Batch> share) {
  sum_->total().drop_stray_statistics();
  sum_->sum(share, forward_);
  if (before_update) before_update(sum_->total().summary());
  work_out_scale();
  sum_->total().apply_statistics(scale_);
  if (optimizer_.is_capturable()) return optimizer_.step(scale_);  // Ours draw no noise.
  const nn::detail::StepScope random(nn::detail::Place::update, options_.seed, number_,
                                     dropout_key_);
  optimizer_.step(scale_);
}

Loss TrainingStep::forward(const nn::Batch& batch) const {
  if (batch.rows == 0 && !options_.couples_rows) return {};
  const activity::PhaseScope phase(activity::Phase::forward);
  const Autocast precision(options_.precision, options_.activations);
  const nn::RandomScope random =
      dropout_key_.defined() ? nn::RandomScope(dropout_key_, batch.first_row, batch.rows)
                             : nn::RandomScope(options_.seed, number_, batch.first_row, batch.rows);
  return loss_(batch);
}

// Every rank works it out from the same bits, so all decide alike.
void TrainingStep::work_out_scale() const {
  const GradientBuffer& total = sum_->total();
  float* const results = results_.data<float>();
  const bool has_norm = options_.clip > 0 || options_.exact;
  if (has_norm) {
    const activity::PhaseScope phase(activity::Phase::backward);  // A pass over all gradients.
    kernels::run(device_, &kernels::Table::sum_squares, total.gradients().numel(),
                 total.gradients().data<float>(), {results + kSquaredNorm});
  }
  kernels::run(device_, &kernels::Table::step_scale,
               {total[GradientBuffer::kWeight].data(), has_norm ? results + kSquaredNorm : nullptr,
                total[has_norm ? GradientBuffer::kLoss : GradientBuffer::kChecks].data(),
                has_norm ? 1 : ranks_, static_cast<float>(options_.clip), results + kScale});
}

bool TrainingStep::note() {
  const auto& [results, summary] = journal_rows_[waiting_.size()];
  raw::copy(results, results_);
  raw::copy(summary, sum_->total().summary());
  waiting_.push_back({.step = number_ + 1, .lr = optimizer_.lr()});
  return std::ssize(waiting_) == ahead_.steps();
}

void TrainingStep::collect(const std::function<void(const Outcome&)>& receive) {
  if (waiting_.empty()) return;
  kernels::backend(device_).runtime.download(host_journal_.data(), journal_.raw_data(),
                                             journal_.nbytes());
  if (std::ssize(waiting_) == ahead_.steps()) ahead_.end_round();
  // Emptied first, since `receive` may throw, or evaluate, or save.
  collected_.swap(waiting_);
  waiting_.clear();
  const size_t width = host_journal_.size() / journal_rows_.size();
  for (size_t i = 0; i < collected_.size(); ++i)
    receive(read(&host_journal_[i * width], collected_[i]));
}

Outcome TrainingStep::read(const float* row, StepReport report) const {
  const float* summary = row + kResults;
  report.weight = summary[GradientBuffer::kWeight];
  report.loss = report.weight > 0 ? summary[GradientBuffer::kLoss] / report.weight : NAN;
  report.updated = std::isfinite(row[kScale]);
  if (options_.clip > 0 && report.weight > 0) {
    report.grad_norm = std::sqrt(row[kSquaredNorm]) / report.weight;
  }
  Outcome outcome{
      report, report.updated || report.weight == 0, {}, summary[GradientBuffer::kVotes] > 0};
  for (int rank = 0; !outcome.is_finite && rank < ranks_; ++rank) {
    if (ranks_ == 1 || !std::isfinite(summary[GradientBuffer::kChecks + rank])) {
      outcome.non_finite_ranks.push_back(rank);
    }
  }
  return outcome;
}

}  // namespace lockstep::dist::detail
