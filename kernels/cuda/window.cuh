#pragma once

#include "lockstep/kernels/cuda/launch.cuh"

namespace lockstep::kernels::cuda {

// An Axis in 32 bits, in which a GPU divides many times faster.
struct Window {
  int in, out, kernel, stride, padding, dilation;

  // The input position under `tap` of the window at `output`; -1 in the padding.
  LOCKSTEP_DEVICE int input(int output, int tap) const {
    const int position = output * stride - padding + tap * dilation;
    return position >= 0 && position < in ? position : -1;
  }

  // The window that has `tap` over `input`; -1 if there is none.
  LOCKSTEP_DEVICE int output(int input, int tap) const {
    const int start = input + padding - tap * dilation;
    const int position = stride == 1 ? start : start / stride;
    return start >= 0 && position * stride == start && position < out ? position : -1;
  }
};

struct Windows {
  Window y, x;

  Windows(const Axis& rows, const Axis& columns) : y(narrow(rows)), x(narrow(columns)) {
    const int64_t padded = (rows.in + 2 * rows.padding) * (columns.in + 2 * columns.padding);
    require_at_most(INT32_MAX, padded, "the number of pixels in a padded image");
  }

  LOCKSTEP_INLINE int inputs() const { return y.in * x.in; }
  LOCKSTEP_INLINE int outputs() const { return y.out * x.out; }
  LOCKSTEP_INLINE int taps() const { return y.kernel * x.kernel; }

  // visit(tap, input) for each tap of the window at `output`, with -1 for the padding.
  template <class Visit>
  LOCKSTEP_DEVICE void for_inputs(int output, Visit visit) const {
    const int row = output / x.out, column = output - row * x.out;
    for (int i = 0; i < y.kernel; ++i) {
      const int in_row = y.input(row, i);
      for (int j = 0; j < x.kernel; ++j) {
        const int in_column = x.input(column, j);
        visit(i * x.kernel + j, in_row < 0 || in_column < 0 ? -1 : in_row * x.in + in_column);
      }
    }
  }

  // visit(tap, output) for each window that covers `input`. Gathering so needs no atomics.
  template <class Visit>
  LOCKSTEP_DEVICE void for_outputs(int input, Visit visit) const {
    const int row = input / x.in, column = input - row * x.in;
    for (int i = 0; i < y.kernel; ++i) {
      const int out_row = y.output(row, i);
      if (out_row < 0) continue;
      for (int j = 0; j < x.kernel; ++j) {
        const int out_column = x.output(column, j);
        if (out_column >= 0) visit(i * x.kernel + j, out_row * x.out + out_column);
      }
    }
  }

 private:
  static Window narrow(const Axis& axis) {
    const auto part = [](int64_t size) { return static_cast<int>(smaller(size, INT32_MAX)); };
    return {part(axis.in),     part(axis.out),     part(axis.kernel),
            part(axis.stride), part(axis.padding), part(axis.dilation)};
  }
};

}  // namespace lockstep::kernels::cuda
