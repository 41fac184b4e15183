#pragma once

#include <optional>
#include <vector>

#include "lockstep/autograd/ops.h"

// PyTorch's torch.nn.functional: `namespace F = lockstep::nn::functional;`. These names stay out of
// the namespace lockstep, where they would clash with programs that define their own.
namespace lockstep::nn {

struct Conv1dOptions {
  int64_t stride = 1, padding = 0, dilation = 1, groups = 1;
};

struct ConvTranspose2dOptions {
  Size2d stride = 1, padding = 0, output_padding = 0, dilation = 1;
  int64_t groups = 1;
};

enum class PadMode : uint8_t { constant, reflect, replicate, circular };

struct PadOptions {
  PadMode mode = PadMode::constant;
  double value = 0;
};

// The three linear modes are one: each works on any number of dimensions.
enum class InterpolateMode : uint8_t { nearest, linear, bilinear, trilinear, bicubic, area };

// Give either a size or a factor: one for all dimensions after the channels, or one for each.
struct InterpolateOptions {
  std::vector<int64_t> size = {};
  std::vector<double> scale_factor = {};
  InterpolateMode mode = InterpolateMode::nearest;
  bool align_corners = false;
};

struct NormalizeOptions {
  double p = 2;
  int dim = 1;
  double eps = 1e-12;
};

// `batchmean` divides the sum by the rows, which gives the divergence as it is defined.
enum class KlReduction : uint8_t { mean, batchmean, sum, none };

struct KlDivOptions {
  KlReduction reduction = KlReduction::mean;
  bool log_target = false;
};

namespace functional {

using lockstep::avg_pool2d, lockstep::conv2d, lockstep::linear, lockstep::max_pool2d;
using lockstep::binary_cross_entropy, lockstep::binary_cross_entropy_with_logits;
using lockstep::cross_entropy, lockstep::l1_loss, lockstep::mse_loss;
using lockstep::gelu, lockstep::gelu_tanh, lockstep::relu, lockstep::sigmoid, lockstep::tanh;
using lockstep::group_norm, lockstep::layer_norm, lockstep::add_layer_norm;
using lockstep::log_softmax, lockstep::softmax, lockstep::softplus;
using lockstep::scaled_dot_product_attention, lockstep::self_attention;

// ---- Activations and normalization

Tensor silu(const Tensor& x);
Tensor leaky_relu(const Tensor& x, double negative_slope = 0.01);
Tensor elu(const Tensor& x, double alpha = 1);
// x / max(its p-norm along a dimension, eps)
Tensor normalize(const Tensor& x, const NormalizeOptions& options = {});
// Over the last dimension. The weight may be undefined.
Tensor rms_norm(const Tensor& x, const Tensor& weight = {}, double eps = 0x1p-23);
// silu(gate) * up, in one pass. The two have the same shape.
Tensor swiglu(const Tensor& gate, const Tensor& up);

// ---- Positions

// Rotary position embedding, as Llama's: turns each pair of elements i and i + depth / 2 of
// x [batch, position, heads, depth] by the angle whose cosine and sine are at [position, i].
Tensor rotary(const Tensor& x, const Tensor& cos, const Tensor& sin);

// ---- Convolutions. The bias may be undefined.

// x is [batch, in, length], and the weight [out, in / groups, kernel].
Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              const Conv1dOptions& options = {});
// The weight is [in, out / groups, height, width].
Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                        const ConvTranspose2dOptions& options = {});

// ---- Changing sizes

// `amounts` are {before, after} for the last dimension, then for the one before it, and so on.
// Negative ones crop.
Tensor pad(const Tensor& x, const std::vector<int64_t>& amounts, const PadOptions& options = {});
// x is [batch, channels, ...].
Tensor interpolate(const Tensor& x, const InterpolateOptions& options);
// Over the last dimension, or the last two.
Tensor adaptive_avg_pool1d(const Tensor& x, int64_t size);
Tensor adaptive_avg_pool2d(const Tensor& x, Size2d size);

// ---- Labels and losses. Input and target have the same shape.

// i64, with the classes last. Their number is never guessed: a rank sees only some of the labels.
Tensor one_hot(const Tensor& labels, int64_t classes);
Tensor smooth_l1_loss(const Tensor& input, const Tensor& target,
                      Reduction reduction = Reduction::mean, double beta = 1);
// The input holds logarithms of probabilities.
Tensor kl_div(const Tensor& input, const Tensor& target, const KlDivOptions& options = {});

}  // namespace functional
}  // namespace lockstep::nn
