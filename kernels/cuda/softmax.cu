// Softmax and cross-entropy. The loss reads the logits once, and never stores probabilities.
#include "lockstep/kernels/cuda/launch.cuh"

namespace lockstep::kernels::cuda {
namespace {

struct Normalizer {
  float top;  // The row's maximum.
  float sum;  // Of exp(x - top).
};

// One pass: a thread rescales its sum whenever its maximum grows.
LOCKSTEP_DEVICE Normalizer normalizer_of(const float* row, int64_t width, Team team) {
  float top = -INFINITY;
  RunningSum sum{0};
  for (const int64_t column : team.quads(width)) {
    const Quad<float> x = load(row + column, width - column, -INFINITY);
    const float new_top = fmaxf(fmaxf(top, fmaxf(x[0], x[1])), fmaxf(x[2], x[3]));
    const float base = new_top == -INFINITY ? 0 : new_top;
    const float shrink = expf(top - base);
    sum = {sum.value * shrink, sum.lost * shrink};
    sum.take((expf(x[0] - base) + expf(x[1] - base)) + (expf(x[2] - base) + expf(x[3] - base)));
    top = new_top;
  }
  const float row_top = team.reduce<op::Max>(top);
  return {row_top, team.reduce<op::Add>(sum.value * expf(top - row_top))};
}

LOCKSTEP_KERNEL softmax_kernel(Rows rows, Team team, bool logarithm, const float* x, float* y) {
  for (const int64_t row : jobs(rows.count, team.size)) {
    const int64_t start = row * rows.width;
    const Normalizer found = normalizer_of(x + start, rows.width, team);
    const float log_sum = logf(found.sum), inverse_sum = 1 / found.sum;
    for (const int64_t column : team.quads(rows.width)) {
      Quad<float> quad = load(x + start + column, rows.width - column);
      for (int i = 0; i < 4; ++i) {
        const float shifted = quad[i] - found.top;
        quad[i] = logarithm ? shifted - log_sum : expf(shifted) * inverse_sum;
      }
      store(y + start + column, rows.width - column, quad);
    }
  }
}

void softmax(const Context& context, Rows rows, bool logarithm, const float* x, float* y) {
  const Team team = Team::for_length(rows.width);
  launch(context, rows.count * team.size, softmax_kernel, rows, team, logarithm, x, y);
}

LOCKSTEP_KERNEL softmax_backward_kernel(Rows rows, Team team, bool logarithm, const float* y,
                                        const float* dy, Output dx) {
  for (const int64_t row : jobs(rows.count, team.size)) {
    const int64_t start = row * rows.width;
    RunningSum own{0};
    for (const int64_t column : team.quads(rows.width)) {
      const int64_t at = start + column, left = rows.width - column;
      const Quad<float> out = load(y + at, left), seed = load(dy + at, left);
      for (int i = 0; i < 4; ++i) own.take(logarithm ? seed[i] : seed[i] * out[i]);
    }
    const float sum = team.reduce<op::Add>(own.value);
    for (const int64_t column : team.quads(rows.width)) {
      const int64_t at = start + column, left = rows.width - column;
      const Quad<float> out = load(y + at, left);
      Quad<float> quad = load(dy + at, left);
      for (int i = 0; i < 4; ++i) {
        quad[i] = logarithm ? quad[i] - expf(out[i]) * sum : out[i] * (quad[i] - sum);
      }
      store(dx, at, left, quad);
    }
  }
}

void softmax_backward(const Context& context, Rows rows, bool logarithm, const float* y,
                      const float* dy, Output dx) {
  const Team team = Team::for_length(rows.width);
  launch(context, rows.count * team.size, softmax_backward_kernel, rows, team, logarithm, y, dy,
         dx);
}

LOCKSTEP_DEVICE bool label_counts(int64_t label, int64_t ignore_index, int64_t classes) {
  return label != ignore_index && label >= 0 && label < classes;
}

LOCKSTEP_KERNEL cross_entropy_kernel(Rows rows, Team team, const float* logits,
                                     const int64_t* labels, int64_t ignore_index, float* losses,
                                     float* counted, float* log_sum_exp, IndexFault* fault) {
  for (const int64_t row : jobs(rows.count, team.size)) {
    const float* x = logits + row * rows.width;
    const Normalizer found = normalizer_of(x, rows.width, team);
    if (team.member() != 0) continue;
    const int64_t label = labels[row];
    const bool counts = label_counts(label, ignore_index, rows.width);
    if (!counts && label != ignore_index) note_fault(fault, IndexFault::label, label, rows.width);
    const float log_sum = logf(found.sum);
    losses[row] = counts ? log_sum - (x[label] - found.top) : 0;
    counted[row] = counts ? 1 : 0;
    log_sum_exp[row] = found.top;
    log_sum_exp[rows.count + row] = log_sum;
  }
}

void cross_entropy(const Context& context, Rows rows, const float* logits, const int64_t* labels,
                   int64_t ignore_index, float* losses, float* counted, float* log_sum_exp) {
  const Team team = Team::for_length(rows.width);
  launch(context, rows.count * team.size, cross_entropy_kernel, rows, team, logits, labels,
         ignore_index, losses, counted, log_sum_exp, context.fault);
}

LOCKSTEP_KERNEL cross_entropy_backward_kernel(Rows rows, const float* logits, const int64_t* labels,
                                              int64_t ignore_index, const float* log_sum_exp,
                                              const float* dloss, int64_t dloss_stride,
                                              Output dlogits) {
  for (const int64_t n : jobs(quad_count(rows))) {
    const QuadPlace at = place_quad(rows, n);
    const int64_t label = labels[at.row];
    Quad<float> quad{};
    if (label_counts(label, ignore_index, rows.width)) {
      const float seed = dloss[at.row * dloss_stride];
      const float top = log_sum_exp[at.row], log_sum = log_sum_exp[rows.count + at.row];
      quad = load(logits + at.offset, at.left);
      for (int i = 0; i < 4; ++i) {
        quad[i] = (expf(quad[i] - top - log_sum) - (at.column + i == label ? 1.f : 0.f)) * seed;
      }
    }
    store(dlogits, at.offset, at.left, quad);
  }
}

void cross_entropy_backward(const Context& context, Rows rows, const float* logits,
                            const int64_t* labels, int64_t ignore_index, const float* log_sum_exp,
                            const float* dloss, int64_t dloss_stride, Output dlogits) {
  launch(context, quad_count(rows), cross_entropy_backward_kernel, rows, logits, labels,
         ignore_index, log_sum_exp, dloss, dloss_stride, dlogits);
}

}  // namespace

void add_softmax(Table& table) {
  table.softmax = softmax;
  table.softmax_backward = softmax_backward;
  table.cross_entropy = cross_entropy;
  table.cross_entropy_backward = cross_entropy_backward;
}

}  // namespace lockstep::kernels::cuda
