#pragma once

#include "lockstep/kernels/cuda/launch.cuh"

// The few instructions of compute capability 8.0 that the fast kernels need, one wrapper each. An
// ordinary C++ compiler gets their twins instead, so that the same kernels run in the emulator.
namespace lockstep::kernels::cuda {

// A warp holds a matrix in 8 by 8 squares. Of each square, lane i has two neighbours: columns
// 2 * (i % 4) and 2 * (i % 4) + 1 of row i / 4.

// 16 by 16 of bf16, a word per square: upper left, lower left, upper right, lower right.
struct MmaOperand {
  uint32_t word[4];
};

// 16 by 8 of f32: the pair from the upper square, then the pair from the lower.
struct MmaSums {
  float value[4];
};

}  // namespace lockstep::kernels::cuda

#ifndef __CUDACC__
#include <instruction_twins.h>
#else

// Code for an older card still compiles, and is never launched.
#if __CUDA_ARCH__ >= 800
#define LOCKSTEP_SM80(...) asm volatile(__VA_ARGS__)
#else
#define LOCKSTEP_SM80(...) __trap()
#endif

namespace lockstep::kernels::cuda {

// The block's shared memory, of the size that its launch asked for.
LOCKSTEP_DEVICE void* dynamic_shared_memory() {
  extern __shared__ __align__(128) unsigned char bytes[];
  return bytes;
}

LOCKSTEP_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// 2 to the x, to about 22 bits. Results below 2^-126 become zero.
LOCKSTEP_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Two neighbouring bf16, each rounded to the nearest even.
LOCKSTEP_DEVICE uint32_t pack(float first, float second) {
  uint32_t word = 0;
  LOCKSTEP_SM80("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
  return word;
}

// ---- Copies from global to shared memory that run in the background

// Starts to copy 16 aligned bytes. Unless they exist, nothing is read and zeros are written.
LOCKSTEP_DEVICE void start_copy(void* to, const void* from, bool exists) {
  LOCKSTEP_SM80(
      "{ .reg .pred skip; setp.eq.u32 skip, %2, 0;"
      "  cp.async.cg.shared.global [%0], [%1], 16, skip; }" ::"r"(shared_address(to)),
      "l"(from), "r"(uint32_t{exists}) : "memory");
}

// Closes a group of copies, which may be empty.
LOCKSTEP_DEVICE void commit_copies() { LOCKSTEP_SM80("cp.async.commit_group;" :: : "memory"); }

// Waits for all but the newest kLeft groups of this thread. Other threads need a barrier as well.
template <int kLeft>
LOCKSTEP_DEVICE void wait_for_copies() {
  LOCKSTEP_SM80("cp.async.wait_group %0;" ::"n"(kLeft) : "memory");
}

// ---- Products by one warp

// Loads four squares from shared memory. Lane i names the 16 bytes of row i % 8 of square i / 8.
LOCKSTEP_DEVICE MmaOperand load_squares(const BFloat16* row) {
  MmaOperand m{};
  LOCKSTEP_SM80(
      "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(m.word[0]),
      "=r"(m.word[1]), "=r"(m.word[2]), "=r"(m.word[3]) : "r"(shared_address(row)) : "memory");
  return m;
}

// The same, but each square is transposed.
LOCKSTEP_DEVICE MmaOperand load_squares_transposed(const BFloat16* row) {
  MmaOperand m{};
  LOCKSTEP_SM80(
      "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(m.word[0]),
      "=r"(m.word[1]), "=r"(m.word[2]), "=r"(m.word[3]) : "r"(shared_address(row)) : "memory");
  return m;
}

// sums += a b', where b is 8 by 16: a left and a right square.
LOCKSTEP_DEVICE void mma(MmaSums& sums, const MmaOperand& a, uint32_t b_left, uint32_t b_right) {
  LOCKSTEP_SM80(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(sums.value[0]),
      "+f"(sums.value[1]), "+f"(sums.value[2]), "+f"(sums.value[3]) : "r"(a.word[0]),
      "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b_left), "r"(b_right));
}

}  // namespace lockstep::kernels::cuda

#endif
