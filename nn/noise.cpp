#include "lockstep/nn/noise.h"

#include "lockstep/nn/detail/draws.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep {
namespace {

using kernels::Noise;
using nn::detail::next_noise;
using nn::detail::next_shared;

Tensor noise_of(const nn::detail::Draw& draw, const Shape& shape, Noise::Kind kind, int64_t low = 0,
                int64_t high = 0) {
  Tensor result = empty(shape, kind == Noise::integer ? DType::i64 : DType::f32, draw.key.device());
  if (result.numel() == 0) return result;
  kernels::run(result.device(), &kernels::Table::noise,
               {draw.rows, draw.key_data(), draw.site, draw.first_row, kind, low, high},
               result.raw_data());
  return result;
}

Tensor floats_like(const char* function, const Tensor& model, Noise::Kind kind) {
  Tensor values = noise_of(next_noise(function, model), model.shape(), kind);
  if (model.dtype() != DType::bf16) return values;
  // The largest bf16 below 1, since rounding must not reach it.
  if (kind == Noise::uniform)
    raw::binary_in_place<kernels::op::Min>(values, raw::scalar_like(values, 1 - 0x1p-8));
  return raw::to(values, DType::bf16);
}

void require_range(const char* function, int64_t low, int64_t high) {
  LOCKSTEP_REQUIRE(low < high, "{}: low ({}) must be less than high ({})", function, low, high);
}

// Whether a dtype holds every whole number of [low, high).
bool holds_range(DType dtype, int64_t low, int64_t high) {
  if (dtype == DType::i64) return true;
  if (dtype == DType::u8) return low >= 0 && high <= 256;
  const int64_t reach = int64_t{1} << (dtype == DType::i32 ? 31 : dtype == DType::f32 ? 24 : 8);
  return low >= -reach && high <= reach;
}

}  // namespace

Tensor nn::detail::uniform_like(const Tensor& model) {
  return floats_like("rand_like", model, Noise::uniform);
}

Tensor nn::detail::normal_like(const Tensor& model) {
  return floats_like("randn_like", model, Noise::normal);
}

Tensor nn::detail::integers_like(const Tensor& model, int64_t low, int64_t high) {
  require_range("randint_like", low, high);
  LOCKSTEP_REQUIRE(holds_range(model.dtype(), low, high),
                   "randint_like: {} cannot hold every whole number from {} to {}. Pass an i64 "
                   "tensor",
                   raw::describe(model), low, high - 1);
  const Draw draw = next_noise("randint_like", model);
  return raw::to(noise_of(draw, model.shape(), Noise::integer, low, high), model.dtype());
}

Tensor shared_rand(const Shape& shape, Device device) {
  return noise_of(next_shared(shape, device), shape, Noise::uniform);
}

Tensor shared_randn(const Shape& shape, Device device) {
  return noise_of(next_shared(shape, device), shape, Noise::normal);
}

Tensor shared_randint(int64_t low, int64_t high, const Shape& shape, Device device) {
  require_range("shared_randint", low, high);
  return noise_of(next_shared(shape, device), shape, Noise::integer, low, high);
}

}  // namespace lockstep
