// An LSTM's recurrence: at each time one matrix product, and a kernel in which a thread takes a
// cell.
#include "lockstep/kernels/cuda/launch.cuh"
#include "lockstep/kernels/detail/lstm.h"

namespace lockstep::kernels::cuda {
namespace {

// The four gates of cell n.
class CellGates {
 public:
  LOCKSTEP_DEVICE CellGates(float* gates, int64_t width, int64_t n)
      : first_(gates + n / width * 4 * width + n % width), width_(width) {}

  LOCKSTEP_DEVICE LstmGates<float> read() const {
    return {first_[0], first_[width_], first_[2 * width_], first_[3 * width_]};
  }
  LOCKSTEP_DEVICE void write(const LstmGates<float>& four) const {
    first_[0] = four.input;
    first_[width_] = four.forget;
    first_[2 * width_] = four.candidate;
    first_[3 * width_] = four.output;
  }

 private:
  float* first_;
  int64_t width_;
};

LOCKSTEP_KERNEL lstm_cell_kernel(Rows rows, float* gates, const float* old_cell, float* cell,
                                 float* hidden) {
  for (const int64_t n : jobs(rows.count * rows.width)) {
    const CellGates at(gates, rows.width, n);
    LstmGates<float> four = at.read();
    float state = old_cell[n];
    hidden[n] = four.forward(state);
    cell[n] = state;
    at.write(four);
  }
}

void lstm_forward(const Context& context, const Lstm& lstm) {
  const int64_t rows = lstm.rows.count, width = lstm.rows.width, step = rows * width;
  for (int64_t at = 0; at < lstm.times * step; at += step) {
    float* gates = lstm.gates + 4 * at;
    multiply(context, {rows,
                       4 * width,
                       width,
                       {lstm.hidden + at, width},
                       {lstm.weight, width, true},
                       {gates, true},
                       4 * width,
                       4 * step});
    launch(context, step, lstm_cell_kernel, lstm.rows, gates, lstm.cells + at,
           lstm.cells + at + step, lstm.hidden + at + step);
  }
}

LOCKSTEP_KERNEL lstm_cell_backward_kernel(Rows rows, float* gates, const float* old_cell,
                                          const float* cell, const float* dhidden, float* dcell) {
  for (const int64_t n : jobs(rows.count * rows.width)) {
    const CellGates at(gates, rows.width, n);
    LstmGates<float> four = at.read();
    dcell[n] = four.backward(old_cell[n], cell[n], dhidden[n], dcell[n]);
    at.write(four);
  }
}

void lstm_backward(const Context& context, const Lstm& lstm, float* dhidden, float* dcell) {
  const int64_t rows = lstm.rows.count, width = lstm.rows.width, step = rows * width;
  for (int64_t at = (lstm.times - 1) * step; at >= 0; at -= step) {
    float* gates = lstm.gates + 4 * at;
    launch(context, step, lstm_cell_backward_kernel, lstm.rows, gates, lstm.cells + at,
           lstm.cells + at + step, dhidden + at + step, dcell);
    multiply(context, {rows,
                       width,
                       4 * width,
                       {gates, 4 * width},
                       {lstm.weight, width},
                       {dhidden + at, true},
                       width,
                       step});
  }
}

}  // namespace

void add_lstm(Table& table) {
  table.lstm = lstm_forward;
  table.lstm_backward = lstm_backward;
}

}  // namespace lockstep::kernels::cuda
