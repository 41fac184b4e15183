#pragma once

#include <array>
#include <concepts>
#include <optional>

#include "lockstep/tensor/tensor.h"

// Differentiable ops, with PyTorch's names and conventions. Gradients are f32, and no dtype is
// promoted but bf16, to f32. Views are methods of Tensor.
namespace lockstep {

// ---- Elementwise, with broadcasting

// A tensor or a number. A number takes the dtype and device of the other operand.
class Operand {
 public:
  Operand(const Tensor& tensor) : tensor_(tensor) {}
  Operand(double number) : number_(number) {}
  Tensor like(const Operand& other) const;  // For the library's own layers.

 private:
  std::optional<Tensor> tensor_;
  double number_ = 0;
};

Tensor operator+(const Operand& a, const Operand& b);
Tensor operator-(const Operand& a, const Operand& b);
Tensor operator*(const Operand& a, const Operand& b);
Tensor operator/(const Operand& a, const Operand& b);
Tensor operator-(const Tensor& x);
Tensor maximum(const Operand& a, const Operand& b);
Tensor minimum(const Operand& a, const Operand& b);
Tensor clamp(const Tensor& x, double low, double high);

// Comparisons give u8 masks of 0 and 1.
Tensor eq(const Operand& a, const Operand& b);
Tensor ne(const Operand& a, const Operand& b);
Tensor lt(const Operand& a, const Operand& b);
Tensor le(const Operand& a, const Operand& b);
Tensor gt(const Operand& a, const Operand& b);
Tensor ge(const Operand& a, const Operand& b);
Tensor where(const Tensor& mask, const Operand& yes, const Operand& no);

Tensor exp(const Tensor& x);
Tensor log(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor pow(const Tensor& x, double exponent);
Tensor abs(const Tensor& x);
Tensor sin(const Tensor& x);
Tensor cos(const Tensor& x);
Tensor relu(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor sigmoid(const Tensor& x);
Tensor softplus(const Tensor& x);
Tensor gelu(const Tensor& x);
Tensor gelu_tanh(const Tensor& x);  // PyTorch's approximate="tanh", as in GPT-2.

// ---- Reductions, over everything or along the given dimensions. Sums of integers are i64.

Tensor sum(const Tensor& x);
Tensor sum(const Tensor& x, int dim, bool keepdim = false);
Tensor sum(const Tensor& x, const Shape& dims, bool keepdim = false);
Tensor mean(const Tensor& x);
Tensor mean(const Tensor& x, int dim, bool keepdim = false);
Tensor mean(const Tensor& x, const Shape& dims, bool keepdim = false);
// Tied extremes share the gradient, as in PyTorch's amax and amin.
Tensor max(const Tensor& x);
Tensor max(const Tensor& x, int dim, bool keepdim = false);
Tensor min(const Tensor& x);
Tensor min(const Tensor& x, int dim, bool keepdim = false);
// max(x, 0.0) would take the number for a dimension: use maximum, minimum or clamp.
Tensor max(const Tensor& x, std::floating_point auto bound) = delete;
Tensor min(const Tensor& x, std::floating_point auto bound) = delete;
Tensor argmax(const Tensor& x, int dim, bool keepdim = false);
Tensor softmax(const Tensor& x, int dim = -1);
Tensor log_softmax(const Tensor& x, int dim = -1);

// ---- Joining and indexing

Tensor cat(const std::vector<Tensor>& tensors, int dim = 0);
Tensor stack(const std::vector<Tensor>& tensors, int dim = 0);
// The rows of `table` that the integer `indices` name: table[indices], or an embedding.
Tensor index_rows(const Tensor& table, const Tensor& indices);

// ---- Matrix products

Tensor matmul(const Tensor& a, const Tensor& b);
// activation(x weight' + bias), in one pass. The weight is [out, in]; the bias may be undefined.
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              Activation activation = Activation::none);

// While one with bf16 lives, this thread's matmul and linear round their operands to bf16, forward
// and backward. Sums, results, gradients and weights stay f32.
//
// With bf16 activations too, a GPU's fast kernels take over: linear, layer_norm, attention and
// conv2d may then give bf16. Every op takes that, and to(DType::f32) makes it fit for reading.
class Autocast {
 public:
  [[nodiscard]] explicit Autocast(DType operands, DType activations = DType::f32);
  ~Autocast();
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;

 private:
  DType outer_operands_, outer_activations_;
};

// ---- Images, as [batch, channels, height, width]

// One number for both axes, or {height, width}.
struct Size2d {
  Size2d(int64_t both) : height(both), width(both) {}
  Size2d(int64_t rows, int64_t columns) : height(rows), width(columns) {}
  int64_t height, width;
};

struct Conv2dOptions {
  Size2d stride = 1, padding = 0, dilation = 1;
  int64_t groups = 1;
};

struct Pool2dOptions {
  std::optional<Size2d> stride = {};  // By default, the kernel's size.
  Size2d padding = 0;
};

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              const Conv2dOptions& options = {}, Activation activation = Activation::none);
Tensor max_pool2d(const Tensor& x, Size2d kernel, const Pool2dOptions& options = {});
Tensor avg_pool2d(const Tensor& x, Size2d kernel, const Pool2dOptions& options = {});

// ---- Normalization. Weight and bias may be undefined.

// Over the last dimension.
Tensor layer_norm(const Tensor& x, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5);
// {x + residual, layer_norm(x + residual)}, in one pass.
std::array<Tensor, 2> add_layer_norm(const Tensor& x, const Tensor& residual, const Tensor& weight,
                                     const Tensor& bias, double eps = 1e-5);
Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& weight = {},
                  const Tensor& bias = {}, double eps = 1e-5);

// ---- Attention

struct AttentionOptions {
  bool causal = false;
  // Broadcasts to [batch, heads, queries, keys]. u8: 1 where a query may look. f32: added to the
  // scores, and not differentiated.
  Tensor mask = {};
  std::optional<double> scale = {};  // By default, 1 / sqrt(depth).
};

// q, k and v are [batch, heads, position, depth]. k and v may have fewer heads, which runs of
// neighbouring heads of q then share.
Tensor scaled_dot_product_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                    const AttentionOptions& options = {});
// The same from one projection, [batch, position, 3 * width] with q, k and v side by side, to
// [batch, position, width]. Nothing is copied in either direction.
Tensor self_attention(const Tensor& qkv, int64_t heads, const AttentionOptions& options = {});

// ---- Losses

enum class Reduction : uint8_t { mean, sum, none };

struct CrossEntropyOptions {
  int64_t ignore_index = -100;
  Reduction reduction = Reduction::mean;  // The mean over the labels that are not ignored.
  // One for each class, and not differentiated. A mean then divides by the labels' total weight.
  Tensor weight = {};
  double label_smoothing = 0;
};

// Logits are [..., classes] and integer labels [...]: classes come last, whatever the rank.
Tensor cross_entropy(const Tensor& logits, const Tensor& labels,
                     const CrossEntropyOptions& options = {});
// Input and target have the same shape.
Tensor mse_loss(const Tensor& input, const Tensor& target, Reduction reduction = Reduction::mean);
Tensor l1_loss(const Tensor& input, const Tensor& target, Reduction reduction = Reduction::mean);
Tensor binary_cross_entropy(const Tensor& probabilities, const Tensor& target,
                            Reduction reduction = Reduction::mean);
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        Reduction reduction = Reduction::mean);

}  // namespace lockstep
