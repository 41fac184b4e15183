#pragma once

#include <vector>

#include "lockstep/nn/dropout.h"

// Recurrent layers, with PyTorch's parameter names, shapes and starting distributions.
namespace lockstep::nn {

struct RecurrentOptions {
  int64_t num_layers = 1;
  bool bias = true;
  // Inputs and outputs are [batch, time, width], as a loader's are, and not [time, batch, width].
  bool batch_first = false;
  double dropout = 0;  // On the input of each layer but the first.
  bool bidirectional = false;
};

namespace detail {

// Of one layer in one direction. The biases may be undefined.
struct RecurrentWeights {
  Tensor weight_ih, weight_hh, bias_ih, bias_hh;
};

// These take [time, batch, width] to [time, batch, hidden]. `state` holds h, and for an LSTM c,
// each [batch, hidden]; it is advanced to the end.
Tensor run_lstm(const Tensor& x, const RecurrentWeights& weights, std::vector<Tensor>& state);
Tensor run_gru(const Tensor& x, const RecurrentWeights& weights, std::vector<Tensor>& state);

// What LSTM and GRU share: layers, directions and the dropout between them.
class Recurrent : public Module {
 protected:
  Recurrent(const char* kind, int64_t gates, int64_t input_size, int64_t hidden_size,
            const RecurrentOptions& options);
  Tensor run(const Tensor& x, std::vector<Tensor>& state, decltype(run_lstm)* run_layer);

 private:
  const char* kind_;
  RecurrentOptions options_;
  std::vector<RecurrentWeights> weights_;  // By layer, and then direction.
  Dropout& dropout_;
};

}  // namespace detail

// Each is [layers * directions, batch, hidden], also with batch_first. Undefined stands for zeros.
struct LSTMState {
  Tensor h = {}, c = {};
};

//   const auto [output, state] = lstm(x);
class LSTM : public detail::Recurrent {
 public:
  struct Result {
    Tensor output;  // The last layer's h at each time, with the directions side by side.
    LSTMState state;
  };

  LSTM(int64_t input_size, int64_t hidden_size, const RecurrentOptions& options = {})
      : Recurrent("LSTM", 4, input_size, hidden_size, options) {}
  Result operator()(const Tensor& x, const LSTMState& start = {});
};

class GRU : public detail::Recurrent {
 public:
  struct Result {
    Tensor output, h;
  };

  GRU(int64_t input_size, int64_t hidden_size, const RecurrentOptions& options = {})
      : Recurrent("GRU", 3, input_size, hidden_size, options) {}
  Result operator()(const Tensor& x, const Tensor& h = {});
};

}  // namespace lockstep::nn
