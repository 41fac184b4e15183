#pragma once

#include "lockstep/kernels/cpu/parts.h"
#include "lockstep/kernels/cpu/threads.h"
#include "lockstep/kernels/cpu/vector/functions.h"

// Loops over vectors. Kernels here work on whole ones, counted from the start of a row and with a
// padded tail, so that no bit depends on where the data happens to lie. Nor may any depend on
// kLanes: sum along a row with sum_over.
//
// Everything in this folder must be in the variant's namespace or always inlined. That rules out
// the standard library's templates, of which the linker keeps one copy for all variants.
namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {

LOCKSTEP_INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
LOCKSTEP_INLINE int64_t greater(int64_t a, int64_t b) { return a < b ? b : a; }
LOCKSTEP_INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
LOCKSTEP_INLINE int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// Whole and Tail say which lanes of a vector are inside the row.
struct Whole {
  static constexpr int64_t count = kLanes;

  LOCKSTEP_INLINE Vec get(const float* from) const { return load(from); }
  LOCKSTEP_INLINE void set(float* to, Vec x) const { store(to, x); }
  // `x` inside the row, and `padding` beyond it.
  LOCKSTEP_INLINE Vec pad(Vec x, float) const { return x; }
};

struct Tail {
  int64_t count;  // Less than kLanes.

  LOCKSTEP_INLINE Mask inside() const {
    return Vec(packet::plset<Packet>(0.f)) < Vec(static_cast<float>(count));
  }
  LOCKSTEP_INLINE Vec pad(Vec x, float padding) const { return select(inside(), x, Vec(padding)); }

  // Zeros beyond the row.
  LOCKSTEP_INLINE Vec get(const float* from) const {
#if defined(__AVX512F__)
    return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1U << count) - 1), from);
#elif defined(__AVX2__)
    return _mm256_maskload_ps(from, _mm256_castps_si256(inside().lanes));
#else
    float values[kLanes] = {};
    copy(values, from);
    return load(values);
#endif
  }

  LOCKSTEP_INLINE void set(float* to, Vec x) const {
#if defined(__AVX512F__)
    _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1U << count) - 1), x.lanes);
#else
    float values[kLanes];
    store(values, x);
    copy(to, values);
#endif
  }

  // In pieces of fixed size: a call to memcpy would cost more than the arithmetic.
  LOCKSTEP_INLINE void copy(float* to, const float* from) const {
    int done = 0;
    LOCKSTEP_UNROLL for (int piece = kLanes / 2; piece > 0; piece /= 2) {
      if ((count & piece) == 0) continue;
      memcpy(to + done, from + done, piece * sizeof(float));
      done += piece;
    }
  }
};

// Calls body(i, lanes) for each vector of [0, count).
template <class Body>
LOCKSTEP_INLINE void each_vector(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, Whole{});
  if (i < count) body(i, Tail{count - i});
}

// The sum of term(i, lanes) over the vectors of [0, count). Short blocks are summed in f32 and the
// blocks in f64, so that the error does not grow with the length. In a block, element i goes to
// partial sum i % 32, however many vectors those take, and they are folded by halves.
template <class Term>
LOCKSTEP_INLINE float sum_over(int64_t count, const Term& term) {
  constexpr int64_t kBlock = 1024;
  constexpr int kSums = 32, kChains = kSums / kLanes;
  double total = 0;
  for (int64_t i = 0;;) {
    const int64_t end = lesser(i + kBlock, count);
    Vec chains[kChains];
    LOCKSTEP_UNROLL for (int c = 0; c < kChains; ++c) chains[c] = Vec(0.f);
    for (; i + kSums <= end; i += kSums) {
      LOCKSTEP_UNROLL for (int c = 0; c < kChains; ++c) chains[c] =
          chains[c] + term(i + c * kLanes, Whole{});
    }
    // The chains take turns at the front, to stay in registers. A rotation does not change the
    // fold.
    each_vector(end - i, [&](int64_t j, auto lanes) LOCKSTEP_LOOP {
      const Vec sum = chains[0] + lanes.pad(term(i + j, lanes), 0);
      LOCKSTEP_UNROLL for (int c = 1; c < kChains; ++c) chains[c - 1] = chains[c];
      chains[kChains - 1] = sum;
    });
    LOCKSTEP_UNROLL for (int half = kChains / 2; half > 0; half /= 2) {
      LOCKSTEP_UNROLL for (int c = 0; c < half; ++c) chains[c] = chains[c] + chains[c + half];
    }
    const float block = lane_sum(chains[0]);
    if (count <= kBlock) return block;
    total += block;
    if (end == count) return static_cast<float>(total);
  }
}

template <class Lanes>
LOCKSTEP_INLINE void put(Output out, int64_t i, Lanes lanes, Vec x) {
  lanes.set(out.data + i, out.accumulate ? lanes.get(out.data + i) + x : x);
}

// Calls body(row) for each row, in parallel.
template <class Body>
void each_row(int64_t count, int64_t cost, const Body& body) {
  parallel_for(count, cost, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
}

// Calls body(begin, count) on stretches of [0, count) that start at whole vectors, in parallel.
template <class Body>
void each_stretch(int64_t count, int64_t cost, const Body& body) {
  constexpr int64_t kCacheLine = 16;
  parallel_for(divide_up(count, kCacheLine), cost * kCacheLine, [&](int64_t begin, int64_t end) {
    body(begin * kCacheLine, lesser(end * kCacheLine, count) - begin * kCacheLine);
  });
}

void add_elementwise_kernels(Table& table);
void add_reduce_kernels(Table& table);
void add_gemm_kernel(Table& table);
void add_row_kernels(Table& table);
void add_attention_kernels(Table& table);
void add_transformer_kernels(Table& table);
void add_conv_kernels(Table& table);
void add_pool_kernels(Table& table);
void add_lstm_kernels(Table& table);
void add_batch_norm_kernels(Table& table);

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
