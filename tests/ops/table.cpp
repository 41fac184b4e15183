#include "tests/ops/table.h"

#include "lockstep/autograd/ops.h"
#include "lockstep/nn/detail/batch_norm.h"
#include "lockstep/nn/functional.h"
#include "lockstep/nn/recurrent.h"

namespace lockstep::test {

// ROW(name, an expression of the inputs x[0], x[1], ...)
#define ROW(name, ...) {#name, [](const Inputs& x) -> Tensor { return __VA_ARGS__; }}
// Rounding to bf16 is a staircase, and the kink of a clamp or a fused ReLU can lie anywhere.
#define ROUGH_ROW(name, ...) {#name, [](const Inputs& x) -> Tensor { return __VA_ARGS__; }, false}
// On a GPU, these take the fast kernels.
#define FAST_ROW(name, ...)                             \
  {#name,                                               \
   [](const Inputs& x) -> Tensor {                      \
     const Autocast autocast(DType::bf16, DType::bf16); \
     return __VA_ARGS__;                                \
   },                                                   \
   false, true}

namespace {

namespace F = nn::functional;
using Mode = nn::InterpolateMode;

template <class Function>
Tensor in_bf16(const Function& function) {
  const Autocast autocast(DType::bf16);
  return function();
}

Tensor halved(const Tensor& x) { return x.to(DType::bf16); }

Tensor stacked(const std::array<Tensor, 2>& pair) { return stack({pair[0], pair[1]}); }

Tensor side_by_side(const Tensor::Sorted& sorted) {
  return stack({sorted.values.to(DType::f32), sorted.indices.to(DType::f32)});
}

Tensor reversed(const std::vector<Tensor>& parts) { return cat({parts.rbegin(), parts.rend()}, 1); }

// From the input, four weights and the state, to the outputs followed by the last state.
Tensor recur(decltype(nn::detail::run_lstm)* run_layer, const Inputs& x) {
  std::vector<Tensor> state(x.begin() + 5, x.end());
  const Tensor outputs = run_layer(x[0], {x[1] / 4, x[2] / 4, x[3], x[4]}, state);
  return cat({outputs, stack(state)});
}

}  // namespace

const std::vector<OpRow>& op_table() {
  static const std::vector<OpRow> table = {
      // clang-format off
      ROW(add, x[0] + x[1]),
      ROW(sub, x[0] - x[1]),
      ROW(mul, x[0] * x[1]),
      ROW(div, x[0] / x[1]),
      ROW(maximum, maximum(x[0], x[1])),
      ROW(minimum, minimum(x[0], x[1])),
      ROUGH_ROW(clamp, clamp(x[0], -0.5, 1)),
      ROW(numbers, -(2 - x[0]) * 3 + 1 / x[0] + x[0] / 4),
      ROW(integers, maximum(x[0] * x[1] - 7, x[1]) + 1),
      ROW(comparisons, stack({eq(x[0], x[1]), ne(x[0], x[1]), lt(x[0], x[1]), le(x[0], x[1]),
                              gt(x[0], x[1]), ge(x[0], x[1])})),
      ROW(where, where(x[0], x[1], x[2])),
      ROW(exp, exp(x[0])),
      ROW(log, log(x[0])),
      ROW(sqrt, sqrt(x[0])),
      ROW(square, pow(x[0], 2)),
      ROW(cube, pow(x[0], 3)),
      ROW(pow, pow(x[0], -1.5)),
      ROW(abs, abs(x[0])),
      ROW(sin, sin(x[0])),
      ROW(cos, cos(x[0])),
      ROW(far_angles, stack({sin(x[0] * 1e6), cos(x[0] * 1e6)})),
      ROW(relu, relu(x[0])),
      ROW(tanh, tanh(x[0])),
      ROW(sigmoid, sigmoid(x[0])),
      ROW(softplus, softplus(x[0])),
      ROW(gelu, gelu(x[0])),
      ROW(gelu_tanh, gelu_tanh(x[0])),
      ROW(saturated, stack({tanh(x[0] * 80), sigmoid(x[0] * 80), softplus(x[0] * 80),
                            gelu(x[0] * 80)})),

      ROW(reshape, x[0].reshape({x[0].size(2), -1})),
      ROW(flatten, x[0].flatten(1).unsqueeze(0).squeeze(1)),
      ROW(transpose, x[0].transpose(0, -1)),
      ROW(permute, x[0].permute({2, 0, -2})),
      ROW(expand, x[0].expand({2, 3, 4})),
      ROW(expand_kept, x[0].expand({2, -1, 4})),
      ROW(slice, x[0].slice(1, -9, 99, 2).slice(2, 1)),
      ROW(chunk, cat(x[0].chunk(3, -1))),
      ROW(select, x[0].select(-1, -1)),
      ROW(clone, x[0].clone()),
      ROW(casts, (x[0] * 9).to(DType::i32).to(DType::f32) + x[0].to(DType::bf16).to(DType::f32)),
      ROW(cat, cat({x[0], x[1], x[0]}, 1)),
      ROW(stack, stack(x, -1)),
      ROW(index_rows, index_rows(x[0], x[1])),

      ROW(sum, sum(x[0])),
      ROW(sum_dim, sum(x[0], 1)),
      ROW(sum_last, sum(x[0], -1, true)),
      ROW(sum_dims, sum(x[0], {0, -1}, true)),
      ROW(mean, mean(x[0])),
      ROW(mean_dim, mean(x[0], 1)),
      ROW(mean_dims, mean(x[0], {2, 1})),
      ROW(max, max(x[0])),
      ROW(max_dim, max(x[0], 1)),
      ROW(min, min(x[0])),
      ROW(min_dim, min(x[0], -1, true)),
      ROW(argmax, argmax(x[0], 1)),
      ROW(softmax, softmax(x[0])),
      ROW(softmax_dim, softmax(x[0], 1)),
      ROW(log_softmax, log_softmax(x[0])),

      ROW(matmul, matmul(x[0], x[1])),
      ROW(matmul_transposed, matmul(x[0].transpose(-1, -2), x[1].transpose(-1, -2))),
      ROUGH_ROW(matmul_bf16, in_bf16([&] { return matmul(x[0], x[1]); })),
      ROW(linear, linear(x[0], x[1], x[2])),
      ROW(linear_no_bias, linear(x[0], x[1])),
      ROUGH_ROW(linear_relu, linear(x[0], x[1], x[2], Activation::relu)),
      ROW(linear_gelu, linear(x[0], x[1], x[2], Activation::gelu_tanh)),
      ROUGH_ROW(linear_bf16, in_bf16([&] { return linear(x[0], x[1], x[2]); })),

      ROW(conv2d, conv2d(x[0], x[1], x[2])),
      ROUGH_ROW(conv2d_relu, conv2d(x[0], x[1], x[2], {}, Activation::relu)),
      ROW(conv2d_padded, conv2d(x[0], x[1], {}, {.padding = 1})),
      ROW(conv2d_options, conv2d(x[0], x[1], x[2], {.stride = {2, 3}, .padding = {1, 2},
                                                    .dilation = {1, 2}, .groups = 2})),
      ROW(max_pool2d, max_pool2d(x[0], 2)),
      ROW(max_pool2d_options, max_pool2d(x[0], {3, 2}, {.stride = Size2d(2, 1), .padding = 1})),
      ROW(avg_pool2d, avg_pool2d(x[0], 2)),
      ROW(avg_pool2d_options, avg_pool2d(x[0], {3, 2}, {.stride = Size2d(2, 1), .padding = 1})),

      ROW(layer_norm, layer_norm(x[0], x[1], x[2])),
      ROW(layer_norm_plain, layer_norm(x[0], {}, {}, 0.1)),
      ROW(add_layer_norm, stacked(add_layer_norm(x[0], x[1], x[2], x[3]))),
      ROW(group_norm, group_norm(x[0], 2, x[1], x[2])),
      ROW(batch_norm, nn::detail::batch_norm(x[0], x[1], x[2], {}, {.group = 4})),
      ROW(batch_norm_plain, nn::detail::batch_norm(x[0], {}, {}, {}, {.group = 999, .eps = 0.1})),
      ROUGH_ROW(batch_norm_fused, nn::detail::batch_norm(x[0], x[1], x[2], x[3],
                                      {.group = 4, .activation = Activation::relu})),
      ROW(batch_norm_fixed, nn::detail::batch_norm(x[0], x[1], x[2], {},
                                {.mean = x[3], .variance = abs(x[3]) + 1})),
      ROW(attention, scaled_dot_product_attention(x[0], x[1], x[2])),
      ROW(attention_causal, scaled_dot_product_attention(x[0], x[1], x[2], {.causal = true})),
      ROW(attention_masked,
          scaled_dot_product_attention(x[0], x[1], x[2], {.mask = x[3], .scale = 0.3})),
      ROW(attention_grouped, scaled_dot_product_attention(x[0], x[1], x[2], {.causal = true})),
      ROW(self_attention, self_attention(x[0], 2, {.causal = true})),

      ROW(cross_entropy, cross_entropy(x[0], x[1])),
      ROW(cross_entropy_sum, cross_entropy(x[0], x[1], {.reduction = Reduction::sum})),
      ROW(cross_entropy_none, cross_entropy(x[0], x[1], {.reduction = Reduction::none})),
      ROW(mse_loss, mse_loss(x[0], x[1])),
      ROW(mse_loss_sum, mse_loss(x[0], x[1], Reduction::sum)),
      ROW(mse_loss_none, mse_loss(x[0], x[1], Reduction::none)),
      ROW(l1_loss, l1_loss(x[0], x[1])),
      ROW(binary_cross_entropy, binary_cross_entropy(x[0], x[1])),
      ROW(binary_cross_entropy_with_logits, binary_cross_entropy_with_logits(x[0], x[1])),

      ROW(var, x[0].var()),
      ROW(var_dim, x[0].var(1)),
      ROW(var_dims, x[0].var({0, -1}, {.correction = 0, .keepdim = true})),
      ROW(std, x[0].std()),
      ROW(std_dim, x[0].std(1, {.correction = 0})),
      ROW(logsumexp, x[0].logsumexp(1)),
      ROW(logsumexp_large, (x[0] * 100).logsumexp(-1, true)),
      ROW(cumsum, x[0].cumsum(1)),
      ROUGH_ROW(sort, side_by_side(x[0].sort(1))),
      ROUGH_ROW(sort_descending, side_by_side(x[0].sort(-1, true))),
      ROW(topk, side_by_side(x[0].topk((x[0].size(1) + 1) / 2, 1))),
      ROW(topk_smallest, side_by_side(x[0].topk(1, -1, false))),
      ROW(gather, x[0].gather(1, x[1])),
      ROW(index_select, x[0].index_select(-2, x[1])),
      ROW(split, reversed(x[0].split(2, 1))),
      ROW(split_sizes, reversed(x[0].split({1, 0, x[0].size(1) - 1}, 1))),
      ROW(flip, x[0].flip({1, -1}).flip(0)),
      ROW(tril, x[0].tril() + x[0].tril(-2)),
      ROW(triu, x[0].triu(1)),

      ROW(silu, F::silu(x[0])),
      ROW(leaky_relu, F::leaky_relu(x[0], 0.2)),
      ROW(elu, F::elu(x[0], 1.5) + F::elu(x[0] * 80) / 80),
      ROW(normalize, F::normalize(x[0])),
      ROW(normalize_p, F::normalize(x[0], {.p = 1, .dim = -1})),
      ROW(rms_norm, F::rms_norm(x[0], x[1])),
      ROW(swiglu, F::swiglu(x[0], x[1]) + F::swiglu(x[1], x[1])),
      ROW(rotary, F::rotary(x[0], x[1], x[2])),
      ROW(conv1d, F::conv1d(x[0], x[1], x[2])),
      ROW(conv1d_options,
          F::conv1d(x[0], x[1], {}, {.stride = 2, .padding = 1, .dilation = 3, .groups = 2})),
      ROW(conv_transpose2d, F::conv_transpose2d(x[0], x[1], x[2])),
      ROW(conv_transpose2d_options,
          F::conv_transpose2d(x[0], x[1], {}, {.stride = {3, 1}, .padding = {1, 2},
          .output_padding = {2, 1}, .dilation = {1, 2}, .groups = 2})),
      ROW(pad, F::pad(x[0], {2, 0, 1, 3}, {.value = 1.5})),
      ROW(pad_cropping, F::pad(x[0], {-1, 2, 1, -1})),
      ROW(pad_reflect, F::pad(x[0], {2, 1, 0, 2}, {nn::PadMode::reflect})),
      ROW(pad_replicate, F::pad(x[0], {2, 1, 0, 4}, {nn::PadMode::replicate})),
      ROW(pad_circular, F::pad(x[0], {3, 1, 2, 3}, {nn::PadMode::circular})),
      ROW(nearest, F::interpolate(x[0], {.size = {7, 3}})),
      ROW(nearest_factor, F::interpolate(x[0], {.scale_factor = {1.7}})),
      ROW(bilinear, F::interpolate(x[0], {.size = {7, 3}, .mode = Mode::bilinear})),
      ROW(bilinear_aligned, F::interpolate(x[0], {{}, {2, 3}, Mode::bilinear, true})),
      ROW(linear_factor, F::interpolate(x[0], {.scale_factor = {1.3}, .mode = Mode::linear})),
      ROW(trilinear, F::interpolate(x[0], {.size = {4}, .mode = Mode::trilinear})),
      ROW(bicubic, F::interpolate(x[0], {.size = {7, 3}, .mode = Mode::bicubic})),
      ROW(area, F::interpolate(x[0], {.size = {2}, .mode = Mode::area})),
      ROW(adaptive_avg_pool1d, F::adaptive_avg_pool1d(x[0], 3)),
      ROW(adaptive_avg_pool2d, F::adaptive_avg_pool2d(x[0], {3, 2})),
      ROW(lstm, recur(nn::detail::run_lstm, x)),
      ROW(gru, recur(nn::detail::run_gru, x)),

      ROW(one_hot, F::one_hot(x[0], 5)),
      ROW(cross_entropy_weighted, cross_entropy(x[0], x[1], {.weight = abs(x[2])})),
      ROW(cross_entropy_smoothed, cross_entropy(x[0], x[1], {.label_smoothing = 0.1})),
      ROW(cross_entropy_both, cross_entropy(x[0], x[1], {-100, Reduction::none, abs(x[2]), 0.3})),
      ROUGH_ROW(smooth_l1_loss, F::smooth_l1_loss(x[0], x[1])),
      ROUGH_ROW(smooth_l1_loss_none, F::smooth_l1_loss(x[0], x[1], Reduction::none, 0.5)),
      ROW(kl_div, F::kl_div(x[0], x[1], {nn::KlReduction::batchmean})),
      ROW(kl_div_zeros, F::kl_div(x[0], x[1].to(DType::f32))),
      ROW(kl_div_logs, F::kl_div(x[0], x[1], {nn::KlReduction::none, true})),

      ROUGH_ROW(clamp_kinks, clamp(x[0], -0.5, 1)),
      ROUGH_ROW(maximum_kinks, maximum(x[0], x[1])),
      ROUGH_ROW(minimum_kinks, minimum(x[0], x[1])),
      ROUGH_ROW(max_kinks, max(x[0], 1)),
      ROUGH_ROW(abs_kinks, abs(x[0])),
      ROUGH_ROW(relu_kinks, relu(x[0])),
      ROUGH_ROW(sqrt_kinks, sqrt(x[0])),
      ROUGH_ROW(log_kinks, log(x[0])),
      ROUGH_ROW(softplus_kinks, softplus(x[0])),
      ROUGH_ROW(leaky_relu_kinks, F::leaky_relu(x[0])),
      ROUGH_ROW(elu_kinks, F::elu(x[0], 2)),
      ROUGH_ROW(max_pool2d_kinks, max_pool2d(x[0], 2)),
      ROUGH_ROW(max_pool2d_whole_kinks, max_pool2d(x[0], {4, 6})),
      ROUGH_ROW(sort_kinks, side_by_side(x[0].sort(0, true))),
      ROUGH_ROW(cumsum_kinks, x[0].cumsum(1)),
      ROUGH_ROW(logsumexp_kinks, x[0].logsumexp(1)),
      ROUGH_ROW(std_kinks, x[0].std(1)),
      ROUGH_ROW(normalize_kinks, F::normalize(x[0])),
      ROUGH_ROW(smooth_l1_loss_kinks, F::smooth_l1_loss(x[0], x[1], Reduction::none)),

      FAST_ROW(fast_linear, linear(x[0], x[1], x[2])),
      FAST_ROW(fast_linear_gelu, linear(halved(x[0]), x[1], x[2], Activation::gelu_tanh)),
      FAST_ROW(fast_linear_relu,
               linear(halved(x[0]), halved(x[1]), halved(x[2]), Activation::relu)),
      FAST_ROW(fast_logits, cross_entropy(linear(x[0], x[1]), x[2], {-100, Reduction::sum})),
      FAST_ROW(fast_cross_entropy, cross_entropy(halved(x[0]), x[1])),
      FAST_ROW(fast_layer_norm, layer_norm(x[0], x[1], x[2])),
      FAST_ROW(fast_add_layer_norm, stacked(add_layer_norm(halved(x[0]), x[1], x[2], x[3]))),
      FAST_ROW(fast_attention, scaled_dot_product_attention(x[0], x[1], x[2], {.scale = 0.1})),
      FAST_ROW(fast_self_attention, self_attention(x[0], 2, {.causal = true})),
      FAST_ROW(fast_conv2d, conv2d(x[0], x[1], x[2])),
      FAST_ROW(fast_conv2d_options, conv2d(halved(x[0]), x[1], {}, {2, 1, 1, 2})),
      // clang-format on
  };
  return table;
}

}  // namespace lockstep::test
