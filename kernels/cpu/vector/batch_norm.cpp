// BatchNorm, with the residual sum and the ReLU after it. The work comes in tiles, each one channel
// of one group. Only the first pass over a tile reads memory: the later ones find it in the cache.
#include "lockstep/kernels/detail/batch_norm.h"

#include "lockstep/kernels/cpu/vector/simd.h"

namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {
namespace {

// The rows of a group, from a channel on. A value "of the tile" is a vector.
struct NormTile {
  int64_t start, rows, stride;
  int64_t channel, moment;  // Places in [channels] and in [groups, channels].
  float values;             // For each channel.
};

// One channel, with vectors along its pixels. A value of the tile is the same in all lanes.
struct PlaneTile : NormTile {
  int64_t pixels;

  LOCKSTEP_INLINE Vec get(const float* from) const { return Vec(*from); }
  LOCKSTEP_INLINE void set(float* to, Vec x) const { Tail{1}.set(to, x); }
  template <class Body>
  LOCKSTEP_INLINE void each(const Body& body) const {
    for (int64_t row = 0, at = start; row < rows; ++row, at += stride)
      each_vector(pixels, [&](int64_t i, auto lanes) LOCKSTEP_LOOP { body(at + i, lanes); });
  }
  template <class Term>
  LOCKSTEP_INLINE Vec sum(const Term& term) const {
    double total = 0;
    for (int64_t row = 0, at = start; row < rows; ++row, at += stride) {
      total += sum_over(pixels,
                        [&](int64_t i, auto lanes) LOCKSTEP_LOOP { return term(at + i, lanes); });
    }
    return Vec(static_cast<float>(total));
  }
};

// Where a channel is one pixel: a channel in each lane.
template <class Lanes>
struct ColumnTile : NormTile {
  Lanes lanes;

  LOCKSTEP_INLINE Vec get(const float* from) const { return lanes.get(from); }
  LOCKSTEP_INLINE void set(float* to, Vec x) const { lanes.set(to, x); }
  template <class Body>
  LOCKSTEP_INLINE void each(const Body& body) const {
    for (int64_t row = 0; row < rows; ++row) body(start + row * stride, lanes);
  }
  template <class Term>
  LOCKSTEP_INLINE Vec sum(const Term& term) const {
    constexpr int64_t kBlock = 128;  // Two levels keep the error of a long sum down.
    Vec total(0.f);
    for (int64_t first = 0; first < rows; first += kBlock) {
      Vec block(0.f);
      for (int64_t row = first; row < lesser(first + kBlock, rows); ++row)
        block = block + term(start + row * stride, lanes);
      total = total + block;
    }
    return total;
  }
};

template <class Body>
void each_norm_tile(const BatchNorm& norm, const Body& body) {
  const int64_t width = norm.pixels == 1 ? kLanes : 1, across = divide_up(norm.channels, width);
  const int64_t stride = norm.channels * norm.pixels;
  each_row(norm.groups() * across, 2 * norm.group * norm.pixels * width, [&](int64_t job) {
    const int64_t run = job / across, channel = job % across * width, rows = norm.rows_in(run);
    const NormTile tile{run * norm.group * stride + channel * norm.pixels,
                        rows,
                        stride,
                        channel,
                        run * norm.channels + channel,
                        static_cast<float>(rows * norm.pixels)};
    if (norm.pixels > 1) return body(PlaneTile{tile, norm.pixels});
    if (channel + kLanes <= norm.channels) return body(ColumnTile<Whole>{tile, {}});
    body(ColumnTile<Tail>{tile, {norm.channels - channel}});
  });
}

template <class Tile>
LOCKSTEP_INLINE Vec inverse_std_of(const BatchNorm& norm, const Tile& tile) {
  return Vec(1.f) / sqrt_of(tile.get(norm.variance + tile.moment) + Vec(norm.eps));
}

template <class Tile>
LOCKSTEP_INLINE Vec of_channel(const Tile& tile, const float* values, float absent) {
  return values != nullptr ? tile.get(values + tile.channel) : Vec(absent);
}

// Summing from the first value makes the mean of a constant channel exact.
template <class Tile>
LOCKSTEP_INLINE void find_moments(const BatchNorm& norm, const Tile& tile, const float* x) {
  const Vec origin = tile.get(x + tile.start), values(tile.values);
  const Vec offsets =
      tile.sum([&](int64_t at, auto lanes) LOCKSTEP_LOOP { return lanes.get(x + at) - origin; });
  const Vec mean = origin + offsets / values;
  const Vec squares = tile.sum([&](int64_t at, auto lanes) LOCKSTEP_LOOP {
    const Vec centred = lanes.get(x + at) - mean;
    return centred * centred;
  });
  tile.set(norm.mean + tile.moment, mean);
  tile.set(norm.variance + tile.moment, squares / values);
}

void batch_norm(const Context&, const BatchNorm& norm, const float* x, const float* residual,
                float* y) {
  each_norm_tile(norm, [&norm, x, residual, y](const auto& tile) {
    if (!norm.is_fixed) find_moments(norm, tile, x);
    const bool has_relu = norm.activation == Activation::relu;
    const Vec mean = tile.get(norm.mean + tile.moment), bias = of_channel(tile, norm.bias, 0);
    const Vec scale = inverse_std_of(norm, tile) * of_channel(tile, norm.weight, 1);
    tile.each([=](int64_t at, auto lanes) LOCKSTEP_LOOP {
      Vec value = (lanes.get(x + at) - mean) * scale + bias;
      if (residual != nullptr) value = value + lanes.get(residual + at);
      lanes.set(y + at, has_relu ? op::Relu::value(value, 0) : value);
    });
  });
  if (norm.sums == nullptr) return;
  for (int64_t channel = 0; channel < norm.channels; ++channel) norm.add_to_sums(channel);
}

void batch_norm_backward(const Context&, const BatchNorm& norm, const float* x, const float* y,
                         const float* dy, float* dweights, float* dbiases, Output dx,
                         Output dresidual) {
  each_norm_tile(norm, [=, &norm](const auto& tile) {
    const bool has_relu = norm.activation == Activation::relu;
    const Vec mean = tile.get(norm.mean + tile.moment), inverse_std = inverse_std_of(norm, tile);
    const auto gradient = [=](int64_t at, auto lanes) LOCKSTEP_LOOP {
      const Vec given = lanes.get(dy + at);
      return has_relu ? op::Relu::gradient(given, lanes.get(y + at), 0) : given;
    };
    const Vec dbias = tile.sum(gradient);
    const Vec dweight = inverse_std * tile.sum([=](int64_t at, auto lanes) LOCKSTEP_LOOP {
      return gradient(at, lanes) * (lanes.get(x + at) - mean);
    });
    tile.set(dweights + tile.moment, dweight);
    tile.set(dbiases + tile.moment, dbias);

    const Vec scale = inverse_std * of_channel(tile, norm.weight, 1), values(tile.values);
    const Vec shift = norm.is_fixed ? Vec(0.f) : dbias / values;
    const Vec slope = norm.is_fixed ? Vec(0.f) : dweight * inverse_std / values;
    tile.each([=](int64_t at, auto lanes) LOCKSTEP_LOOP {
      const Vec own = gradient(at, lanes);
      if (dresidual.data != nullptr) put(dresidual, at, lanes, own);
      if (dx.data != nullptr)
        put(dx, at, lanes, (own - shift - (lanes.get(x + at) - mean) * slope) * scale);
    });
  });
}

void running_average(const Context&, const RunningAverage& average) {
  for (int64_t channel = 0; channel < average.channels; ++channel) average.move(channel);
  average.count();
}

}  // namespace

void add_batch_norm_kernels(Table& table) {
  table.batch_norm = batch_norm;
  table.batch_norm_backward = batch_norm_backward;
  table.running_average = running_average;
}

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
