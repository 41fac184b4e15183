#pragma once

#include <cublas_v2.h>

#include <vector>

// The arithmetic behind the stand-ins for cuBLAS, cuBLASLt and cuDNN.
namespace emulator {

// Of f32 or bf16. TF32 keeps ten bits of the fraction.
float read_element(const void* data, bool is_bf16, int64_t index, bool tf32 = false);
void write_element(void* data, bool is_bf16, int64_t index, float value);

// A batch of column-major matrices that are [rows, columns] once `op` has been applied.
struct BlasOperand {
  const void* data;
  cudaDataType type;
  cublasOperation_t op;
  int64_t rows, columns, leading, stride;

  bool is_bf16() const { return type == CUDA_R_16BF; }
  size_t element_bytes() const { return is_bf16() ? 2 : 4; }
  int64_t offset(int64_t item, int64_t row, int64_t column) const {
    return item * stride + (op == CUBLAS_OP_T ? column + row * leading : row + column * leading);
  }
  bool is_valid(int64_t batch) const;
  // Column after column.
  std::vector<float> read(int64_t item, bool tf32) const;
};

// c = alpha a b + beta c + bias, where the bias, if any, has c's type and a value for each row.
struct BlasProduct {
  BlasOperand a, b, c;
  float alpha, beta;
  bool tf32;
  const void* bias = nullptr;

  void compute(int64_t item) const;
};

}  // namespace emulator
