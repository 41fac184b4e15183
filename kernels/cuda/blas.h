#pragma once

#include "lockstep/kernels/detail/table.h"

namespace lockstep::kernels::cuda {

// c[m, n] = a[m, k] b[k, n], for each of `batch` products. Unlike in Gemm, c may have gaps.
struct Product {
  int64_t m, n, k;
  Matrix a, b;
  Output c;
  int64_t c_leading, c_batch_stride;
  int64_t batch = 1;
  DType operands = DType::f32;
};

// Loads cuBLAS on the first call. No size may be zero.
void multiply_in_cublas(const Context& context, const Product& product);

}  // namespace lockstep::kernels::cuda
