// Cross-entropy on padded bf16 logits, which are a language model's largest tensor. Forward reads
// them once, and backward may write their gradient over them.
#include "lockstep/kernels/cuda/fast/kernels.h"
#include "lockstep/kernels/cuda/fast/vectors.cuh"

namespace lockstep::kernels::cuda {
namespace {

LOCKSTEP_DEVICE Steps octets_of(Team team, int64_t width) {
  return {int64_t{8} * team.member(), width, int64_t{8} * team.size};
}

// The row's label, or -1 if the row does not count.
LOCKSTEP_DEVICE int64_t counted_label(const HalfLogits& logits, int64_t row) {
  const int64_t label = logits.labels[row];
  return label != logits.ignore_index && label >= 0 && label < logits.rows.width ? label : -1;
}

LOCKSTEP_KERNEL fast_cross_entropy_kernel(HalfLogits logits, Team team, float* losses,
                                          float* counted, IndexFault* fault) {
  const int64_t width = logits.rows.width;
  for (const int64_t row : jobs(logits.rows.count, team.size)) {
    const BFloat16* x = logits.data + row * logits.leading;
    float top = -FLT_MAX, sum = 0;  // Finite, or a masked class would give infinity - infinity.
#pragma unroll 2
    for (const int64_t column : octets_of(team, width)) {
      const Halves<8> stored = read_vector<8>(x, column);
      const auto left = static_cast<int>(smaller(width - column, 8));
      Floats<8> values;
      float new_top = top;
      LOCKSTEP_UNROLL
      for (int i = 0; i < 8; ++i) {
        values[i] = i < left ? stored[i] : -INFINITY;
        new_top = fmaxf(new_top, values[i]);
      }
      sum *= fast_exp(top - new_top);
      top = new_top;
      LOCKSTEP_UNROLL
      for (int i = 0; i < 8; ++i) sum += fast_exp(values[i] - top);
    }
    const float row_top = team.reduce<op::Max>(top);
    const float log_sum = logf(team.reduce<op::Add>(sum * fast_exp(top - row_top)));
    if (team.member() != 0) continue;
    const int64_t label = counted_label(logits, row);
    if (label < 0 && logits.labels[row] != logits.ignore_index)
      note_fault(fault, IndexFault::label, logits.labels[row], width);
    losses[row] = label < 0 ? 0 : log_sum - (convert<float>(x[label]) - row_top);
    counted[row] = label < 0 ? 0 : 1;
    logits.normalizers[row] = row_top;
    logits.normalizers[logits.rows.count + row] = log_sum;
  }
}

LOCKSTEP_KERNEL fast_cross_entropy_backward_kernel(HalfLogits logits, Team team, const float* dloss,
                                                   BFloat16* dlogits) {
  const int64_t width = logits.rows.width;
  for (const int64_t row : jobs(logits.rows.count, team.size)) {
    const int64_t label = counted_label(logits, row), classes = label < 0 ? 0 : width;
    const float top = logits.normalizers[row], seed = dloss[row];
    const float log_sum = logits.normalizers[logits.rows.count + row];
    for (const int64_t column : octets_of(team, padded_width(width))) {
      const int64_t at = row * logits.leading + column;
      const Halves<8> stored = read_vector<8>(logits.data, at, column < classes);
      const auto left = static_cast<int>(smaller(classes - column, 8));
      const auto hit = static_cast<int>(larger(smaller(label - column, 8), -1));
      Floats<8> gradient;
      LOCKSTEP_UNROLL
      for (int i = 0; i < 8; ++i) {
        const float probability = fast_exp(stored[i] - top - log_sum);
        gradient[i] = i < left ? (probability - (i == hit ? 1.f : 0.f)) * seed : 0;
      }
      write_vector(dlogits, at, to_halves(gradient));
    }
  }
}

void fast_cross_entropy(const Context& context, const HalfLogits& logits, float* losses,
                        float* counted) {
  const Team team = Team::for_length(logits.rows.width / 2);
  launch(context, logits.rows.count * team.size, fast_cross_entropy_kernel, logits, team, losses,
         counted, context.fault);
}

void fast_cross_entropy_backward(const Context& context, const HalfLogits& logits,
                                 const float* dloss, BFloat16* dlogits) {
  const Team team = Team::for_length(logits.rows.width / 2);
  launch(context, logits.rows.count * team.size, fast_cross_entropy_backward_kernel, logits, team,
         dloss, dlogits);
}

}  // namespace

void add_fast_cross_entropy(FastTable& table) {
  table.cross_entropy = fast_cross_entropy;
  table.cross_entropy_backward = fast_cross_entropy_backward;
}

}  // namespace lockstep::kernels::cuda
