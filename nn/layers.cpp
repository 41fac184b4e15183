#include "lockstep/nn/layers.h"

#include <cmath>

#include "lockstep/nn/detail/starting_values.h"

namespace lockstep::nn {
namespace {

using detail::divided, detail::positive, detail::starting_bias, detail::starting_weight;

Shape filter_shape(int64_t in_channels, int64_t out_channels, Size2d kernel, int64_t groups) {
  divided("Conv2d", "out_channels", out_channels, "groups", groups);
  return {out_channels, divided("Conv2d", "in_channels", in_channels, "groups", groups),
          positive("Conv2d", "the kernel", kernel.height),
          positive("Conv2d", "the kernel", kernel.width)};
}

// Xavier's distribution.
Tensor starting_projection(int64_t width) {
  return detail::uniform_within(std::sqrt(6 / static_cast<double>(width + 3 * width)),
                                {3 * width, width});
}

}  // namespace

Linear::Linear(int64_t in_features, int64_t out_features, bool with_bias)
    : weight(add_parameter("weight",
                           starting_weight({positive("Linear", "out_features", out_features),
                                            positive("Linear", "in_features", in_features)}))),
      bias(with_bias ? add_parameter("bias", starting_bias(weight, out_features)) : Tensor()) {}

Conv2d::Conv2d(int64_t in_channels, int64_t out_channels, Size2d kernel,
               const Conv2dOptions& options, bool with_bias)
    : weight(add_parameter("weight", starting_weight(filter_shape(in_channels, out_channels, kernel,
                                                                  options.groups)))),
      bias(with_bias ? add_parameter("bias", starting_bias(weight, out_channels)) : Tensor()),
      options_(options) {}

Embedding::Embedding(int64_t count, int64_t width)
    : weight(add_parameter("weight", randn({positive("Embedding", "count", count),
                                            positive("Embedding", "width", width)}))) {}

LayerNorm::LayerNorm(int64_t width, double eps)
    : weight(add_parameter("weight", ones({positive("LayerNorm", "width", width)}))),
      bias(add_parameter("bias", zeros({width}))),
      eps_(eps) {}

GroupNorm::GroupNorm(int64_t groups, int64_t channels, double eps)
    : weight(add_parameter("weight", ones({positive("GroupNorm", "channels", channels)}))),
      bias(add_parameter("bias", zeros({channels}))),
      groups_(groups),
      eps_(eps) {
  divided("GroupNorm", "channels", channels, "groups", groups);
}

MultiheadAttention::MultiheadAttention(int64_t width, int64_t heads)
    : out_proj(add<Linear>("out_proj", positive("MultiheadAttention", "width", width), width)),
      in_proj_weight(add_parameter("in_proj_weight", starting_projection(width))),
      in_proj_bias(add_parameter("in_proj_bias", zeros({3 * width}))),
      heads_(heads) {
  divided("MultiheadAttention", "width", width, "heads", heads);
  out_proj.bias.detach().zero_();
}

Tensor MultiheadAttention::operator()(const Tensor& x, const AttentionOptions& options) {
  return out_proj(self_attention(linear(x, in_proj_weight, in_proj_bias), heads_, options));
}

Tensor MultiheadAttention::operator()(const Tensor& query, const Tensor& key, const Tensor& value,
                                      const AttentionOptions& options) {
  const int64_t width = in_proj_weight.size(1);
  const auto project = [&](const Tensor& x, int64_t part) {
    LOCKSTEP_REQUIRE(x.dim() == 3,
                     "MultiheadAttention: inputs must be [batch, position, width], not {}",
                     to_string(x.shape()));
    const int64_t begin = part * width, end = begin + width;
    const Tensor projected =
        linear(x, in_proj_weight.slice(0, begin, end), in_proj_bias.slice(0, begin, end));
    return projected.reshape({x.size(0), x.size(1), heads_, width / heads_}).transpose(1, 2);
  };
  const Tensor q = project(query, 0), k = project(key, 1), v = project(value, 2);
  return out_proj(scaled_dot_product_attention(q, k, v, options).transpose(1, 2).flatten(2));
}

}  // namespace lockstep::nn
