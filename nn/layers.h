#pragma once

#include "lockstep/autograd/ops.h"
#include "lockstep/nn/functional.h"
#include "lockstep/nn/module.h"

// Parameters have PyTorch's names, shapes and starting distributions. Their handles are const,
// since the module would not know of another tensor assigned to one: write to them with copy_.
namespace lockstep::nn {

class Linear : public Layer {
 public:
  Linear(int64_t in_features, int64_t out_features, bool with_bias = true);
  Tensor operator()(const Tensor& x) override { return linear(x, weight, bias); }
  // With the activation fused in: the same result, sooner and in less memory.
  Tensor operator()(const Tensor& x, Activation fused) { return linear(x, weight, bias, fused); }

  const Tensor weight, bias;
};

class Conv2d : public Layer {
 public:
  Conv2d(int64_t in_channels, int64_t out_channels, Size2d kernel,
         const Conv2dOptions& options = {}, bool with_bias = true);
  Tensor operator()(const Tensor& x) override { return (*this)(x, Activation::none); }
  Tensor operator()(const Tensor& x, Activation fused) {
    return conv2d(x, weight, bias, options_, fused);
  }

  const Tensor weight, bias;

 private:
  Conv2dOptions options_;
};

class Conv1d : public Layer {
 public:
  Conv1d(int64_t in_channels, int64_t out_channels, int64_t kernel,
         const Conv1dOptions& options = {}, bool with_bias = true);
  Tensor operator()(const Tensor& x) override {
    return functional::conv1d(x, weight, bias, options_);
  }

  const Tensor weight, bias;

 private:
  Conv1dOptions options_;
};

class ConvTranspose2d : public Layer {
 public:
  ConvTranspose2d(int64_t in_channels, int64_t out_channels, Size2d kernel,
                  const ConvTranspose2dOptions& options = {}, bool with_bias = true);
  Tensor operator()(const Tensor& x) override {
    return functional::conv_transpose2d(x, weight, bias, options_);
  }

  const Tensor weight, bias;

 private:
  ConvTranspose2dOptions options_;
};

class Embedding : public Layer {
 public:
  Embedding(int64_t count, int64_t width);
  Tensor operator()(const Tensor& indices) override { return index_rows(weight, indices); }

  const Tensor weight;
};

class LayerNorm : public Layer {
 public:
  explicit LayerNorm(int64_t width, double eps = 1e-5);
  Tensor operator()(const Tensor& x) override { return layer_norm(x, weight, bias, eps_); }
  // {x + residual, its normalization}
  std::array<Tensor, 2> operator()(const Tensor& x, const Tensor& residual) {
    return add_layer_norm(x, residual, weight, bias, eps_);
  }

  const Tensor weight, bias;

 private:
  double eps_;
};

class RMSNorm : public Layer {
 public:
  explicit RMSNorm(int64_t width, double eps = 0x1p-23);
  Tensor operator()(const Tensor& x) override { return functional::rms_norm(x, weight, eps_); }

  const Tensor weight;

 private:
  double eps_;
};

class GroupNorm : public Layer {
 public:
  GroupNorm(int64_t groups, int64_t channels, double eps = 1e-5);
  Tensor operator()(const Tensor& x) override { return group_norm(x, groups_, weight, bias, eps_); }

  const Tensor weight, bias;

 private:
  int64_t groups_;
  double eps_;
};

// PyTorch's MultiheadAttention with batch_first: inputs are [batch, position, width].
class MultiheadAttention : public Layer {
 public:
  MultiheadAttention(int64_t width, int64_t heads);
  Tensor operator()(const Tensor& x) override { return (*this)(x, AttentionOptions{}); }
  Tensor operator()(const Tensor& x, const AttentionOptions& options);
  Tensor operator()(const Tensor& query, const Tensor& key, const Tensor& value,
                    const AttentionOptions& options = {});

  Linear& out_proj;
  const Tensor in_proj_weight, in_proj_bias;

 private:
  int64_t heads_;
};

template <Tensor (*pool)(const Tensor&, Size2d, const Pool2dOptions&)>
class Pool2d : public Layer {
 public:
  explicit Pool2d(Size2d kernel, const Pool2dOptions& options = {})
      : kernel_(kernel), options_(options) {}
  Tensor operator()(const Tensor& x) override { return pool(x, kernel_, options_); }

 private:
  Size2d kernel_;
  Pool2dOptions options_;
};
using MaxPool2d = Pool2d<max_pool2d>;
using AvgPool2d = Pool2d<avg_pool2d>;

// Keeps the batch dimension.
class Flatten : public Layer {
 public:
  Tensor operator()(const Tensor& x) override { return x.flatten(1); }
};

// A function as a layer, for Sequential.
template <Tensor (*function)(const Tensor&)>
class Apply : public Layer {
 public:
  Tensor operator()(const Tensor& x) override { return function(x); }
};
using ReLU = Apply<relu>;
using GELU = Apply<gelu>;
using Tanh = Apply<tanh>;
using Sigmoid = Apply<sigmoid>;
using SiLU = Apply<functional::silu>;

// The same for a function with one setting.
template <class Setting, auto function>
class ApplyWith : public Layer {
 public:
  explicit ApplyWith(Setting setting) : setting_(std::move(setting)) {}
  Tensor operator()(const Tensor& x) override { return function(x, setting_); }

 private:
  Setting setting_;
};
using AdaptiveAvgPool1d = ApplyWith<int64_t, functional::adaptive_avg_pool1d>;
using AdaptiveAvgPool2d = ApplyWith<Size2d, functional::adaptive_avg_pool2d>;
using Upsample = ApplyWith<InterpolateOptions, functional::interpolate>;

struct LeakyReLU : ApplyWith<double, functional::leaky_relu> {
  explicit LeakyReLU(double negative_slope = 0.01) : ApplyWith(negative_slope) {}
};

struct ELU : ApplyWith<double, functional::elu> {
  explicit ELU(double alpha = 1) : ApplyWith(alpha) {}
};

}  // namespace lockstep::nn
