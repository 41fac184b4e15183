// Kernels that normalize each row: softmax, cross-entropy and layer norm.
#include "lockstep/kernels/cpu/vector/column_sums.h"
#include "lockstep/kernels/cpu/vector/softmax.h"

namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {
namespace {

constexpr int64_t kExpCost = 4;

void softmax(const Context&, Rows rows, bool logarithm, const float* x, float* y) {
  each_row(rows.count, kExpCost * rows.width, [&](int64_t row) {
    const float* in = x + row * rows.width;
    float* out = y + row * rows.width;
    const float top = row_max(in, rows.width);
    const float total = sum_of_exps(in, rows.width, top, logarithm ? nullptr : out);
    if (!logarithm) return scale_row(out, rows.width, 1 / total);
    const Vec log_total = log_of(Vec(total));
    each_vector(rows.width, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
      lanes.set(out + i, lanes.get(in + i) - Vec(top) - log_total);
    });
  });
}

void softmax_backward(const Context&, Rows rows, bool logarithm, const float* y, const float* dy,
                      Output dx) {
  each_row(rows.count, kExpCost * rows.width, [&](int64_t row) {
    const int64_t start = row * rows.width;
    const Vec total(sum_over(rows.width, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
      const Vec gradient = lanes.get(dy + start + i);
      return logarithm ? gradient : gradient * lanes.get(y + start + i);
    }));
    each_vector(rows.width, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
      const Vec out = lanes.get(y + start + i), gradient = lanes.get(dy + start + i);
      put(dx, start + i, lanes,
          logarithm ? gradient - exp_of(out) * total : out * (gradient - total));
    });
  });
}

void cross_entropy(const Context& context, Rows rows, const float* logits, const int64_t* labels,
                   int64_t ignore_index, float* losses, float* counted, float* log_sum_exp) {
  for (int64_t row = 0; row < rows.count; ++row) {
    const bool skipped = labels[row] == ignore_index ||
                         is_out_of_range(context, IndexFault::label, labels[row], rows.width);
    counted[row] = skipped ? 0 : 1;
    losses[row] = log_sum_exp[row] = log_sum_exp[rows.count + row] = 0;
  }
  each_row(rows.count, kExpCost * rows.width, [&](int64_t row) {
    if (counted[row] == 0) return;
    const float* in = logits + row * rows.width;
    const float top = row_max(in, rows.width);
    const float log_total = scalar_log(sum_of_exps(in, rows.width, top, nullptr));
    log_sum_exp[row] = top;
    log_sum_exp[rows.count + row] = log_total;
    losses[row] = log_total - (in[labels[row]] - top);
  });
}

void cross_entropy_backward(const Context&, Rows rows, const float* logits, const int64_t* labels,
                            int64_t ignore_index, const float* log_sum_exp, const float* dloss,
                            int64_t dloss_stride, Output dlogits) {
  each_row(rows.count, kExpCost * rows.width, [&](int64_t row) {
    const int64_t start = row * rows.width, label = labels[row];
    if (label == ignore_index || label < 0 || label >= rows.width) {
      if (!dlogits.accumulate) memset(dlogits.data + start, 0, rows.width * sizeof(float));
      return;
    }
    const float weight = dloss[row * dloss_stride];
    const Vec top(log_sum_exp[row]), log_total(log_sum_exp[rows.count + row]);
    each_vector(rows.width, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
      put(dlogits, start + i, lanes,
          Vec(weight) * exp_of(lanes.get(logits + start + i) - top - log_total));
    });
    dlogits.data[start + label] -= weight;
  });
}

// What is subtracted from a row before its mean is.
LOCKSTEP_INLINE Vec origin_of(const LayerNorm& norm, float first) {
  return Vec(norm.centres ? first : 0.f);
}

