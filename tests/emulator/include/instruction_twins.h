#pragma once

// What each wrapper in kernels/cuda/fast/instructions.cuh does, which includes this file. Layouts
// are those of NVIDIA's PTX manual; the last bits of sums and of fast_exp2 are not a card's. A copy
// runs as late as the rules allow, and its target is NaN until then, so that a missing wait or
// barrier shows.
#include <cuda_runtime.h>

#include "lockstep/kernels/detail/scalar.h"

namespace emulator {

void* dynamic_shared_memory();
void start_copy(void* to, const void* from, bool exists);
void commit_copies();
void wait_for_copies(size_t left);
void load_squares(const void* row, bool transposed, uint32_t* words);
void mma(float* sums, const uint32_t* a, uint32_t b_left, uint32_t b_right);

}  // namespace emulator

namespace lockstep::kernels::cuda {

using emulator::commit_copies;
using emulator::dynamic_shared_memory;
using emulator::start_copy;

inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

inline uint32_t pack(float first, float second) {
  return convert<BFloat16>(first).bits | uint32_t{convert<BFloat16>(second).bits} << 16;
}

template <int kLeft>
void wait_for_copies() {
  emulator::wait_for_copies(kLeft);
}

inline MmaOperand load_squares(const BFloat16* row, bool transposed = false) {
  MmaOperand squares;
  emulator::load_squares(row, transposed, squares.word);
  return squares;
}

inline MmaOperand load_squares_transposed(const BFloat16* row) { return load_squares(row, true); }

inline void mma(MmaSums& sums, const MmaOperand& a, uint32_t b_left, uint32_t b_right) {
  emulator::mma(sums.value, a.word, b_left, b_right);
}

}  // namespace lockstep::kernels::cuda
