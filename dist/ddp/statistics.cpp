#include "lockstep/dist/ddp/statistics.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "lockstep/kernels/log.h"
#include "lockstep/nn/detail/batch_norm.h"

namespace lockstep::dist::detail {
namespace {

auto statistics_in(nn::Module& model) {
  std::vector<std::shared_ptr<nn::detail::RunningStatistics>> found;
  for (const nn::Module* module : model.modules()) {
    if (const auto* layer = dynamic_cast<const nn::BatchNorm*>(module))
      found.push_back(layer->statistics);
  }
  return found;
}

}  // namespace

int64_t rows_kept_together(nn::Module& model, int64_t batch_size) {
  int64_t rows = 1;
  for (const auto& layer : statistics_in(model))
    rows = std::min(std::lcm(rows, layer->group_size), batch_size);
  return rows;
}

void Statistics::hold(nn::Module& model, const ProcessGroup& group) {
  release();
  layers_ = statistics_in(model);
  int64_t size = 0;
  for (const auto& layer : layers_) size += layer->sums_size();
  if (size == 0) return;
  sums_ = zeros({size}, DType::f32, group.device());
  int64_t begin = 0;
  for (const auto& layer : layers_) {
    layer->sums = raw::slice(sums_, 0, begin, begin + layer->sums_size());
    layer->has_added = false;
    layer->has_other_ranks = group.world_size() > 1;
    begin += layer->sums_size();
  }
}

// A layer may have passed to a later holder already.
void Statistics::release() {
  for (const auto& layer : layers_) {
    if (!layer->sums.defined() || layer->sums.state().storage != sums_.state().storage) continue;
    layer->sums = {};
    layer->has_other_ranks = false;
  }
}

void Statistics::clear() {
  raw::fill(sums_, 0);
  for (const auto& layer : layers_) layer->has_added = false;
}

void Statistics::move_to(const Tensor& fields) {
  if (layers_.empty()) return;
  raw::copy(fields, sums_);
  clear();
}

void Statistics::drop_strays() {
  const auto has_added = [](const auto& layer) { return layer->has_added; };
  if (std::none_of(layers_.begin(), layers_.end(), has_added)) return;
  clear();
  if (std::exchange(has_noticed_, true)) return;
  log_notice(
      "a BatchNorm layer of a Trainer's model ran in training mode, but not in a step that was "
      "completed, so those rows are left out of its running statistics. To use the model between "
      "steps, call eval() first");
}

void Statistics::apply(const Tensor& fields, const Tensor& scale) const {
  if (layers_.empty()) return;
  const Tensor witness = nn::detail::witness_of(fields);
  if (scale.defined()) raw::binary_in_place<kernels::op::Add>(witness, scale);
  const float* totals = fields.data<float>();
  for (const auto& layer : layers_) {
    layer->move_towards(totals, witness);
    totals += layer->sums_size();
  }
}

}  // namespace lockstep::dist::detail
