#include "lockstep/tensor/random.h"

#include <atomic>

#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/detail/noise.h"
#include "lockstep/tensor/detail/draw_log.h"
#include "lockstep/tensor/detail/own_stream.h"

namespace lockstep {
namespace {

std::atomic<uint64_t> own_seed{0}, own_stream{0}, own_position{0};

// Fills an f32 tensor four elements at a time. A tensor takes one draw from the generator, as the
// key of its own sequence.
template <class Transform>
Tensor draw_floats(const Shape& shape, Generator& generator, Transform transform) {
  Tensor result = empty(shape);
  float* out = result.data<float>();
  const int64_t count = result.numel();
  const uint64_t key = generator.next();
  for (int64_t i = 0; i < count; i += 4) {
    const kernels::RandomBlock block = kernels::philox(key, 0, i / 4);
    float values[4];
    for (int j = 0; j < 4; ++j) values[j] = kernels::unit_float(block.word[j]);
    transform(values);
    std::copy_n(values, std::min<int64_t>(4, count - i), out + i);
  }
  return result;
}

// Uniform in [0, bound), to within bound / 2^64.
uint64_t draw_below(uint64_t bound, Generator& generator) { return generator.next() % bound; }

}  // namespace

uint64_t Generator::next() {
  detail::DrawLog* const log = detail::draw_log.get();
  if (log != nullptr && log->position++ < log->values.size()) return log->values[log->position - 1];
  const kernels::RandomBlock block = kernels::philox(seed_, stream_, position_++);
  const uint64_t value = uint64_t{block.word[0]} << 32 | block.word[1];
  if (log != nullptr) log->values.push_back(value);
  return value;
}

Generator& default_generator() {
  static Generator generator;
  return generator;
}

void manual_seed(uint64_t seed) {
  default_generator() = Generator(seed);
  own_seed = seed;
  own_position = 0;
}

void detail::set_own_stream(uint64_t stream) { own_stream = stream; }
uint64_t detail::own_stream_number() { return own_stream; }

uint64_t detail::next_own_key() {
  return kernels::derive_key(kernels::derive_key(own_seed, own_stream), own_position++);
}

uint64_t detail::own_stream_position() { return own_position; }
void detail::seek_own_stream(uint64_t position) { own_position = position; }

Tensor rand(const Shape& shape, Generator& generator) {
  return draw_floats(shape, generator, [](float*) {});
}

Tensor randn(const Shape& shape, Generator& generator) {
  return draw_floats(shape, generator, [](float* values) { kernels::make_normal(values); });
}

Tensor randint(int64_t low, int64_t high, const Shape& shape, Generator& generator) {
  LOCKSTEP_REQUIRE(low < high, "randint: low ({}) must be less than high ({})", low, high);
  Tensor result = empty(shape, DType::i64);
  const auto start = static_cast<uint64_t>(low), range = static_cast<uint64_t>(high) - start;
  std::generate_n(result.data<int64_t>(), result.numel(),
                  [&] { return static_cast<int64_t>(start + draw_below(range, generator)); });
  return result;
}

Tensor randperm(int64_t count, Generator& generator) {
  Tensor result = arange(count);
  auto* order = result.data<int64_t>();
  for (int64_t i = count - 1; i > 0; --i) std::swap(order[i], order[draw_below(i + 1, generator)]);
  return result;
}

}  // namespace lockstep
