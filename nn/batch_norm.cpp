#include "lockstep/nn/batch_norm.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "lockstep/autograd/detail/op.h"
#include "lockstep/kernels/log.h"
#include "lockstep/nn/detail/batch_norm.h"
#include "lockstep/nn/detail/draws.h"
#include "lockstep/nn/recompute.h"

namespace lockstep::nn {
namespace {

constexpr int64_t kLargestNormGroup = int64_t{1} << 24;

Shape checked_channels(int64_t channels, const BatchNormOptions& options) {
  LOCKSTEP_REQUIRE(channels > 0, "BatchNorm: channels must be 1 or more, but is {}", channels);
  LOCKSTEP_REQUIRE(options.eps > 0 && std::isfinite(options.eps),
                   "BatchNorm: eps must be above 0, but is {}", options.eps);
  const double momentum = options.momentum.value_or(0);
  LOCKSTEP_REQUIRE(momentum >= 0 && momentum <= 1,
                   "BatchNorm: momentum must be in [0, 1], but is {}", momentum);
  LOCKSTEP_REQUIRE(options.group_size > 0 && options.group_size <= kLargestNormGroup,
                   "BatchNorm: group_size must be from 1 to {}, but is {}", kLargestNormGroup,
                   options.group_size);
  return {channels};
}

// How much of the first dimension makes a group. That dimension may run over parts of each row, as
// in [rows * time, channels].
int64_t group_length(const BatchNorm& layer, const Tensor& x) {
  static std::atomic<bool> told_of_scope, told_of_rows, told_of_cut;
  const int64_t size = layer.statistics->group_size, length = x.size(0);
  const detail::Draws* scope = detail::current_scope();
  if (scope == nullptr || scope->place != detail::Place::pass) {
    if (layer.statistics->has_other_ranks && !told_of_scope.exchange(true)) {
      log_notice(fmt::format(
          "BatchNorm \"{}\" ran outside an nn::RandomScope, so its groups of {} rows count from "
          "this rank's first, and the result may depend on the rank count. Give the loader's shard "
          "that granule, and open a scope around the forward pass",
          layer.path(), size));
    }
    return size;
  }
  if (length == 0) return size;
  if (scope->rows <= 0 || length % scope->rows != 0) {
    if (!told_of_rows.exchange(true)) {
      log_notice(fmt::format(
          "BatchNorm \"{}\" got the shape {} in a pass of {} rows. Its first dimension is not the "
          "batch's rows, so its groups depend on the rank count. Put the batch first, or use "
          "LayerNorm or GroupNorm",
          layer.path(), to_string(x.shape()), scope->rows));
    }
    return size;
  }
  if (scope->first_row % size != 0 && !told_of_cut.exchange(true)) {
    log_notice(fmt::format(
        "BatchNorm \"{}\" has groups of {} rows, but this pass starts at row {} of the batch, so "
        "the result depends on the rank count. Give the loader's shard that granule. A Trainer "
        "does so for the layers that its model has at the start",
        layer.path(), size, scope->first_row));
  }
  return std::min(size, scope->rows) * (length / scope->rows);
}

}  // namespace

Tensor detail::batch_norm(const Tensor& input, const Tensor& weight, const Tensor& bias,
                          const Tensor& residual, const Normalization& how) {
  using lockstep::detail::dense, lockstep::detail::dense_vector, lockstep::detail::floats,
      lockstep::detail::output, autograd::Saved;
  constexpr const char* kOp = "BatchNorm";
  const bool has_relu = how.activation == Activation::relu, is_fixed = how.mean.defined();
  LOCKSTEP_REQUIRE(has_relu || how.activation == Activation::none,
                   "BatchNorm: only ReLU can be fused in. Apply another activation afterwards");
  LOCKSTEP_REQUIRE(!residual.defined() || residual.shape() == input.shape(),
                   "BatchNorm: the residual must have the input's shape, {}, but has {}",
                   to_string(input.shape()), to_string(residual.shape()));
  const kernels::Extent extent = raw::extent_around(input.shape(), 1, 1);
  const int64_t rows = extent.outer, channels = extent.length;
  const Tensor x = dense(kOp, input), r = dense(kOp, "residual", residual, input);
  const Tensor w = dense_vector(kOp, "weight", weight, channels, input);
  const Tensor b = dense_vector(kOp, "bias", bias, channels, input);

  const int64_t group = std::max<int64_t>(1, is_fixed ? rows : std::min(rows, how.group));
  const int64_t groups = std::max<int64_t>(1, (rows + group - 1) / group);
  // Fixed ones are copied, since they may move before the backward pass.
  const auto moment = [&](const Tensor& fixed) {
    return is_fixed ? raw::clone(fixed) : empty({groups, channels}, DType::f32, x.device());
  };
  const Tensor mean = moment(how.mean), variance = moment(how.variance), y = empty_like(x);
  const kernels::BatchNorm norm{
      rows,      channels,        extent.inner,   group,        static_cast<float>(how.eps),
      floats(w), floats(b),       how.activation, floats(mean), floats(variance),
      is_fixed,  floats(how.sums)};
  if (y.numel() > 0)
    kernels::run(x.device(), &kernels::Table::batch_norm, norm, floats(x), floats(r), floats(y));

  // A bf16 input is kept as it is, at half the size.
  const auto backward = [norm, mean, variance, x = Saved(input.dtype() == DType::bf16 ? input : x),
                         w = Saved(w), kept = Saved(has_relu ? y : Tensor())](
                            const Tensor& dy, autograd::Gradients& dx) {
    const Shape by_group{norm.groups(), norm.channels};
    Tensor dweights = empty(by_group, DType::f32, dy.device()), dbiases = empty_like(dweights);
    if (dy.numel() == 0) {
      for (const Tensor& sums : {dweights, dbiases}) raw::fill(sums, 0);
      for (const int term : {0, 3}) dx.add(term, dy);
    } else {
      kernels::BatchNorm same = norm;
      same.weight = floats(*w);
      const kernels::Output targets[] = {output(dx, 0), output(dx, 3)};
      kernels::run(dy.device(), &kernels::Table::batch_norm_backward, same, floats(dense(kOp, *x)),
                   floats(*kept), floats(dense(kOp, dy)), floats(dweights), floats(dbiases),
                   targets[0], targets[1]);
    }
    dx.add(1, std::move(dweights));
    dx.add(2, std::move(dbiases));
  };
  return autograd::record("batch_norm", y, {input, weight, bias, residual}, backward);
}

BatchNorm::BatchNorm(int axes, int64_t channels, const BatchNormOptions& options)
    : weight(options.affine ? add_parameter("weight", ones(checked_channels(channels, options)))
                            : Tensor()),
      bias(options.affine ? add_parameter("bias", zeros({channels})) : Tensor()),
      running_mean(add_buffer("running_mean", zeros(checked_channels(channels, options)))),
      running_var(add_buffer("running_var", ones({channels}))),
      num_batches_tracked(add_buffer("num_batches_tracked", zeros({}, DType::i64))),
      statistics(std::make_shared<detail::RunningStatistics>(detail::RunningStatistics{
          running_mean, running_var, num_batches_tracked,
          static_cast<float>(options.momentum.value_or(-1)), options.group_size})),
      axes_(axes),
      eps_(options.eps) {}

Tensor BatchNorm::operator()(const Tensor& x, Activation fused, const Tensor& residual) {
  const int64_t channels = running_mean.numel();
  LOCKSTEP_REQUIRE((x.dim() == axes_ + 2 || (axes_ == 1 && x.dim() == 2)) && x.size(1) == channels,
                   "BatchNorm{}d \"{}\": the input must be [rows, {}{}, but has the shape {}",
                   axes_, path(), channels,
                   axes_ == 1 ? "], with or without a length after them" : ", height, width]",
                   to_string(x.shape()));
  raw::require_same_device("BatchNorm", x, running_mean);
  detail::Normalization how{.eps = eps_, .activation = fused};
  if (!is_training() || frozen.value_or(weight.defined() && !weight.requires_grad())) {
    how.mean = running_mean;
    how.variance = running_var;
    return detail::batch_norm(x, weight, bias, residual, how);
  }

  how.group = group_length(*this, x);
  if (is_recomputing()) return detail::batch_norm(x, weight, bias, residual, how);
  const bool is_held = statistics->sums.defined();
  how.sums = is_held ? statistics->sums : zeros({statistics->sums_size()}, DType::f32, x.device());
  Tensor y = detail::batch_norm(x, weight, bias, residual, how);
  statistics->has_added = is_held;
  if (!is_held) statistics->move_towards(how.sums.data<float>(), detail::witness_of(how.sums));
  return y;
}

}  // namespace lockstep::nn
