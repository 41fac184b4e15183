// Random numbers. The key is read on the device, so a replayed step draws new ones.
#include "lockstep/kernels/cuda/launch.cuh"
#include "lockstep/kernels/detail/noise.h"

namespace lockstep::kernels::cuda {
namespace {

LOCKSTEP_KERNEL noise_kernel(Noise noise, void* out) {
  const uint64_t key = derive_key(*noise.key, noise.site);
  for (const int64_t n : jobs(quad_count(noise.rows))) {
    const QuadPlace at = place_quad(noise.rows, n);
    draw_noise(noise, key, at.row, at.column, out);
  }
}

void noise(const Context& context, const Noise& noise, void* out) {
  launch(context, quad_count(noise.rows), noise_kernel, noise, out);
}

}  // namespace

void add_noise(Table& table) { table.noise = noise; }

}  // namespace lockstep::kernels::cuda
