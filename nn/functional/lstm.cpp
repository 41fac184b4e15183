// One direction of one LSTM layer, as a single op. Only the product with h must wait for the step
// before. The inputs' product and each weight's gradient are one large product over all times.
#include "lockstep/autograd/detail/op.h"
#include "lockstep/nn/recurrent.h"

namespace lockstep::nn {
namespace {

using lockstep::detail::floats;

// The floats of a contiguous [time, ...] tensor, from that time on.
float* at_time(const Tensor& x, int64_t time) { return floats(x) + time * (x.numel() / x.size(0)); }

// c[m, n] += a[m, k] b[k, n]
void add_product(int64_t m, const float* a, const Tensor& b, float* c) {
  const int64_t k = b.size(0), n = b.size(1);
  kernels::run(b.device(), &kernels::Table::gemm, {m, n, k, {a, k}, {floats(b), n}, {c, true}});
}

// Runs the times backward, turning the activations in `gates` into their inputs' gradients.
// `dstates` is laid out as the states are, and ends with the gradients of the first h and c at its
// two ends.
void go_back_in_time(const Tensor& gates, const Tensor& weight, const Tensor& cells,
                     const Tensor& dstates, bool wants_first_h) {
  const int64_t times = gates.size(0);
  const kernels::Rows rows{cells.size(1), cells.size(2)};
  for (int64_t time = times - 1; time >= 0 && rows.count > 0; --time) {
    kernels::run(gates.device(), &kernels::Table::lstm_cell_backward, rows, at_time(gates, time),
                 at_time(cells, time), at_time(cells, time + 1), at_time(dstates, time + 1),
                 at_time(dstates, times + 1));
    if (time > 0 || wants_first_h)
      add_product(rows.count, at_time(gates, time), weight, at_time(dstates, time));
  }
}

// Gives [time + 2, batch, hidden]: the first h, the h after each time, and the last c. It takes
// over the memory of `from_inputs`.
Tensor lstm_states(const Tensor& from_inputs, const Tensor& weight_hh, const Tensor& h,
                   const Tensor& c) {
  using namespace lockstep::detail;
  const Tensor gates = dense("LSTM", from_inputs),
               weight = dense("LSTM", "weight", weight_hh, gates);
  const int64_t times = gates.size(0);
  const kernels::Rows rows{gates.size(1), weight.size(1)};
  const Tensor states = empty({times + 2, rows.count, rows.width}, DType::f32, gates.device());
  const Tensor cells = empty({times + 1, rows.count, rows.width}, DType::f32, gates.device());
  raw::copy(states[0], dense("LSTM", "state", h, gates));
  raw::copy(cells[0], dense("LSTM", "state", c, gates));
  const Tensor turned = raw::contiguous(raw::transpose(weight, 0, 1));
  for (int64_t time = 0; time < times && rows.count > 0; ++time) {
    add_product(rows.count, at_time(states, time), turned, at_time(gates, time));
    kernels::run(gates.device(), &Table::lstm_cell, rows, at_time(gates, time),
                 at_time(cells, time), at_time(cells, time + 1), at_time(states, time + 1));
  }
  raw::copy(states[times + 1], cells[times]);

  const auto backward = [=, gates = Saved(gates), weight = Saved(weight), cells = Saved(cells),
                         states = Saved(states)](const Tensor& dy, Gradients& dx) {
    // A graph runs once, so the gates' memory can become their gradient.
    const Tensor dstates = raw::clone(dy);
    go_back_in_time(*gates, *weight, *cells, dstates, dx.wanted(2));
    if (const kernels::Output dweight = output(dx, 1); dweight.data != nullptr) {
      kernels::run(dy.device(), &Table::gemm,
                   {4 * rows.width,
                    rows.width,
                    times * rows.count,
                    {floats(*gates), 4 * rows.width, true},
                    {floats(*states), rows.width},
                    dweight});
    }
    dx.add(0, *gates);
    dx.add(2, dstates[0]);
    dx.add(3, dstates[times + 1]);
  };
  return record("lstm", states, {from_inputs, weight_hh, h, c}, backward);
}

}  // namespace

Tensor detail::run_lstm(const Tensor& x, const RecurrentWeights& weights,
                        std::vector<Tensor>& state) {
  const Tensor bias = weights.bias_ih.defined() ? weights.bias_ih + weights.bias_hh : Tensor();
  const Tensor states =
      lstm_states(linear(x, weights.weight_ih, bias), weights.weight_hh, state[0], state[1]);
  state = {states[-2], states[-1]};
  return states.slice(0, 1, -1);
}

}  // namespace lockstep::nn
