// One step of an LSTM, after its matrix products. A thread takes one cell.
#include "lockstep/kernels/cuda/launch.cuh"
#include "lockstep/kernels/detail/lstm.h"

namespace lockstep::kernels::cuda {
namespace {

// The four gates of cell n, which are written back at the end of its turn.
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

void lstm_cell(const Context& context, Rows rows, float* gates, const float* old_cell, float* cell,
               float* hidden) {
  launch(context, rows.count * rows.width, lstm_cell_kernel, rows, gates, old_cell, cell, hidden);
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

void lstm_cell_backward(const Context& context, Rows rows, float* gates, const float* old_cell,
                        const float* cell, const float* dhidden, float* dcell) {
  launch(context, rows.count * rows.width, lstm_cell_backward_kernel, rows, gates, old_cell, cell,
         dhidden, dcell);
}

}  // namespace

void add_lstm(Table& table) {
  table.lstm_cell = lstm_cell;
  table.lstm_cell_backward = lstm_cell_backward;
}

}  // namespace lockstep::kernels::cuda
