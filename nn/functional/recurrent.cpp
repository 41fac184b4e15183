#include "lockstep/nn/recurrent.h"

#include "lockstep/autograd/ops.h"
#include "lockstep/nn/detail/starting_values.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep::nn {

Tensor detail::run_gru(const Tensor& x, const RecurrentWeights& weights,
                       std::vector<Tensor>& state) {
  const Tensor from_inputs = linear(x, weights.weight_ih, weights.bias_ih);
  Tensor& h = state[0];
  std::vector<Tensor> outputs;
  for (int64_t time = 0; time < x.size(0); ++time) {
    const std::vector<Tensor> in = from_inputs[time].chunk(3, 1);
    const std::vector<Tensor> own = linear(h, weights.weight_hh, weights.bias_hh).chunk(3, 1);
    const Tensor reset = sigmoid(in[0] + own[0]), update = sigmoid(in[1] + own[1]);
    const Tensor candidate = tanh(in[2] + reset * own[2]);
    h = candidate + update * (h - candidate);
    outputs.push_back(h);
  }
  return stack(outputs);
}

detail::Recurrent::Recurrent(const char* kind, int64_t gates, int64_t input_size,
                             int64_t hidden_size, const RecurrentOptions& options)
    : kind_(kind), options_(options), dropout_(add<Dropout>("dropout", options.dropout)) {
  const int64_t rows = gates * positive(kind, "hidden_size", hidden_size);
  const int64_t directions = options.bidirectional ? 2 : 1;
  int64_t width = positive(kind, "input_size", input_size);
  for (int64_t layer = 0; layer < positive(kind, "num_layers", options.num_layers); ++layer) {
    for (int64_t direction = 0; direction < directions; ++direction) {
      const auto draw = [&](const char* name, const Shape& shape) {
        return add_parameter(fmt::format("{}_l{}{}", name, layer, direction == 1 ? "_reverse" : ""),
                             uniform_for_fan_in(hidden_size, shape));
      };
      weights_.push_back({draw("weight_ih", {rows, width}), draw("weight_hh", {rows, hidden_size}),
                          options.bias ? draw("bias_ih", {rows}) : Tensor(),
                          options.bias ? draw("bias_hh", {rows}) : Tensor()});
    }
    width = directions * hidden_size;
  }
}

Tensor detail::Recurrent::run(const Tensor& input, std::vector<Tensor>& state,
                              decltype(run_lstm)* run_layer) {
  const bool batch_first = options_.batch_first;
  const int64_t width = weights_[0].weight_ih.size(1);
  LOCKSTEP_REQUIRE(input.dim() == 3 && input.size(2) == width && input.size(batch_first) > 0,
                   "{}: the input must be [{}, {}], with at least one time, but has the shape {}",
                   kind_, batch_first ? "batch, time" : "time, batch", width,
                   to_string(input.shape()));
  Tensor x = batch_first ? input.transpose(0, 1) : input;
  const Shape shape{std::ssize(weights_), x.size(1), weights_[0].weight_hh.size(1)};
  for (Tensor& part : state) {
    if (!part.defined()) part = zeros(shape, DType::f32, x.device());
    LOCKSTEP_REQUIRE(part.shape() == shape,
                     "{}: a state must be [layers * directions, batch, hidden], here {}, but has "
                     "the shape {}",
                     kind_, to_string(shape), to_string(part.shape()));
  }

  std::vector<std::vector<Tensor>> ends(state.size());
  const auto run_direction = [&](const Tensor& sequence) {
    const int64_t index = std::ssize(ends[0]);
    std::vector<Tensor> own;
    for (const Tensor& part : state) own.push_back(part[index]);
    Tensor output = run_layer(sequence, weights_[index], own);
    for (size_t i = 0; i < own.size(); ++i) ends[i].push_back(own[i]);
    return output;
  };
  for (int64_t layer = 0; layer < options_.num_layers; ++layer) {
    // With the batch first, a row's mask is the same at any rank count.
    if (layer > 0) x = dropout_(x.transpose(0, 1)).transpose(0, 1);
    const Tensor onward = run_direction(x);
    x = options_.bidirectional ? cat({onward, run_direction(x.flip(0)).flip(0)}, 2) : onward;
  }
  for (size_t i = 0; i < state.size(); ++i) state[i] = stack(ends[i]);
  return batch_first ? x.transpose(0, 1) : x;
}

LSTM::Result LSTM::operator()(const Tensor& x, const LSTMState& start) {
  std::vector<Tensor> state{start.h, start.c};
  const Tensor output = run(x, state, detail::run_lstm);
  return {output, {state[0], state[1]}};
}

GRU::Result GRU::operator()(const Tensor& x, const Tensor& h) {
  std::vector<Tensor> state{h};
  const Tensor output = run(x, state, detail::run_gru);
  return {output, state[0]};
}

}  // namespace lockstep::nn
