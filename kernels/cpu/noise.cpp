// Random numbers. Not among the vector kernels, so that all processors give the same bits.
#include "lockstep/kernels/detail/noise.h"

#include "lockstep/kernels/cpu/parts.h"
#include "lockstep/kernels/cpu/threads.h"

namespace lockstep::kernels::cpu {
namespace {

void noise(const Context&, const Noise& noise, void* out) {
  constexpr int64_t kQuadCost = 128;
  const uint64_t key = derive_key(*noise.key, noise.site);
  const int64_t per_row = (noise.rows.width + 3) / 4;
  parallel_for(noise.rows.count * per_row, kQuadCost, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) draw_noise(noise, key, n / per_row, n % per_row * 4, out);
  });
}

}  // namespace

void add_noise_kernel(Table& table) { table.noise = noise; }

}  // namespace lockstep::kernels::cpu
