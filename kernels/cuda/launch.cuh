#pragma once

#include "lockstep/kernels/cuda/gate.h"
#include "lockstep/kernels/cuda/kernels.h"

// What all kernels are built from. Which thread adds which element follows from shapes and the size
// of the workspace, never from a pointer's alignment or the number of processors, so the bits
// repeat.
namespace lockstep::kernels::cuda {

constexpr int kWarp = 32;
constexpr int kThreads = 256;  // In every block but those of fast attention.
constexpr unsigned kAllLanes = 0xFFFFFFFF;

#define LOCKSTEP_KERNEL __global__ __launch_bounds__(kThreads) void
#define LOCKSTEP_DEVICE __device__ __forceinline__

LOCKSTEP_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
LOCKSTEP_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
LOCKSTEP_INLINE int64_t larger(int64_t a, int64_t b) { return a < b ? b : a; }

template <class... Parameters>
void launch_grid(const Context& context, dim3 grid, void (*kernel)(Parameters...),
                 std::type_identity_t<Parameters>... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = dim3(kThreads);
  config.stream = static_cast<cudaStream_t>(context.stream);
  LOCKSTEP_CUDA(cudaLaunchKernelEx, &config, kernel, arguments...);
}

// Starts that many threads, or as many as are useful.
template <class... Parameters>
void launch(const Context& context, int64_t threads, void (*kernel)(Parameters...),
            std::type_identity_t<Parameters>... arguments) {
  if (threads == 0) return;
  const auto blocks = static_cast<unsigned>(smaller(ceil_div(threads, kThreads), max_blocks()));
  launch_grid(context, dim3(blocks), kernel, arguments...);
}

// for (int64_t i : Steps{first, limit, stride})
struct Steps {
  int64_t at, limit, stride;

  LOCKSTEP_DEVICE Steps begin() const { return *this; }
  LOCKSTEP_DEVICE int64_t end() const { return limit; }
  LOCKSTEP_DEVICE bool operator!=(int64_t stop) const { return at < stop; }
  LOCKSTEP_DEVICE void operator++() { at += stride; }
  LOCKSTEP_DEVICE int64_t operator*() const { return at; }
};

// This thread's share of 0 to count - 1, when each job takes `team` neighbouring threads.
LOCKSTEP_DEVICE Steps jobs(int64_t count, int team = 1) {
  const int per_block = kThreads / team;
  return {int64_t{blockIdx.x} * per_block + threadIdx.x / team, count,
          int64_t{gridDim.x} * per_block};
}

// ---- Four elements at a time

template <class T>
struct alignas(4 * sizeof(T)) Quad {
  T value[4];

