#pragma once

#include <math.h>

#include "lockstep/kernels/detail/scalar.h"

// Elementwise ops, each written once for both back ends. To add one, write its functor and put it
// in its list. T is a scalar on the GPU and a vector on the CPU, so functors do not branch: they
// use operators, `select` and the functions below, which the CPU's simd.h overloads for vectors.
namespace lockstep::kernels {

template <class T>
LOCKSTEP_INLINE T select(bool condition, T yes, T no) {
  return condition ? yes : no;
}
template <class T>
LOCKSTEP_INLINE auto is_number(T x) {
  return x == x;  // NOLINT(misc-redundant-expression): false for NaN.
}
// What dropout leaves of a value: zero, but NaN if it was not finite, so that none is hidden.
template <class T>
LOCKSTEP_INLINE T dropped(T x) {
  return x - x;  // NOLINT(misc-redundant-expression)
}
LOCKSTEP_INLINE float exp_of(float x) { return expf(x); }
LOCKSTEP_INLINE float log_of(float x) { return logf(x); }
LOCKSTEP_INLINE float log1p_of(float x) { return log1pf(x); }
LOCKSTEP_INLINE float sqrt_of(float x) { return sqrtf(x); }
LOCKSTEP_INLINE float abs_of(float x) { return fabsf(x); }
LOCKSTEP_INLINE float sin_of(float x) { return sinf(x); }
LOCKSTEP_INLINE float cos_of(float x) { return cosf(x); }
LOCKSTEP_INLINE float tanh_of(float x) { return tanhf(x); }
LOCKSTEP_INLINE float pow_of(float x, float exponent) { return powf(x, exponent); }
LOCKSTEP_INLINE float erf_of(float x) { return erff(x); }

// A list of functors. An op is known at run time by its position in its list.
template <class... Ops>
struct OpList {
  enum class Id : uint8_t {};

  template <class Op>
  static constexpr Id id = [] {
    uint8_t position = 0;
    (void)((std::is_same_v<Op, Ops> || (++position, false)) || ...);
    return Id{position};
  }();

