#pragma once

#include <mutex>

#include "lockstep/kernels/cuda/blas.h"
#include "lockstep/kernels/detail/table.h"

// What the .cu files offer to the runtime and to each other.
namespace lockstep::kernels::cuda {

// Each fills the entries of its own file.
void add_elementwise(Table& table);
void add_reductions(Table& table);
void add_gemm(Table& table);
void add_indexing(Table& table);
void add_softmax(Table& table);
void add_layer_norm(Table& table);
void add_attention(Table& table);
void add_transformer(Table& table);
void add_conv(Table& table);
void add_pool(Table& table);
void add_update(Table& table);
void add_noise(Table& table);
void add_sort(Table& table);
void add_lstm(Table& table);
void add_batch_norm(Table& table);

// Enough blocks to keep the card busy. Kernels loop over whatever is beyond them.
int64_t max_blocks();

// Held from the launch that writes the workspace to the last that reads it, so that another
// thread's launches cannot come between.
[[nodiscard]] std::unique_lock<std::mutex> lock_workspace();

void multiply(const Context& context, const Product& product);

// y = activation(y + bias), in one pass. Either pointer may be null.
struct Epilogue {
  const float* bias;
  int64_t channels;  // Row i gets bias[i % channels]; or, if this is 0, column j gets bias[j].
  Activation activation;
  float* before_activation;
};
void apply_epilogue(const Context& context, Rows rows, const Epilogue& epilogue, float* y);

}  // namespace lockstep::kernels::cuda
