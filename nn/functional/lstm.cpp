// One direction of one LSTM layer, as a single op. Only the product with h must wait for the step
// before. The inputs' product and each weight's gradient are one large product over all times.
#include "lockstep/autograd/detail/op.h"
#include "lockstep/nn/recurrent.h"

namespace lockstep::nn {
namespace {

using lockstep::detail::floats;

kernels::Lstm lstm_of(const Tensor& weight, const Tensor& gates, const Tensor& states,
                      const Tensor& cells) {
  return {gates.size(0),  {gates.size(1), weight.size(1)},
          floats(weight), floats(gates),
          floats(states), floats(cells)};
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
  if (rows.count > 0)
    kernels::run(gates.device(), &Table::lstm, lstm_of(weight, gates, states, cells));
  raw::copy(states[times + 1], cells[times]);

  const auto backward = [=, gates = Saved(gates), weight = Saved(weight), cells = Saved(cells),
                         states = Saved(states)](const Tensor& dy, Gradients& dx) {
    // A graph runs once, so the gates' memory can become their gradient.
    const Tensor dstates = raw::clone(dy);
    if (rows.count > 0) {
      kernels::run(dy.device(), &Table::lstm_backward, lstm_of(*weight, *gates, *states, *cells),
                   floats(dstates), floats(dstates[times + 1]));
    }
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
