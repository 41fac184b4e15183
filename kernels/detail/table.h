#pragma once

#include "lockstep/kernels/detail/elementwise.h"
#include "lockstep/kernels/detail/update.h"

// The one seam to the hardware. Kernels take pointers into their own device's memory, aligned to
// their element and no more. They never allocate or synchronize, and their bits depend on neither
// alignment nor thread count. Data is contiguous and row-major unless strides are given. Callers
// have checked all shapes, and skip the call when there is no output; an input may still be empty.
namespace lockstep::kernels {

constexpr int kMaxDims = 8;

// The first index found out of range. Kernels skip such an index and note it here; the host throws
// when it next looks, which on a GPU is at the next synchronization.
struct IndexFault {
  enum Kind : int32_t { none, row, label };
  int32_t kind;
  int64_t index, limit;
};

struct Context {
  void* stream;
  void* workspace;  // GPU only: scratch memory, valid within one kernel.
  size_t workspace_bytes;
  IndexFault* fault;
};

// Where a backward kernel puts a gradient. Null data: it is not wanted.
struct Output {
  float* data = nullptr;
  bool accumulate = false;
};

// A walk over N tensors of one shape, the output first. Strides count elements, and are 0 where an
// input is broadcast. There is at least one dimension, and the last is the innermost.
template <int N>
struct Walk {
  int dims;
  int64_t count;
  int64_t size[kMaxDims];
  int64_t stride[N][kMaxDims];
};

// A tensor seen as [outer, length, inner], to work along the middle.
struct Extent {
  int64_t outer, length, inner;
};

struct Rows {
  int64_t count, width;
};

struct Matrix {
  const void* data;
  int64_t leading;  // Elements between stored rows; at least a stored row's length, and 1.
  bool transposed = false;
  int64_t batch_stride = 0;
};

// c[m, n] = activation(a[m, k] b[k, n] + bias[n]), for each of `batch` products.
struct Gemm {
  int64_t m, n, k;
  Matrix a, b;
  Output c;  // Accumulation excludes bias and activation.
  int64_t batch = 1;
  DType operands = DType::f32;  // Or bf16. Sums and outputs are always f32.
  const float* bias = nullptr;
  Activation activation = Activation::none;
  float* before_activation = nullptr;  // For GELU: if not null, gets its input.
};

// Element j of row i survives if unit_float(philox(derive_key(*key, site), first_row + i, j / 4)
// .word[j % 4]) >= probability, and is then divided by 1 - probability.
struct Dropout {
  Rows rows;
  float probability;
  const uint64_t* key;  // Seed and step, in device memory.
  uint64_t site;
  int64_t first_row;
};

// Random numbers, placed as a dropout mask's are. Integers are i64, and the rest f32.
struct Noise {
  enum Kind : uint8_t { uniform, normal, integer };
  Rows rows;
  const uint64_t* key;
  uint64_t site;
  int64_t first_row;
  Kind kind = uniform;
  int64_t low = 0, high = 0;  // Integers lie in [low, high).
};

// A stable sort of each row, in which NaN is the largest value.
struct Sort {
  Rows rows;
  int64_t wanted;  // Only so many of a row's first places need be right.
  bool descending;
  DType dtype;  // f32 or i64.
};

// The part of an LSTM layer that must go one time after another.
struct Lstm {
  int64_t times;
  Rows rows;
  const float* weight;  // [4 width, width]
  // [times, rows, 4 width]. Forward adds the hidden state's product, and leaves the activations.
  float* gates;
  float *hidden, *cells;  // [times + 1, rows, width], of which forward is given the first.
};

struct LayerNorm {
  Rows rows;
  float eps;
  const float *weight, *bias;  // Either may be null.
  // Per row: written by forward, read by backward. The mean is that of the row less its first
  // element, so that a large one costs no accuracy, and a constant row gives exactly 0.
  float *mean, *inverse_std;
  bool centres = true;  // If false it is RMSNorm: the mean is 0, and there is no residual.
};

// x is [batch, positions, heads, 2 pairs]. Elements i and i + pairs of a head turn together.
struct Rotary {
  int64_t batch, positions, heads, pairs;
  const float *cos, *sin;  // [positions, pairs]
  float direction;         // 1, or -1 to turn back, which is the backward pass.
};

// In batch_norm.h.
struct BatchNorm;
struct RunningAverage;

// A [batch, heads, position, depth] tensor whose last stride is 1.
struct Heads {
  float* data;
  int64_t batch_stride, head_stride, position_stride;
};

// out = softmax(scale q k' + mask) v. A query that may see no key gives zeros.
struct Attention {
  int64_t batch, heads, queries, keys, depth;
  float scale;
  bool causal;  // Query i sees keys 0 to i.
  Heads q, k, v, out;
  Heads mask;          // [batch, heads, queries, keys], added to the scores; null data: none.
  float* log_sum_exp;  // [2, batch, heads, queries], in two terms as cross_entropy's is.
};

// A window that slides over one axis of an image.
struct Axis {
  int64_t in, out, kernel, stride, padding, dilation;
};

// x is [batch, in_channels, y.in, x.in], the weight [out_channels, in_channels / groups, y.kernel,
// x.kernel].
struct Conv {
  int64_t batch, in_channels, out_channels, groups;
  Axis y, x;
};

// Average pooling counts the padding as zeros. Max pooling takes a window's first maximum, or last
// NaN.
struct Pool {
  int64_t planes;
  Axis y, x;
  bool average;
};

struct Table {
  using C = const Context&;

