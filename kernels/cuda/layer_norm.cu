// LayerNorm, with the residual sum before it. A thread takes the same quads of its row in every
// pass, so the later passes read its own writes, from the cache.
#include "lockstep/kernels/cuda/reduce.cuh"

namespace lockstep::kernels::cuda {
namespace {

LOCKSTEP_DEVICE Quad<float> load_or(const float* data, int64_t column, int64_t left, float absent) {
  return data != nullptr ? load(data + column, left)
                         : Quad<float>{{absent, absent, absent, absent}};
}

// What is subtracted from a row before its mean is.
LOCKSTEP_DEVICE float origin_of(const LayerNorm& norm, float first) {
  return norm.centres ? first : 0;
}

// Beyond the row, the quad gets zeros.
LOCKSTEP_DEVICE Quad<float> centred(Quad<float> x, int64_t left, float origin, float mean) {
  for (int i = 0; i < 4; ++i) x[i] = i < left ? x[i] - origin - mean : 0;
  return x;
}

LOCKSTEP_KERNEL layer_norm_kernel(LayerNorm norm, Team team, const float* x, const float* residual,
                                  float* sum, float* y) {
  const int64_t width = norm.rows.width;
  const float* input = residual != nullptr ? sum : x;
  for (const int64_t row : jobs(norm.rows.count, team.size)) {
    const int64_t start = row * width;
    const float origin =
        origin_of(norm, residual != nullptr ? x[start] + residual[start] : x[start]);
    RunningSum total{0};
    for (const int64_t column : team.quads(norm.centres ? width : 0)) {
      Quad<float> quad = load(x + start + column, width - column);
      if (residual != nullptr) {
        const Quad<float> added = load(residual + start + column, width - column);
        for (int i = 0; i < 4; ++i) quad[i] += added[i];
        store(sum + start + column, width - column, quad);
      }
      quad = centred(quad, width - column, origin, 0);
      total.take((quad[0] + quad[1]) + (quad[2] + quad[3]));
    }
    const float mean = team.reduce<op::Add>(total.value) / static_cast<float>(width);

    RunningSum squares{0};
    for (const int64_t column : team.quads(width)) {
      const int64_t left = width - column;
      const Quad<float> d = centred(load(input + start + column, left), left, origin, mean);
      squares.take((d[0] * d[0] + d[1] * d[1]) + (d[2] * d[2] + d[3] * d[3]));
    }
    const float variance = team.reduce<op::Add>(squares.value) / static_cast<float>(width);
    const float inverse_std = 1 / sqrtf(variance + norm.eps);
    if (team.member() == 0) {
      norm.mean[row] = mean;
      norm.inverse_std[row] = inverse_std;
    }

    for (const int64_t column : team.quads(width)) {
      const int64_t left = width - column;
      const Quad<float> weight = load_or(norm.weight, column, left, 1);
      const Quad<float> bias = load_or(norm.bias, column, left, 0);
      Quad<float> quad = centred(load(input + start + column, left), left, origin, mean);
      for (int i = 0; i < 4; ++i) quad[i] = quad[i] * inverse_std * weight[i] + bias[i];
      store(y + start + column, left, quad);
    }
  }
}

void layer_norm(const Context& context, const LayerNorm& norm, const float* x,
                const float* residual, float* sum, float* y) {
  const Team team = Team::for_length(norm.rows.width);
  launch(context, norm.rows.count * team.size, layer_norm_kernel, norm, team, x, residual, sum, y);
}

// The normalized input, and the gradient that reaches it.
struct NormalizedQuad {
  Quad<float> value, gradient;

  LOCKSTEP_DEVICE NormalizedQuad(const LayerNorm& norm, const float* x, const float* dy,
                                 int64_t row, int64_t column) {
    const int64_t at = row * norm.rows.width + column, left = norm.rows.width - column;
    const float mean = norm.mean[row], inverse_std = norm.inverse_std[row];
    const Quad<float> weight = load_or(norm.weight, column, left, 1);
    value = centred(load(x + at, left), left, origin_of(norm, x[at - column]), mean);
    gradient = load(dy + at, left);
    for (int i = 0; i < 4; ++i) {
      value[i] *= inverse_std;
      gradient[i] *= weight[i];
    }
  }
};

LOCKSTEP_KERNEL layer_norm_backward_kernel(LayerNorm norm, Team team, const float* x,
                                           const float* dy, Output dx) {
  const int64_t width = norm.rows.width;
  for (const int64_t row : jobs(norm.rows.count, team.size)) {
    Running<op::Add, FloatPair> own{{0, 0}};
    for (const int64_t column : team.quads(width)) {
      const NormalizedQuad quad(norm, x, dy, row, column);
      FloatPair terms{0, 0};
      for (int i = 0; i < 4; ++i) {
        terms = terms + FloatPair{quad.gradient[i], quad.gradient[i] * quad.value[i]};
      }
      own.take(terms);
    }
    const FloatPair sums = team.reduce<op::Add>(own.value);
    const float shift = norm.centres ? sums.first / static_cast<float>(width) : 0;
    const float slope = sums.second / static_cast<float>(width);
    const float inverse_std = norm.inverse_std[row];
    for (const int64_t column : team.quads(width)) {
      NormalizedQuad quad(norm, x, dy, row, column);
      for (int i = 0; i < 4; ++i) {
        quad.gradient[i] = (quad.gradient[i] - shift - quad.value[i] * slope) * inverse_std;
      }
      store(dx, row * width + column, width - column, quad.gradient);
    }
  }
}

struct ReadAffineGradients {
  LayerNorm norm;
  const float *x, *dy;

  LOCKSTEP_DEVICE FloatPair operator()(int64_t, int64_t row, int64_t column) const {
    const int64_t at = row * norm.rows.width + column;
    const float origin = origin_of(norm, x[at - column]);
    return {dy[at] * ((x[at] - origin - norm.mean[row]) * norm.inverse_std[row]), dy[at]};
  }
};

struct WriteAffineGradients {
  Output dweight, dbias;

  LOCKSTEP_DEVICE void operator()(int64_t column, FloatPair sums) const {
    if (dweight.data != nullptr) store_one(dweight, column, sums.first);
    if (dbias.data != nullptr) store_one(dbias, column, sums.second);
  }
};

void layer_norm_backward(const Context& context, const LayerNorm& norm, const float* x,
                         const float* dy, Output dx, Output dweight, Output dbias) {
  if (dweight.data != nullptr || dbias.data != nullptr) {
    reduce_along<op::Add>(context, {1, norm.rows.count, norm.rows.width}, FloatPair{0, 0},
                          ReadAffineGradients{norm, x, dy}, WriteAffineGradients{dweight, dbias});
  }
  if (dx.data == nullptr) return;
  const Team team = Team::for_length(norm.rows.width);
  launch(context, norm.rows.count * team.size, layer_norm_backward_kernel, norm, team, x, dy, dx);
}

}  // namespace

void add_layer_norm(Table& table) {
  table.layer_norm = layer_norm;
  table.layer_norm_backward = layer_norm_backward;
}

}  // namespace lockstep::kernels::cuda
