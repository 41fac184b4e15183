// Attention, one head and a block of queries at a time. The scores of a block never leave the
// cache: the backward pass computes them again. A causal block stops at its last visible key.
#include "lockstep/kernels/cpu/vector/softmax.h"
#include "lockstep/kernels/cpu/vector/tiles.h"

namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {
namespace {

constexpr int64_t kQueryBlock = 8 * kTileRows;

class Head {
 public:
  Head(const Attention& shape, int64_t index)
      : shape_(shape),
        batch_(index / shape.heads),
        head_(index % shape.heads),
        tops_(shape.log_sum_exp + index * shape.queries),
        log_totals_(tops_ + shape.batch * shape.heads * shape.queries),
        // An odd number of cache lines, so that a column of scores spreads over the cache's sets.
        score_step_(round_up(shape.keys, 32) + 16) {
    const int64_t block = kQueryBlock * score_step_;
    const int64_t keys = round_up(shape.keys, kPanel) * round_up(shape.depth, kPanel);
    scores_ = scratch(Scratch::task, 2 * block + 3 * keys + packed_size(kQueryBlock, shape.depth));
    score_gradients_ = scores_ + block;
    for (int i = 0; i < 4; ++i) packed_[i] = scores_ + 2 * block + i * keys;
  }

  void forward() {
    const Panels keys = pack(matrix(shape_.k).transposed(), shape_.depth, shape_.keys, packed_[0]);
    const Panels values = pack(matrix(shape_.v), shape_.keys, shape_.depth, packed_[1]);
    for (int64_t first = 0; first < shape_.queries; first += kQueryBlock) {
      const int64_t rows = lesser(kQueryBlock, shape_.queries - first);
      const int64_t visible = score(first, rows, keys);
      for (int64_t i = 0; i < rows; ++i) {
        float* row = scores_ + i * score_step_;
        const int64_t count = keys_seen_by(first + i);
        const float top = row_max(row, count), shift = top == -kInfinity ? 0 : top;
        const float total = sum_of_exps(row, count, shift, row);
        if (total != 0) scale_row(row, count, 1 / total);
        tops_[first + i] = shift;
        // Infinity makes the backward pass find probabilities of zero too.
        log_totals_[first + i] = total != 0 ? scalar_log(total) : kInfinity;
        memset(row + count, 0, (visible - count) * sizeof(float));
      }
      multiply(rows, shape_.depth, visible, {scores_, score_step_, 1}, values,
               destination(shape_.out, first, false));
    }
  }

  void backward(Heads dout, Heads dq, Heads dk, Heads dv) {
    const int64_t depth = shape_.depth;
    const Panels keys_across = pack(matrix(shape_.k).transposed(), depth, shape_.keys, packed_[0]);
    const Panels values_across =
        pack(matrix(shape_.v).transposed(), depth, shape_.keys, packed_[1]);
    const Panels keys = pack(matrix(shape_.k), shape_.keys, depth, packed_[2]);
    for (int64_t key = 0; key < shape_.keys; ++key) {
      memset(at(dk, key), 0, depth * sizeof(float));
      memset(at(dv, key), 0, depth * sizeof(float));
    }
    const Strided probabilities{scores_, score_step_, 1}, dscores{score_gradients_, score_step_, 1};
    for (int64_t first = 0; first < shape_.queries; first += kQueryBlock) {
      const int64_t rows = lesser(kQueryBlock, shape_.queries - first);
      const int64_t visible = score(first, rows, keys_across);
      const Strided dy = matrix(dout).from(first, 0), queries = matrix(shape_.q).from(first, 0);
      multiply(rows, visible, depth, dy, values_across, {score_gradients_, score_step_, false});
      for (int64_t i = 0; i < rows; ++i) {
        through_softmax(i, first + i, visible,
                        dot(at(dout, first + i), at(shape_.out, first + i), depth));
      }
      multiply(rows, depth, visible, dscores, keys, destination(dq, first, false));
      multiply(visible, depth, rows, dscores.transposed(), pack(queries, rows, depth, packed_[3]),
               destination(dk, 0, true));
      multiply(visible, depth, rows, probabilities.transposed(), pack(dy, rows, depth, packed_[3]),
               destination(dv, 0, true));
    }
  }

 private:
  float* at(Heads tensor, int64_t position) const {
    return tensor.data + batch_ * tensor.batch_stride + head_ * tensor.head_stride +
           position * tensor.position_stride;
  }
  Strided matrix(Heads tensor) const { return {at(tensor, 0), tensor.position_stride, 1}; }
  Destination destination(Heads tensor, int64_t position, bool accumulate) const {
    return {at(tensor, position), tensor.position_stride, accumulate};
  }
  int64_t keys_seen_by(int64_t query) const {
    return shape_.causal ? lesser(query + 1, shape_.keys) : shape_.keys;
  }

  // Fills the block's scaled and masked scores, and returns how many keys its last query sees.
  int64_t score(int64_t first, int64_t rows, Panels keys) {
    const int64_t visible = keys_seen_by(first + rows - 1);
    multiply(rows, visible, shape_.depth, matrix(shape_.q).from(first, 0), keys,
             {scores_, score_step_, false});
    const Vec scale(shape_.scale);
    for (int64_t i = 0; i < rows; ++i) {
      float* row = scores_ + i * score_step_;
      const float* mask = shape_.mask.data != nullptr ? at(shape_.mask, first + i) : nullptr;
      each_vector(visible, [&](int64_t j, auto lanes) LOCKSTEP_LOOP {
        const Vec scaled = lanes.get(row + j) * scale;
        lanes.set(row + j, mask != nullptr ? scaled + lanes.get(mask + j) : scaled);
      });
    }
    return visible;
  }

  // Turns a row of scores into probabilities, and their gradients into those of q k'.
  void through_softmax(int64_t i, int64_t query, int64_t visible, float mean_gradient) {
    float *row = scores_ + i * score_step_, *gradient = score_gradients_ + i * score_step_;
    const int64_t count = keys_seen_by(query);
    const Vec top(tops_[query]), log_total(log_totals_[query]), scale(shape_.scale);
    each_vector(count, [&](int64_t j, auto lanes) LOCKSTEP_LOOP {
      const Vec probability = exp_of(lanes.get(row + j) - top - log_total);
      lanes.set(row + j, probability);
      lanes.set(gradient + j, probability * (lanes.get(gradient + j) - Vec(mean_gradient)) * scale);
    });
    memset(row + count, 0, (visible - count) * sizeof(float));
    memset(gradient + count, 0, (visible - count) * sizeof(float));
  }

  const Attention& shape_;
  int64_t batch_, head_;
  float *tops_, *log_totals_;
  int64_t score_step_;
  float *scores_, *score_gradients_, *packed_[4];
};

int64_t cost_of_head(const Attention& shape) {
  return shape.queries * shape.keys * shape.depth / 4 + shape.keys * shape.depth;
}

void attention(const Context&, const Attention& shape) {
  each_row(shape.batch * shape.heads, cost_of_head(shape),
           [&](int64_t index) { Head(shape, index).forward(); });
}

void attention_backward(const Context&, const Attention& shape, Heads dout, Heads dq, Heads dk,
                        Heads dv) {
  each_row(shape.batch * shape.heads, cost_of_head(shape),
           [&](int64_t index) { Head(shape, index).backward(dout, dq, dk, dv); });
}

}  // namespace

void add_attention_kernels(Table& table) {
  table.attention = attention;
  table.attention_backward = attention_backward;
}

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
