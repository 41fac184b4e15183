#pragma once

#include "lockstep/kernels/detail/table.h"

// The CPU's table is filled in parts. Those in vector/ are compiled once per instruction set.
namespace lockstep::kernels::cpu {

void add_strided_kernels(Table& table);
void add_indexing_kernels(Table& table);
void add_noise_kernel(Table& table);

// These take any dtype and strides. The vector kernels pass on to them what they cannot do.
void strided_binary(BinaryOps::Id, const Walk<3>&, DType, void* out, const void* a, const void* b);
void integer_reduce(ReduceOps::Id, Extent, const int64_t* x, int64_t* out, bool accumulate);

// True, after noting the fault, if `index` is not in [0, limit).
bool is_out_of_range(const Context& context, IndexFault::Kind kind, int64_t index, int64_t limit);

namespace baseline {
void add_vector_kernels(Table& table);
}
namespace fused {  // The baseline, with FMA emulated.
void add_vector_kernels(Table& table);
}
namespace avx2 {
void add_vector_kernels(Table& table);
}
namespace avx512 {
void add_vector_kernels(Table& table);
}

}  // namespace lockstep::kernels::cpu
