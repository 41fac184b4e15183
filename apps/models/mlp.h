#pragma once

#include <string>
#include <vector>

#include "apps/models/models.h"
#include "lockstep/nn/dropout.h"
#include "lockstep/nn/layers.h"

namespace lockstep::apps {

// Fully connected layers fc1, fc2, ..., with ReLU between them.
class Mlp : public nn::Layer {
 public:
  explicit Mlp(const ModelSpec& spec) : dropout_(add<nn::Dropout>("dropout", spec.dropout)) {
    int64_t features = spec.input.numel();
    for (int64_t layer = 1; layer <= spec.layers; ++layer) {
      hidden_.push_back(&add<nn::Linear>("fc" + std::to_string(layer), features, spec.width));
      features = spec.width;
    }
    output_ = &add<nn::Linear>("fc" + std::to_string(spec.layers + 1), features, spec.outputs);
  }

  Tensor operator()(const Tensor& input) override {
    Tensor x = as_rows(input);
    for (nn::Linear* fc : hidden_) x = dropout_((*fc)(x, Activation::relu));
    return (*output_)(x);
  }

 private:
  nn::Dropout& dropout_;  // Each call draws a mask of its own.
  std::vector<nn::Linear*> hidden_;
  nn::Linear* output_ = nullptr;
};

}  // namespace lockstep::apps
