// Max and average pooling, with a thread for each element that is written.
#include "lockstep/kernels/cuda/window.cuh"

namespace lockstep::kernels::cuda {
namespace {

LOCKSTEP_KERNEL pool_kernel(Windows windows, int64_t planes, bool average, const float* x, float* y,
                            int32_t* winners) {
  for (const int64_t n : jobs(planes * windows.outputs())) {
    const float* plane = x + n / windows.outputs() * windows.inputs();
    float result = average ? 0 : -INFINITY;
    int winner = -1;
    windows.for_inputs(static_cast<int>(n % windows.outputs()), [&](int, int input) {
      if (input < 0) return;
      const float value = plane[input];
      if (average) {
        result += value;
      } else if (winner < 0 || result < value || !is_number(value)) {
        result = value;
        winner = input;
      }
    });
    y[n] = average ? result / static_cast<float>(windows.taps()) : result;
    if (winners != nullptr) winners[n] = winner;
  }
}

void pool(const Context& context, const Pool& p, const float* x, float* y, int32_t* winners) {
  const Windows windows(p.y, p.x);
  launch(context, p.planes * windows.outputs(), pool_kernel, windows, p.planes, p.average, x, y,
         winners);
}

LOCKSTEP_KERNEL pool_backward_kernel(Windows windows, int64_t planes, bool average,
                                     const int32_t* winners, const float* dy, Output dx) {
  for (const int64_t n : jobs(planes * windows.inputs())) {
    const int64_t start = n / windows.inputs() * windows.outputs();
    const auto input = static_cast<int>(n % windows.inputs());
    float sum = 0;
    windows.for_outputs(input, [&](int, int output) {
      if (average || winners[start + output] == input) sum += dy[start + output];
    });
    store_one(dx, n, average ? sum / static_cast<float>(windows.taps()) : sum);
  }
}

void pool_backward(const Context& context, const Pool& p, const int32_t* winners, const float* dy,
                   Output dx) {
  const Windows windows(p.y, p.x);
  launch(context, p.planes * windows.inputs(), pool_backward_kernel, windows, p.planes, p.average,
         winners, dy, dx);
}

}  // namespace

void add_pool(Table& table) {
  table.pool = pool;
  table.pool_backward = pool_backward;
}

}  // namespace lockstep::kernels::cuda
