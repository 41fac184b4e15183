#pragma once

// Arithmetic that gives the same bits on every processor, with every C library.
//
// The standard fixes the results of + - * /, sqrt and rounding, but not those of <cmath>'s other
// functions. Use these in their place for numbers that an exact run depends on, as in a schedule.
// They are within 0.51 units in the last place, and several times as slow as the C library's.
namespace lockstep::portable {

double exp(double x);
double log(double x);
double pow(double x, double exponent);
double sin(double x);
double cos(double x);
double erfc(double x);  // To a relative error of 1e-14.

// While one lives, ops give the same bits on every CPU, and each rank uses the best vector code
// that it has. It slows only an x86 processor without AVX2, which must emulate fused multiply-adds.
// A Trainer in exact mode holds one. Hold another for what a program computes before that.
class KernelScope {
 public:
  KernelScope();
  ~KernelScope();
  KernelScope(const KernelScope&) = delete;
  KernelScope& operator=(const KernelScope&) = delete;
};

}  // namespace lockstep::portable