  // Calls `body` with the functor that has this id.
  template <class Body>
  static void visit(Id wanted, Body&& body) {
    (void)((wanted == id<Ops> && (body(Ops{}), true)) || ...);
  }
};

namespace op {

// A unary functor has a `value` and a `gradient`. The gradient is given `dy` and either the output
// (if kKeepsOutput) or the input, so that the graph holds only one of them. `p` is the op's
// parameter, if it has one.
#define LOCKSTEP_FUNCTION \
  template <class T>      \
  static LOCKSTEP_INLINE T

struct Exp {
  static constexpr bool kKeepsOutput = true;
  LOCKSTEP_FUNCTION value(T x, float) { return exp_of(x); }
  LOCKSTEP_FUNCTION gradient(T dy, T y, float) { return dy * y; }
};

struct Log {
  static constexpr bool kKeepsOutput = false;
  LOCKSTEP_FUNCTION value(T x, float) { return log_of(x); }
  LOCKSTEP_FUNCTION gradient(T dy, T x, float) { return dy / x; }
};

struct Sqrt {
  static constexpr bool kKeepsOutput = true;
  LOCKSTEP_FUNCTION value(T x, float) { return sqrt_of(x); }
  LOCKSTEP_FUNCTION gradient(T dy, T y, float) { return dy / (y + y); }
};

struct Pow {
  static constexpr bool kKeepsOutput = false;
  LOCKSTEP_FUNCTION value(T x, float p) { return p == 2 ? x * x : pow_of(x, p); }
  LOCKSTEP_FUNCTION gradient(T dy, T x, float p) {
    return p == 0 ? T(0.f) : dy * T(p) * (p == 2 ? x : pow_of(x, p - 1));
  }
};

struct Abs {
  static constexpr bool kKeepsOutput = false;
  LOCKSTEP_FUNCTION value(T x, float) { return abs_of(x); }
  LOCKSTEP_FUNCTION gradient(T dy, T x, float) {
    return select(x < T(0.f), -dy, select(T(0.f) < x, dy, T(0.f)));
  }
};

struct Sin {
  static constexpr bool kKeepsOutput = false;
  LOCKSTEP_FUNCTION value(T x, float) { return sin_of(x); }
  LOCKSTEP_FUNCTION gradient(T dy, T x, float) { return dy * cos_of(x); }
};

struct Cos {
  static constexpr bool kKeepsOutput = false;
  LOCKSTEP_FUNCTION value(T x, float) { return cos_of(x); }
  LOCKSTEP_FUNCTION gradient(T dy, T x, float) { return -dy * sin_of(x); }
};

// NaN passes through, so that a broken step is seen.
struct Relu {
  static constexpr bool kKeepsOutput = true;
  LOCKSTEP_FUNCTION value(T x, float) { return select(x < T(0.f), T(0.f), x); }
  LOCKSTEP_FUNCTION gradient(T dy, T y, float) { return select(y <= T(0.f), T(0.f), dy); }
};

struct Tanh {
  static constexpr bool kKeepsOutput = true;
  LOCKSTEP_FUNCTION value(T x, float) { return tanh_of(x); }
  LOCKSTEP_FUNCTION gradient(T dy, T y, float) { return dy * (T(1.f) - y * y); }
};

struct Sigmoid {
  static constexpr bool kKeepsOutput = true;
  LOCKSTEP_FUNCTION value(T x, float) { return T(1.f) / (T(1.f) + exp_of(-x)); }
  LOCKSTEP_FUNCTION gradient(T dy, T y, float) { return dy * y * (T(1.f) - y); }
};

// log(1 + exp(x)), without overflow.
struct Softplus {
  static constexpr bool kKeepsOutput = false;
  LOCKSTEP_FUNCTION value(T x, float) { return Relu::value(x, 0) + log1p_of(exp_of(-abs_of(x))); }
  LOCKSTEP_FUNCTION gradient(T dy, T x, float) { return dy * Sigmoid::value(x, 0); }
};

struct Gelu {
  static constexpr bool kKeepsOutput = false;
  LOCKSTEP_FUNCTION cdf(T x) { return T(0.5f) + T(0.5f) * erf_of(x * T(0.70710678f)); }
  LOCKSTEP_FUNCTION value(T x, float) { return x * cdf(x); }
  LOCKSTEP_FUNCTION gradient(T dy, T x, float) {
    return dy * (cdf(x) + x * T(0.39894228f) * exp_of(T(-0.5f) * x * x));
  }
};

// GPT-2's GELU. (1 + tanh(u)) / 2 equals sigmoid(2u), which takes one exponential.
struct GeluTanh {
  static constexpr bool kKeepsOutput = false;
  static constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
  LOCKSTEP_FUNCTION gate(T x) { return Sigmoid::value(x * (T(kLinear) + T(kCubic) * x * x), 0); }
  LOCKSTEP_FUNCTION value(T x, float) { return x * gate(x); }
  LOCKSTEP_FUNCTION gradient(T dy, T x, float) {
    const T s = gate(x);
    return dy * (s + x * s * (T(1.f) - s) * (T(kLinear) + T(3 * kCubic) * x * x));
  }
};

// Binary functors work on every dtype. Max and Min pass NaN on.
struct Add {
  LOCKSTEP_FUNCTION value(T a, T b) { return a + b; }
};
struct Sub {
  LOCKSTEP_FUNCTION value(T a, T b) { return a - b; }
};
struct Mul {
  LOCKSTEP_FUNCTION value(T a, T b) { return a * b; }
};
struct Div {
  LOCKSTEP_FUNCTION value(T a, T b) { return a / b; }
};  // Only floats reach it.
struct Max {
  LOCKSTEP_FUNCTION value(T a, T b) { return select(a < b, b, select(is_number(b), a, b)); }
};
struct Min {
  LOCKSTEP_FUNCTION value(T a, T b) { return select(b < a, b, select(is_number(b), a, b)); }
};

#undef LOCKSTEP_FUNCTION

struct Equal {
  template <class T>
  static LOCKSTEP_INLINE bool value(T a, T b) {
    return a == b;
  }
};
struct NotEqual {
  template <class T>
  static LOCKSTEP_INLINE bool value(T a, T b) {
    return a != b;
  }
};
struct Less {
  template <class T>
  static LOCKSTEP_INLINE bool value(T a, T b) {
    return a < b;
  }
};
struct LessEqual {
  template <class T>
  static LOCKSTEP_INLINE bool value(T a, T b) {
    return a <= b;
  }
};

}  // namespace op

using UnaryOps = OpList<op::Exp, op::Log, op::Sqrt, op::Pow, op::Abs, op::Sin, op::Cos, op::Relu,
                        op::Tanh, op::Sigmoid, op::Softplus, op::Gelu, op::GeluTanh>;
using BinaryOps = OpList<op::Add, op::Sub, op::Mul, op::Div, op::Max, op::Min>;
using CompareOps = OpList<op::Equal, op::NotEqual, op::Less, op::LessEqual>;
using ReduceOps = OpList<op::Add, op::Max, op::Min>;

}  // namespace lockstep::kernels