  void (*fill)(C, const Walk<1>&, DType, void* out, uint64_t element_bits);
  void (*copy)(C, const Walk<2>&, DType to, void* out, DType from, const void* in);

  void (*unary)(C, UnaryOps::Id, float parameter, int64_t count, const float* x, float* y);
  // dx may be dy.
  void (*unary_backward)(C, UnaryOps::Id, float parameter, int64_t count, const float* kept,
                         const float* dy, Output dx);
  // out may be a.
  void (*binary)(C, BinaryOps::Id, const Walk<3>&, DType, void* out, const void* a, const void* b);
  void (*compare)(C, CompareOps::Id, const Walk<3>&, DType, uint8_t* out, const void* a,
                  const void* b);
  void (*where)(C, const Walk<4>&, DType, void* out, const uint8_t* condition, const void* yes,
                const void* no);

  // On f32 or i64. Only a sum may be empty, or accumulate.
  void (*reduce)(C, ReduceOps::Id, Extent, DType, const void* x, void* out, bool accumulate);
  // The first maximum, or the first NaN.
  void (*argmax)(C, Extent, const float* x, int64_t* out);
  // `order` has x's shape, and gets the column that belongs in each place. So has `spare`, on a
  // GPU.
  void (*sort)(C, const Sort&, const void* x, int64_t* order, int64_t* spare);
  void (*sum_squares)(C, int64_t count, const float* x, Output sum);

  void (*gemm)(C, const Gemm&);

  // out[i] = table[indices[i]], for `picked.count` rows of `picked.width` bytes.
  void (*gather_rows)(C, Rows picked, int64_t table_rows, const void* table, const int64_t* indices,
                      void* out);
  // table[indices[i]] += rows[i], in the order of i.
  void (*scatter_add_rows)(C, Rows picked, int64_t table_rows, const float* rows,
                           const int64_t* indices, float* table);

  void (*softmax)(C, Rows, bool logarithm, const float* x, float* y);
  void (*softmax_backward)(C, Rows, bool logarithm, const float* y, const float* dy, Output dx);
  // Per row: the loss, whether it counts (1, or 0 if its label is ignored), and log-sum-exp. That
  // is [2, rows]: the maximum and the rest, which adding them would round away beside a large
  // logit.
  void (*cross_entropy)(C, Rows, const float* logits, const int64_t* labels, int64_t ignore_index,
                        float* losses, float* counted, float* log_sum_exp);
  // Row i's loss has the gradient dloss[i * dloss_stride]. Ignored rows get zeros.
  void (*cross_entropy_backward)(C, Rows, const float* logits, const int64_t* labels,
                                 int64_t ignore_index, const float* log_sum_exp, const float* dloss,
                                 int64_t dloss_stride, Output dlogits);

  // Serves as its own backward.
  void (*dropout)(C, const Dropout&, const float* x, Output y);
  void (*noise)(C, const Noise&, void* out);

  void (*lstm)(C, const Lstm&);
  // Turns the gates into their inputs' gradient. `dhidden` is laid out as `hidden` is, and gains
  // what flows back in time. `dcell` goes from the last cell's gradient to the first one's.
  void (*lstm_backward)(C, const Lstm&, float* dhidden, float* dcell);

  // With a residual, sum = x + residual is written out, and is what gets normalized.
  void (*layer_norm)(C, const LayerNorm&, const float* x, const float* residual, float* sum,
                     float* y);
  void (*layer_norm_backward)(C, const LayerNorm&, const float* normalized_input, const float* dy,
                              Output dx, Output dweight, Output dbias);

  // The residual may be null.
  void (*batch_norm)(C, const BatchNorm&, const float* x, const float* residual, float* y);
  // `y` is read only after a ReLU. `dweights` and `dbiases` are [groups, channels].
  void (*batch_norm_backward)(C, const BatchNorm&, const float* x, const float* y, const float* dy,
                              float* dweights, float* dbiases, Output dx, Output dresidual);
  void (*running_average)(C, const RunningAverage&);

  void (*rotary)(C, const Rotary&, const float* x, Output y);
  // y = silu(gate) up
  void (*swiglu)(C, int64_t count, const float* gate, const float* up, float* y);
  void (*swiglu_backward)(C, int64_t count, const float* gate, const float* up, const float* dy,
                          Output dgate, Output dup);

  void (*attention)(C, const Attention&);
  // Overwrites dq, dk and dv.
  void (*attention_backward)(C, const Attention&, Heads dout, Heads dq, Heads dk, Heads dv);

  // The bias may be null, and the activation is none or relu.
  void (*conv)(C, const Conv&, const float* x, const float* weight, const float* bias, Activation,
               float* y);
  void (*conv_backward)(C, const Conv&, const float* x, const float* weight, const float* dy,
                        Output dx, Output dweight, Output dbias);

  // `winners` has y's shape: the position in its plane of each maximum. Null for averages.
  void (*pool)(C, const Pool&, const float* x, float* y, int32_t* winners);
  void (*pool_backward)(C, const Pool&, const int32_t* winners, const float* dy, Output dx);

  void (*step_scale)(C, const StepScale&);
  void (*update)(C, const Sweep&);
};

}  // namespace lockstep::kernels