void layer_norm(const Context&, const LayerNorm& norm, const float* x, const float* residual,
                float* sum, float* y) {
  const int64_t width = norm.rows.width;
  const float *weight = norm.weight, *bias = norm.bias;
  each_row(norm.rows.count, 2 * width, [&](int64_t row) {
    const int64_t start = row * width;
    const Vec origin = origin_of(norm, residual != nullptr ? x[start] + residual[start] : x[start]);
    const float mean =
        !norm.centres ? 0 : sum_over(width, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
                              Vec value = lanes.get(x + start + i);
                              if (residual != nullptr)
                                lanes.set(sum + start + i,
                                          value = value + lanes.get(residual + start + i));
                              return value - origin;
                            }) / static_cast<float>(width);
    const float* in = (residual != nullptr ? sum : x) + start;
    const float squares = sum_over(width, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
      const Vec centred = lanes.get(in + i) - origin - Vec(mean);
      return centred * centred;
    });
    const float inverse_std = 1 / sqrtf(squares / static_cast<float>(width) + norm.eps);
    norm.mean[row] = mean;
    norm.inverse_std[row] = inverse_std;
    each_vector(width, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
      Vec value = (lanes.get(in + i) - origin - Vec(mean)) * Vec(inverse_std);
      if (weight != nullptr) value = value * lanes.get(weight + i);
      lanes.set(y + start + i, bias != nullptr ? value + lanes.get(bias + i) : value);
    });
  });
}

void layer_norm_input_gradient(const LayerNorm& norm, const float* x, const float* dy, Output dx) {
  const int64_t width = norm.rows.width;
  const float* weight = norm.weight;
  each_row(norm.rows.count, 2 * width, [&](int64_t row) {
    const int64_t start = row * width;
    const Vec origin = origin_of(norm, x[start]), mean(norm.mean[row]),
              inverse_std(norm.inverse_std[row]);
    const auto normalized = [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
      return (lanes.get(x + start + i) - origin - mean) * inverse_std;
    };
    const auto scaled = [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
      const Vec gradient = lanes.get(dy + start + i);
      return weight != nullptr ? gradient * lanes.get(weight + i) : gradient;
    };
    const Vec shift(norm.centres ? sum_over(width, scaled) / static_cast<float>(width) : 0.f);
    const Vec slope(
        sum_over(width, [&](int64_t i, auto lanes)
                            LOCKSTEP_LOOP { return scaled(i, lanes) * normalized(i, lanes); }) /
        static_cast<float>(width));
    each_vector(width, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
      put(dx, start + i, lanes,
          (scaled(i, lanes) - shift - normalized(i, lanes) * slope) * inverse_std);
    });
  });
}

void add_parameter_gradients(const LayerNorm& norm, const float* x, const float* dy, Block block,
                             Output dweight, Output dbias) {
  constexpr int64_t kRowsAtOnce = 8;
  const int64_t end = block.row + block.rows, width = norm.rows.width;
  for (int64_t first = block.row; first < greater(end, 1); first += kRowsAtOnce) {
    each_vector(block.columns, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
      Vec weight_sum(0.f), bias_sum(0.f);
      for (int64_t row = first; row < lesser(first + kRowsAtOnce, end); ++row) {
        const int64_t at = row * width + block.column + i;
        const Vec gradient = lanes.get(dy + at);
        const Vec centred =
            lanes.get(x + at) - origin_of(norm, x[row * width]) - Vec(norm.mean[row]);
        weight_sum = multiply_add(gradient, centred * Vec(norm.inverse_std[row]), weight_sum);
        bias_sum = bias_sum + gradient;
      }
      if (dweight.data != nullptr) put(dweight, i, lanes, weight_sum);
      if (dbias.data != nullptr) put(dbias, i, lanes, bias_sum);
    });
    dweight.accumulate = dbias.accumulate = true;
  }
}

// Threads take columns, so that the order of each sum follows from the shape.
void layer_norm_parameter_gradients(const LayerNorm& norm, const float* x, const float* dy,
                                    Output dweight, Output dbias) {
  each_stretch(norm.rows.width, norm.rows.count, [&](int64_t begin, int64_t columns) {
    sum_by_halves({0, norm.rows.count, begin, columns}, ColumnSums{dweight, dbias}.from(begin),
                  [&](Block block, ColumnSums sums) {
                    add_parameter_gradients(norm, x, dy, block, sums.first, sums.second);
                  });
  });
}

void layer_norm_backward(const Context&, const LayerNorm& norm, const float* x, const float* dy,
                         Output dx, Output dweight, Output dbias) {
  if (dweight.data != nullptr || dbias.data != nullptr)
    layer_norm_parameter_gradients(norm, x, dy, dweight, dbias);
  if (dx.data != nullptr) layer_norm_input_gradient(norm, x, dy, dx);
}

}  // namespace

void add_row_kernels(Table& table) {
  table.softmax = softmax;
  table.softmax_backward = softmax_backward;
  table.cross_entropy = cross_entropy;
  table.cross_entropy_backward = cross_entropy_backward;
  table.layer_norm = layer_norm;
  table.layer_norm_backward = layer_norm_backward;
}

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
