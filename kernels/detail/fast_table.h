#pragma once

#include "lockstep/kernels/detail/table.h"

// The GPU's fast kernels: tensor cores, bf16 in memory, cuBLASLt and cuDNN. Each covers some cases
// of a plain kernel in table.h, whose rules hold here too, but for two: every pointer is a multiple
// of 16, and no size is zero. Arithmetic is f32.
namespace lockstep::kernels {

// The distance between rows of bf16, which must start at multiples of 16 bytes. Rows that need
// padding anyway get whole cache lines.
LOCKSTEP_INLINE constexpr int64_t padded_width(int64_t width) {
  return width % 8 == 0 ? width : (width + 63) / 64 * 64;
}

// Launches are the whole cost of such a product, so it is not worth loading a library.
constexpr bool is_tiny_product(int64_t m, int64_t n, int64_t k) {
  return k == 0 || (k <= 64 && m * n * k <= 16384);
}

// c[m, n] = a[m, k] b[k, n] + bias[n]
struct FastProduct {
  int64_t m, n, k;
  Matrix a, b;
  DType operands;
  void* c;
  DType output;                // Of c and the bias.
  const void* bias = nullptr;  // Excludes accumulation.
  bool accumulate = false;
};

// From the gradient of a linear layer's output to that of its product. Rows are padded.
struct ProductGradient {
  Rows rows;
  const void* dy;
  DType dy_dtype;
  Activation activation;
  const BFloat16* kept;  // The activation's output for ReLU, and its input for GELU.
  BFloat16* dz;          // May be dy, or null.
  Output dbias;
};

constexpr int64_t kWidestFastNorm = 4096;  // A block holds whole rows in registers.

struct HalfLogits {
  Rows rows;
  const BFloat16* data;
  int64_t leading;  // A multiple of 8.
  const int64_t* labels;
  int64_t ignore_index;
  // [2, rows]: each row's maximum, and then the logarithm of its sum of exp(x - maximum). Written
  // by forward, read by backward.
  float* normalizers;
};

// [batch, heads, position, depth], with a last stride of 1 and the others multiples of 8.
struct HalfHeads {
  BFloat16* data;
  int64_t batch_stride, head_stride, position_stride;
};

constexpr int64_t kDeepestFastAttention = 128;
// Of positions, strides between them, and tiles: keeps the kernels' sums within an int.
constexpr int64_t kLargestFastAttention = 1 << 29;

// As Attention, with no mask, a positive scale, and a depth that is a multiple of 8. Each run of
// heads / kv_heads heads of q shares one head of k and v.
struct HalfAttention {
  int batch, heads, kv_heads, queries, keys, depth;
  float scale;
  bool causal;
  HalfHeads q, k, v, out;
  float* log_sum_exp;
};

struct HalfAttentionGradients {
  HalfHeads dout, dq, dk, dv;
  float* workspace;  // [batch, heads, queries rounded up to even, 2]
};

// One of a convolution's three products. It overwrites one tensor, and reads the other two.
struct ConvPass {
  enum Kind : uint8_t { output, input_gradient, weight_gradient };
  Conv conv;
  Kind kind;
  DType dtype;
};

struct FastTable {
  using C = const Context&;

  // Whether the card, and the code that was built for it, have the bf16 instructions.
  bool has_bf16;

  // False, with nothing done, if cuBLASLt has no algorithm for it.
  bool (*product)(C, const FastProduct&);
  // The count is a multiple of 8, and y may be x.
  void (*activate)(C, Activation, int64_t count, const BFloat16* x, BFloat16* y);
  void (*product_gradient)(C, const ProductGradient&);

  // Normalizes stream + branch, either of which may be null. With a branch, the sum is written out.
  // The width is a multiple of 4, and the saved mean counts from the row's first element.
  void (*layer_norm)(C, const LayerNorm&, const float* stream, const BFloat16* branch, float* sum,
                     BFloat16* y);
  void (*layer_norm_backward)(C, const LayerNorm&, const float* sum, const BFloat16* dy, Output dx,
                              Output dweight, Output dbias);

  void (*cross_entropy)(C, const HalfLogits&, float* losses, float* counted);
  // dlogits is laid out as the logits, and may be they. Its padding gets zeros.
  void (*cross_entropy_backward)(C, const HalfLogits&, const float* dloss, BFloat16* dlogits);

  // The plain kernel, for bf16. It needs no alignment.
  void (*dropout)(C, const Dropout&, const BFloat16* x, BFloat16* y);

  void (*attention)(C, const HalfAttention&);
  void (*attention_backward)(C, const HalfAttention&, const HalfAttentionGradients&);

  // Whether cuDNN has a deterministic engine for the pass. Throws if there is no cuDNN.
  bool (*has_conv)(C, const ConvPass&);
  void (*conv)(C, const ConvPass&, void* x, void* weight, void* y);
  // y = activation(sums + bias). If the sums are f32, y is they.
  void (*conv_epilogue)(C, const Conv&, DType, const void* sums, const float* bias, Activation,
                        float* y);
};

// Starts the GPU, or throws the reason why it cannot. Libraries are loaded when first called.
const FastTable& fast_table();

}  // namespace lockstep::kernels
