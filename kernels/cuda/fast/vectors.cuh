#pragma once

#include <cfloat>

#include "lockstep/kernels/cuda/fast/instructions.cuh"

// An array stays in registers only if every index into it is known to the compiler.
#define LOCKSTEP_UNROLL _Pragma("unroll")

// Neighbouring elements that a thread moves with one aligned load or store.
namespace lockstep::kernels::cuda {

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

LOCKSTEP_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2E); }

template <class T, int N>
struct Vector;

template <int N>
struct alignas(N < 4 ? 4 * N : 16) Vector<float, N> {
  float value[N];

  LOCKSTEP_DEVICE float& operator[](int i) { return value[i]; }
  LOCKSTEP_DEVICE float operator[](int i) const { return value[i]; }
  LOCKSTEP_DEVICE Vector operator+(Vector other) const {
    LOCKSTEP_UNROLL
    for (int i = 0; i < N; ++i) other[i] = value[i] + other[i];
    return other;
  }
};

template <int N>
struct alignas(2 * N) Vector<BFloat16, N> {
  uint32_t word[N / 2];

  LOCKSTEP_DEVICE float operator[](int i) const {
    return __uint_as_float(i % 2 == 0 ? word[i / 2] << 16 : word[i / 2] & 0xFFFF0000);
  }
};

template <int N>
using Floats = Vector<float, N>;
template <int N>
using Halves = Vector<BFloat16, N>;

template <int N>
LOCKSTEP_DEVICE Halves<N> to_halves(const Floats<N>& values) {
  Halves<N> halves;
  LOCKSTEP_UNROLL
  for (int i = 0; i < N; i += 2) halves.word[i / 2] = pack(values[i], values[i + 1]);
  return halves;
}

// Zeros if it does not exist.
template <int N, class T>
LOCKSTEP_DEVICE Vector<T, N> read_vector(const T* data, int64_t offset, bool exists = true) {
  Vector<T, N> vector{};
  if (exists) vector = *reinterpret_cast<const Vector<T, N>*>(data + offset);
  return vector;
}

template <class T, int N>
LOCKSTEP_DEVICE void write_vector(T* data, int64_t offset, const Vector<T, N>& vector) {
  store_whole(data + offset, vector);
}

}  // namespace lockstep::kernels::cuda
