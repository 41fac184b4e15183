#include "lockstep/kernels/cpu/vector/transpose.h"

namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {
namespace {

using Square = packet::PacketBlock<Packet, kLanes>;

LOCKSTEP_INLINE void transpose(Square& square) {
#ifdef __AVX512F__
  // Four perfect shuffles. Eigen's own takes three times as many instructions.
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  LOCKSTEP_UNROLL for (int round = 0; round < 4; ++round) {
    const Square before = square;
    LOCKSTEP_UNROLL for (int i = 0; i < 8; ++i) {
      square.packet[2 * i] = _mm512_permutex2var_ps(before.packet[i], low, before.packet[i + 8]);
      square.packet[2 * i + 1] =
          _mm512_permutex2var_ps(before.packet[i], high, before.packet[i + 8]);
    }
  }
#else
  packet::ptranspose(square);
#endif
}

// Turns one square, of which `rows` rows are read and `columns` written.
template <class Read, class Write>
LOCKSTEP_INLINE void turn(int64_t rows, int64_t columns, const Read& read, const Write& write) {
  Square square;
  LOCKSTEP_UNROLL for (int i = 0; i < kLanes; ++i) square.packet[i] =
      (i < rows ? read(i) : Vec(0.f)).lanes;
  transpose(square);
  LOCKSTEP_UNROLL for (int j = 0; j < kLanes; ++j) {
    if (j < columns) write(j, square.packet[j]);
  }
}

}  // namespace

[[gnu::flatten]] void transpose_padded(const float* from, int64_t from_step, int64_t rows,
                                       int64_t columns, float* to, int64_t to_step) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    each_vector(columns, [=](int64_t column, auto lanes) LOCKSTEP_LOOP {
      const float* in = from + row * from_step + column;
      float* out = to + column * to_step + row;
      turn(
          rows - row, lanes.count,
          [&](int i) LOCKSTEP_LOOP { return lanes.get(in + i * from_step); },
          [&](int j, Vec x) LOCKSTEP_LOOP { store(out + j * to_step, x); });
    });
  }
}

[[gnu::flatten]] void transpose_unpadded(const float* from, int64_t from_step, int64_t rows,
                                         int64_t columns, Output to, int64_t to_step) {
  for (int64_t column = 0; column < columns; column += kLanes) {
    each_vector(rows, [=](int64_t row, auto lanes) LOCKSTEP_LOOP {
      const float* in = from + row * from_step + column;
      turn(
          lanes.count, columns - column,
          [&](int i) LOCKSTEP_LOOP { return load(in + i * from_step); },
          [&](int j, Vec x) LOCKSTEP_LOOP {
            const int64_t at = (column + j) * to_step + row;
            // So many streams of writes are more than the processor follows by itself.
            LOCKSTEP_PREFETCH(to.data + at + 48, 1);
            put(to, at, lanes, x);
          });
    });
  }
}

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
