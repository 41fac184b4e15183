// An LSTM's recurrence. The weight is packed once for all times, and a thread keeps the same cells
// throughout, so its part of the weight stays in its cache.
#include "lockstep/kernels/detail/lstm.h"

#include "lockstep/kernels/cpu/vector/tiles.h"

namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {
namespace {

// Some neighbouring cells of every row. The first is at the start of a panel.
struct Cells {
  int64_t first, count;

  Panels of(const Panels& all) const {
    return {all.data + first / kPanel * all.panel_step, all.row_step, all.panel_step};
  }
};

// Calls body(cells) for parts that cover the width, in parallel.
template <class Body>
void each_part(const Lstm& lstm, const Body& body) {
  constexpr int64_t kCellsAtOnce = 64;
  const int64_t width = lstm.rows.width;
  parallel_for(divide_up(width, kPanel), lstm.rows.count * kPanel * width / 2,
               [&](int64_t begin, int64_t end) {
                 const int64_t last = lesser(end * kPanel, width);
                 for (int64_t first = begin * kPanel; first < last; first += kCellsAtOnce)
                   body(Cells{first, lesser(kCellsAtOnce, last - first)});
               });
}

// Calls body(offset in a state, gates, lanes) for each vector of these cells at one time, and
// writes back what it leaves in the gates.
template <class Body>
void each_cell(const Lstm& lstm, int64_t time, Cells cells, const Body body) {
  const int64_t width = lstm.rows.width;
  for (int64_t row = 0; row < lstm.rows.count; ++row) {
    float* gates = lstm.gates + (time * lstm.rows.count + row) * 4 * width + cells.first;
    each_vector(cells.count, [&](int64_t j, auto lanes) LOCKSTEP_LOOP {
      float* first = gates + j;
      LstmGates<Vec> four{lanes.get(first), lanes.get(first + width), lanes.get(first + 2 * width),
                          lanes.get(first + 3 * width)};
      body(row * width + cells.first + j, four, lanes);
      lanes.set(first, four.input);
      lanes.set(first + width, four.forget);
      lanes.set(first + 2 * width, four.candidate);
      lanes.set(first + 3 * width, four.output);
    });
  }
}

void lstm_forward(const Context&, const Lstm& lstm) {
  const int64_t rows = lstm.rows.count, width = lstm.rows.width, step = rows * width;
  float* memory = scratch(Scratch::shared, 4 * packed_size(width, width));
  Panels weights[4];
  each_row(4, width * width, [&](int64_t gate) {
    weights[gate] = pack({lstm.weight + gate * width * width, 1, width}, width, width,
                         memory + gate * packed_size(width, width));
  });
  for (int64_t time = 0; time < lstm.times; ++time) {
    float *hidden = lstm.hidden + time * step, *cell = lstm.cells + time * step;
    each_part(lstm, [&](Cells cells) {
      for (int64_t gate = 0; gate < 4; ++gate) {
        multiply(rows, cells.count, width, {hidden, width, 1}, cells.of(weights[gate]),
                 {lstm.gates + 4 * time * step + gate * width + cells.first, 4 * width, true});
      }
      each_cell(lstm, time, cells, [=](int64_t i, LstmGates<Vec>& four, auto lanes) LOCKSTEP_LOOP {
        Vec state = lanes.get(cell + i);
        lanes.set(hidden + step + i, four.forward(state));
        lanes.set(cell + step + i, state);
      });
    });
  }
}

// A turn completes the gradient of one hidden state, and takes it through the cell that made it.
void lstm_backward(const Context&, const Lstm& lstm, float* dhidden, float* dcell) {
  const int64_t rows = lstm.rows.count, width = lstm.rows.width, step = rows * width;
  const Panels weight = pack({lstm.weight, width, 1}, 4 * width, width,
                             scratch(Scratch::shared, packed_size(4 * width, width)));
  for (int64_t time = lstm.times; time >= 0; --time) {
    float *gradient = dhidden + time * step, *cell = lstm.cells + time * step;
    each_part(lstm, [&](Cells cells) {
      if (time < lstm.times) {
        multiply(rows, cells.count, 4 * width, {lstm.gates + 4 * time * step, 4 * width, 1},
                 cells.of(weight), {gradient + cells.first, width, true});
      }
      if (time == 0) return;
      each_cell(
          lstm, time - 1, cells, [=](int64_t i, LstmGates<Vec>& four, auto lanes) LOCKSTEP_LOOP {
            lanes.set(dcell + i, four.backward(lanes.get(cell - step + i), lanes.get(cell + i),
                                               lanes.get(gradient + i), lanes.get(dcell + i)));
          });
    });
  }
}

}  // namespace

void add_lstm_kernels(Table& table) {
  table.lstm = lstm_forward;
  table.lstm_backward = lstm_backward;
}

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
