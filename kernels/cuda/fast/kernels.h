#pragma once

#include "lockstep/kernels/detail/fast_table.h"

// Each fills the entries of its own file.
namespace lockstep::kernels::cuda {

void add_fast_product(FastTable& table);
void add_fast_activation(FastTable& table);
void add_fast_layer_norm(FastTable& table);
void add_fast_cross_entropy(FastTable& table);
void add_fast_attention(FastTable& table);
void add_fast_conv(FastTable& table);
// These two are plain kernels that take bf16 too.
void add_conv_epilogue(FastTable& table);
void add_half_dropout(FastTable& table);

}  // namespace lockstep::kernels::cuda
