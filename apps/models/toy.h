#pragma once

#include "apps/models/models.h"
#include "lockstep/nn/dropout.h"
#include "lockstep/nn/layers.h"

namespace lockstep::apps {

// The model of toy_ddp, sized to the data.
class Toy : public nn::Layer {
 public:
  explicit Toy(const ModelSpec& spec)
      : net1_(add<nn::Linear>("net1", spec.input.numel(), spec.width)),
        dropout_(add<nn::Dropout>("dropout", spec.dropout)),
        net2_(add<nn::Linear>("net2", spec.width, spec.outputs)) {}

  Tensor operator()(const Tensor& x) override {
    return net2_(dropout_(net1_(as_rows(x), Activation::relu)));
  }

 private:
  nn::Linear& net1_;
  nn::Dropout& dropout_;
  nn::Linear& net2_;
};

}  // namespace lockstep::apps