  LOCKSTEP_DEVICE T& operator[](int i) { return value[i]; }
  LOCKSTEP_DEVICE const T& operator[](int i) const { return value[i]; }
};

template <class T>
LOCKSTEP_DEVICE bool is_whole_quad(const T* at, int64_t left, int64_t stride) {
  return left >= 4 && stride == 1 && reinterpret_cast<uintptr_t>(at) % sizeof(Quad<T>) == 0;
}

// One vector load where that is possible. Of the four, only `left` exist; the rest get `filler`.
template <class T>
LOCKSTEP_DEVICE Quad<T> load(const T* at, int64_t left, T filler = {}, int64_t stride = 1) {
  if (is_whole_quad(at, left, stride)) return *reinterpret_cast<const Quad<T>*>(at);
  Quad<T> quad;
  for (int i = 0; i < 4; ++i) quad[i] = i < left ? at[i * stride] : filler;
  return quad;
}

// Through an intrinsic, since nvcc may split a plain assignment into scalar stores.
template <class Elements>
LOCKSTEP_DEVICE void store_whole(void* at, const Elements& elements) {
  if constexpr (sizeof elements == sizeof(uint4) || sizeof elements == sizeof(uint2)) {
    std::conditional_t<sizeof elements == sizeof(uint4), uint4, uint2> bits;
    memcpy(&bits, &elements, sizeof bits);
    __stwb(static_cast<decltype(bits)*>(at), bits);
  } else {
    *static_cast<Elements*>(at) = elements;
  }
}

template <class T>
LOCKSTEP_DEVICE void store(T* at, int64_t left, const Quad<T>& quad, int64_t stride = 1) {
  if (is_whole_quad(at, left, stride)) return store_whole(at, quad);
  for (int i = 0; i < 4; ++i) {
    if (i < left) at[i * stride] = quad[i];
  }
}

LOCKSTEP_DEVICE void store(Output out, int64_t offset, int64_t left, Quad<float> quad) {
  if (out.accumulate) {
    const Quad<float> old = load(out.data + offset, left);
    for (int i = 0; i < 4; ++i) quad[i] = old[i] + quad[i];
  }
  store(out.data + offset, left, quad);
}

template <class To, class From>
LOCKSTEP_DEVICE Quad<To> converted(const Quad<From>& from) {
  Quad<To> to;
  for (int i = 0; i < 4; ++i) to[i] = convert<To>(from[i]);
  return to;
}

LOCKSTEP_DEVICE void store(BFloat16* out, int64_t offset, int64_t left, const Quad<float>& quad) {
  store(out + offset, left, converted<BFloat16>(quad));
}

LOCKSTEP_DEVICE void store_one(Output out, int64_t offset, float value) {
  out.data[offset] = out.accumulate ? out.data[offset] + value : value;
}

// Where the n-th quad of a matrix lies, when each row starts a new quad.
struct QuadPlace {
  int64_t row, column, offset, left;
};

LOCKSTEP_INLINE int64_t quad_count(Rows rows) { return rows.count * ceil_div(rows.width, 4); }

LOCKSTEP_DEVICE QuadPlace place_quad(Rows rows, int64_t n) {
  const int64_t per_row = ceil_div(rows.width, 4), row = n / per_row;
  const int64_t column = (n - row * per_row) * 4;
  return {row, column, row * rows.width + column, rows.width - column};
}

// ---- Threads that work together

// Combines the values of `lanes` neighbouring lanes, and gives each the result. All 32 must call.
template <class Op, class T>
LOCKSTEP_DEVICE T warp_reduce(T value, int lanes = kWarp) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    uint32_t words[sizeof(T) / 4];
    memcpy(words, &value, sizeof value);
    for (uint32_t& word : words) word = __shfl_xor_sync(kAllLanes, word, distance);
    T other;
    memcpy(&other, words, sizeof other);
    value = Op::value(value, other);
  }
  return value;
}

// The threads that share a row: a warp, or for long rows a block.
struct Team {
  int size;

  static Team for_length(int64_t length) { return {length <= 1024 ? kWarp : kThreads}; }

  LOCKSTEP_DEVICE int member() const { return static_cast<int>(threadIdx.x) & (size - 1); }
  // The first column of each quad that this thread takes.
  LOCKSTEP_DEVICE Steps quads(int64_t width) const {
    return {int64_t{4} * member(), width, int64_t{4} * size};
  }

  template <class Op, class T>
  LOCKSTEP_DEVICE T reduce(T value) const {
    value = warp_reduce<Op>(value);
    if (size == kWarp) return value;
    __shared__ T of_warp[kThreads / kWarp];
    __syncthreads();  // The last result has been read.
    if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < kThreads / kWarp; ++warp) value = Op::value(value, of_warp[warp]);
    return value;
  }
};

// Two sums that travel together.
struct FloatPair {
  float first, second;

  LOCKSTEP_INLINE FloatPair operator+(FloatPair other) const {
    return {first + other.first, second + other.second};
  }
};

// One thread's part of a reduction.
template <class Op, class T>
struct Running {
  T value;

  LOCKSTEP_DEVICE void take(T term) { value = Op::value(value, term); }
};

// Kahan's sum: what rounding lost goes into the next term, so the error does not grow with the
// count. The kernels that use it wait for memory, not for arithmetic.
template <>
struct Running<op::Add, float> {
  float value, lost = 0;

  LOCKSTEP_DEVICE void take(float term) {
    const float before = value, whole = term + lost;
    value += whole;
    lost = fabsf(value) < INFINITY ? whole - (value - before) : 0;
  }
};
using RunningSum = Running<op::Add, float>;

template <>
struct Running<op::Add, FloatPair> {
  FloatPair value;
  RunningSum first{value.first}, second{value.second};

  LOCKSTEP_DEVICE void take(FloatPair terms) {
    first.take(terms.first);
    second.take(terms.second);
    value = {first.value, second.value};
  }
};

LOCKSTEP_DEVICE void note_fault(IndexFault* fault, IndexFault::Kind kind, int64_t index,
                                int64_t limit) {
  if (atomicCAS(&fault->kind, IndexFault::none, kind) != IndexFault::none) return;
  fault->index = index;
  fault->limit = limit;
}

}  // namespace lockstep::kernels::cuda
